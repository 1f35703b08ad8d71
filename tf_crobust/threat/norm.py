"""A norm that noise can be bounded in. Attacks and defences know it by these methods alone.

Tensors are batches of images [N, H, W, C]. A budget is a number, or is shaped [N, 1, 1, 1].
"""

import abc
from typing import TypeAlias

import numpy as np

from tf_crobust.threat.late import Tensor, tf

Budget: TypeAlias = Tensor | float


class Norm(abc.ABC):
    """A way to measure noise, and to move within a ball of that measure.

    Attributes:
        name: its key in flags and results, and `symbol` how it is written.
        order: the p of this ℓp norm.
        pgd_step: the step of `pgd`, in units of ε.
        square_step: how far Square moves a patch, in units of ε.
    """

    name: str
    symbol: str
    order: float
    pgd_step: float
    square_step: float

    @abc.abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of norm 1 that gains most along the gradient."""

    @abc.abstractmethod
    def project(self, points: Tensor, centres: Tensor, epsilon: Budget) -> Tensor:
        """Brings the points within ε of the centres, and inside [0, 1]."""

    @abc.abstractmethod
    def snap(self, points: np.ndarray, centres: np.ndarray, epsilon: Budget) -> np.ndarray:
        """As `project`, but rounded inwards, so that no point is a hair past ε."""

    def size(self, noise: np.ndarray) -> float:
        """The norm of one image of noise."""
        return float(np.linalg.norm(noise.ravel(), self.order))

    def random(self, uniform: Tensor) -> Tensor:
        """Noise of norm at most 1, from draws between −1 and 1."""
        return self.steepest(uniform)

    @abc.abstractmethod
    def evenly(self, pixels: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Noise that is even over the ball of radius 1, from draws between −1 and 1.

        There is a draw for each pixel, and one more for each image: [N, 1, 1, 1].
        """

    def reproject_after_warp(
        self, points: Tensor, centres: Tensor, moved: Tensor, epsilon: Budget
    ) -> Tensor:
        """The points with the same noise, once their centres have moved."""
        return self.project(points + moved - centres, moved, epsilon)

    def gradient_at_centre(self, points: Tensor, centres: Tensor, epsilon: Budget) -> Tensor:
        """The derivative of `reproject_after_warp` by each pixel of the centres."""
        return tf.ones_like(points)
