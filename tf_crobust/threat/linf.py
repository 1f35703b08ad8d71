"""The ℓ∞ norm."""

import numpy as np

from tf_crobust.threat.late import Tensor, tf
from tf_crobust.threat.norm import Budget, Norm


class Linf(Norm):
    """No pixel changes by more than ε."""

    name, symbol, order = "linf", "ℓ∞", np.inf
    pgd_step, square_step = 1 / 30, 2.0  # The paper's step, and one across the whole box.

    def steepest(self, gradient: Tensor) -> Tensor:
        return tf.sign(gradient)

    def project(self, points: Tensor, centres: Tensor, epsilon: Budget) -> Tensor:
        boxed = tf.minimum(tf.maximum(points, centres - epsilon), centres + epsilon)
        return tf.clip_by_value(boxed, 0.0, 1.0)

    def snap(self, points: np.ndarray, centres: np.ndarray, epsilon: Budget) -> np.ndarray:
        exact = centres.astype(np.float64)
        boxed = points.clip(exact - epsilon, exact + epsilon).clip(0, 1).astype(np.float32)
        return np.where(abs(boxed - exact) > epsilon, np.nextafter(boxed, centres), boxed)

    def random(self, uniform: Tensor) -> Tensor:
        return uniform

    def evenly(self, pixels: np.ndarray, radii: np.ndarray) -> np.ndarray:
        return pixels

    def reproject_after_warp(
        self, points: Tensor, centres: Tensor, moved: Tensor, epsilon: Budget
    ) -> Tensor:
        """Each pixel keeps its share of the way from its lowest value to its highest."""
        share = _share(points, centres, epsilon)
        low, high = _walls(moved, epsilon)
        return low + share * (high - low)

    def gradient_at_centre(self, points: Tensor, centres: Tensor, epsilon: Budget) -> Tensor:
        """A limit that rests on 0 or 1 does not follow the centre."""
        share = _share(points, centres, epsilon)
        low, high = _walls(centres, epsilon)
        slope = tf.where(low > 0, 1 - share, 0.0) + tf.where(high < 1, share, 0.0)
        return tf.where(high > low, slope, 1.0)


def _walls(centres: Tensor, epsilon: Budget) -> tuple[Tensor, Tensor]:
    return tf.maximum(centres - epsilon, 0.0), tf.minimum(centres + epsilon, 1.0)


def _share(points: Tensor, centres: Tensor, epsilon: Budget) -> Tensor:
    low, high = _walls(centres, epsilon)
    return tf.clip_by_value((points - low) / tf.maximum(high - low, 1e-12), 0.0, 1.0)
