"""Shifts to the right and down, in pixels."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tf_crobust.threat.family import Geometric, Matrix
from tf_crobust.threat.late import Tensor


class Translation(Geometric):
    """The second and third columns of every row of transforms."""

    setting, order = "max_translation", 3
    summary, wording = "±{:g} px", "shift it by up to {:g} px each way"
    labels = {"shift_right": "Shift right (px)", "shift_down": "Shift down (px)"}
    noun, unit = "shift", " px"

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [1, 1]

    def matrix(self, *parameters: Tensor) -> Matrix:
        return (1, 0, -parameters[0]), (0, 1, -parameters[1])

    def drift(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> Matrix:
        return (0, 0, radii[0]), (0, 0, radii[1])

    def tangents(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> list[Matrix]:
        return [((0, 0, -radii[0]), (0, 0, 0)), ((0, 0, 0), (0, 0, -radii[1]))]


def farthest_half_pixel(reach: float) -> float:
    """The largest shift within `reach` that ends in half a pixel; the reach itself if none does."""
    return min(reach, max(0, math.floor(reach - 0.5)) + 0.5)


def half_pixel_shifts(reach: float, count: int) -> np.ndarray:
    """Up to count² upright (θ, dx, dy) that are half a pixel off the grid."""
    farthest = farthest_half_pixel(reach)
    shifts = (np.floor(np.linspace(-farthest, farthest, count)) + 0.5).clip(-farthest, farthest)
    return np.array(list(itertools.product([0], *[np.unique(shifts)] * 2)), np.float32)
