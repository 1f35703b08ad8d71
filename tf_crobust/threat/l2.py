"""The ℓ2 norm."""

import numpy as np

from tf_crobust.threat.late import Tensor, tf
from tf_crobust.threat.norm import Budget, Norm

_PIXELS = (1, 2, 3)


class L2(Norm):
    """The root of the pixels' summed squared changes is at most ε."""

    name, symbol, order = "l2", "ℓ2", 2
    pgd_step, square_step = 1 / 10, 0.3  # Its steps also turn, so they must be longer.

    def steepest(self, gradient: Tensor) -> Tensor:
        # Scaled first, as the squares of a tiny gradient would underflow.
        scaled = tf.math.divide_no_nan(gradient, tf.reduce_max(abs(gradient), _PIXELS, True))
        return tf.math.divide_no_nan(scaled, _length(scaled))

    def project(self, points: Tensor, centres: Tensor, epsilon: Budget) -> Tensor:
        """Clips first, so that no budget goes to values outside [0, 1]."""
        noise = tf.clip_by_value(points, 0.0, 1.0) - centres
        shrink = tf.minimum(1.0, epsilon / tf.maximum(_length(noise), 1e-12))
        return tf.clip_by_value(centres + shrink * noise, 0.0, 1.0)

    def snap(self, points: np.ndarray, centres: np.ndarray, epsilon: Budget) -> np.ndarray:
        noise = points.clip(0, 1) - centres.astype(np.float64)
        length = np.sqrt((noise**2).sum(_PIXELS, keepdims=True))
        exact = centres + noise * np.minimum(1, epsilon / np.maximum(length, 1e-30))
        rounded = exact.astype(np.float32)
        is_farther = abs(rounded - centres.astype(np.float64)) > abs(exact - centres)
        return np.where(is_farther, np.nextafter(rounded, centres), rounded)

    def evenly(self, pixels: np.ndarray, radii: np.ndarray) -> np.ndarray:
        from scipy import special  # Flags are checked without it.

        normal = special.erfinv(pixels.clip(min=np.nextafter(np.float32(-1), np.float32(0))))
        length = np.sqrt((normal**2).sum(_PIXELS, keepdims=True))
        return normal / length * abs(radii) ** (1 / pixels[0].size)


def _length(images: Tensor) -> Tensor:
    return tf.sqrt(tf.reduce_sum(images**2, _PIXELS, keepdims=True))
