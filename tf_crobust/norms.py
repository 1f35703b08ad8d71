"""The norms that noise can be bounded in. Attacks and defences know a norm by these methods alone.

Tensors are batches of images [N, H, W, C]. A budget is a number, or is shaped [N, 1, 1, 1].
"""

import abc
from typing import TypeAlias

import numpy as np
import tensorflow as tf

Budget: TypeAlias = tf.Tensor | float
_PIXELS = (1, 2, 3)


class Norm(abc.ABC):
    """A way to measure noise, and to move within a ball of that measure.

    Attributes:
        order: the p of this ℓp norm.
        square_step: how far Square moves a patch, in units of ε.
    """

    order: float
    square_step: float

    @abc.abstractmethod
    def steepest(self, gradient: tf.Tensor) -> tf.Tensor:
        """The step of norm 1 that gains most along the gradient."""

    @abc.abstractmethod
    def project(self, points: tf.Tensor, centres: tf.Tensor, epsilon: Budget) -> tf.Tensor:
        """Brings the points within ε of the centres, and inside [0, 1]."""

    @abc.abstractmethod
    def snap(self, points: np.ndarray, centres: np.ndarray, epsilon: float) -> np.ndarray:
        """As `project`, but rounded inwards, so that no point is a hair past ε."""

    def size(self, noise: np.ndarray) -> float:
        """The norm of one image of noise."""
        return float(np.linalg.norm(noise.ravel(), self.order))

    def random(self, uniform: tf.Tensor) -> tf.Tensor:
        """Noise of norm at most 1, from draws between −1 and 1."""
        return self.steepest(uniform)

    def carried(
        self, points: tf.Tensor, centres: tf.Tensor, moved: tf.Tensor, epsilon: Budget
    ) -> tf.Tensor:
        """The points with the same noise, once their centres have moved."""
        return self.project(points + moved - centres, moved, epsilon)

    def following(self, points: tf.Tensor, centres: tf.Tensor, epsilon: Budget) -> tf.Tensor:
        """The slope of `carried` in each pixel of the centres."""
        return tf.ones_like(points)


class Linf(Norm):
    """No pixel changes by more than ε."""

    order, square_step = np.inf, 2.0

    def steepest(self, gradient: tf.Tensor) -> tf.Tensor:
        return tf.sign(gradient)

    def project(self, points: tf.Tensor, centres: tf.Tensor, epsilon: Budget) -> tf.Tensor:
        boxed = tf.minimum(tf.maximum(points, centres - epsilon), centres + epsilon)
        return tf.clip_by_value(boxed, 0.0, 1.0)

    def snap(self, points: np.ndarray, centres: np.ndarray, epsilon: float) -> np.ndarray:
        exact = centres.astype(np.float64)
        boxed = points.clip(exact - epsilon, exact + epsilon).clip(0, 1).astype(np.float32)
        return np.where(abs(boxed - exact) > epsilon, np.nextafter(boxed, centres), boxed)

    def random(self, uniform: tf.Tensor) -> tf.Tensor:
        return uniform

    def carried(
        self, points: tf.Tensor, centres: tf.Tensor, moved: tf.Tensor, epsilon: Budget
    ) -> tf.Tensor:
        """Each pixel keeps its share of the way from its lowest value to its highest."""
        share = _share(points, centres, epsilon)
        low, high = _walls(moved, epsilon)
        return low + share * (high - low)

    def following(self, points: tf.Tensor, centres: tf.Tensor, epsilon: Budget) -> tf.Tensor:
        """A limit that rests on 0 or 1 does not follow the centre."""
        share = _share(points, centres, epsilon)
        low, high = _walls(centres, epsilon)
        return tf.where(low > 0, 1 - share, 0.0) + tf.where(high < 1, share, 0.0)


class L2(Norm):
    """The root of the pixels' summed squared changes is at most ε."""

    order, square_step = 2, 0.3

    def steepest(self, gradient: tf.Tensor) -> tf.Tensor:
        # Scaled first, as the squares of a tiny gradient would underflow.
        scaled = tf.math.divide_no_nan(gradient, tf.reduce_max(abs(gradient), _PIXELS, True))
        return tf.math.divide_no_nan(scaled, _length(scaled))

    def project(self, points: tf.Tensor, centres: tf.Tensor, epsilon: Budget) -> tf.Tensor:
        """Clips first, so that no budget goes to values outside [0, 1]."""
        noise = tf.clip_by_value(points, 0.0, 1.0) - centres
        shrink = tf.minimum(1.0, epsilon / tf.maximum(_length(noise), 1e-12))
        return tf.clip_by_value(centres + shrink * noise, 0.0, 1.0)

    def snap(self, points: np.ndarray, centres: np.ndarray, epsilon: float) -> np.ndarray:
        noise = points.clip(0, 1) - centres.astype(np.float64)
        length = np.sqrt((noise**2).sum(_PIXELS, keepdims=True))
        exact = centres + noise * np.minimum(1, epsilon / np.maximum(length, 1e-30))
        rounded = exact.astype(np.float32)
        is_farther = abs(rounded - centres.astype(np.float64)) > abs(exact - centres)
        return np.where(is_farther, np.nextafter(rounded, centres), rounded)


def _walls(centres: tf.Tensor, epsilon: Budget) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.maximum(centres - epsilon, 0.0), tf.minimum(centres + epsilon, 1.0)


def _share(points: tf.Tensor, centres: tf.Tensor, epsilon: Budget) -> tf.Tensor:
    low, high = _walls(centres, epsilon)
    return tf.clip_by_value((points - low) / tf.maximum(high - low, 1e-12), 0.0, 1.0)


def _length(images: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_sum(images**2, _PIXELS, keepdims=True))


BY_NAME: dict[str, Norm] = {"linf": Linf(), "l2": L2()}
