"""Bounds on a tensor over cells of transforms, to first order in their parameters."""

import functools
from typing import Any

import numpy as np

from tf_crobust.proofs.program import RAMP_GAIN
from tf_crobust.proofs.rounding import TINY, worst_share

# More than any operation here rounds a term outside its long sums, with a sum of 16 slopes.
OWN_ROUNDINGS = 24


class Planes:
    """Each value lies between two affine functions of δ, which runs from −1 to 1 across a cell.

    Whatever makes planes leaves room for the rounding of `low` and `high`.

    Attributes:
        ends: [2, 1 + P, ..., N]. For the lower plane and the upper one, its value at the centre of
            each of N cells, and then its slopes. With no slopes, these are plain intervals.
    """

    def __init__(self, ends: np.ndarray) -> None:
        self.ends = ends

    @functools.cached_property
    def reach(self) -> Any:
        """[2, ..., N]: how far each plane rises from the centre."""
        total = np.zeros((2,) + (1,) * (self.ends.ndim - 2), np.float32)
        for part in range(1, self.ends.shape[1]):
            total = total + abs(self.ends[:, part])
        return total

    @property
    def low(self) -> np.ndarray:
        """The least value."""
        return self.ends[0, 0] - self.reach[0]

    @property
    def high(self) -> np.ndarray:
        """The greatest value."""
        return self.ends[1, 0] + self.reach[1]

    @functools.cached_property
    def size(self) -> np.ndarray:
        """At least any value's size, and the summed sizes of the terms that make its bounds."""
        size = abs(self.ends[:, 0]).max(axis=0)
        return size + self.reach.sum(axis=0) if self.ends.shape[1] > 1 else size

    def middle_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """The plane halfway between the two, and their distance from it."""
        middle = self.ends[0] + self.ends[1]
        middle *= 0.5
        return middle, self.ends[1] - middle

    def take(self, cells: Any) -> "Planes":
        """Those of some cells."""
        return Planes(self.ends.take(cells, axis=-1))

    def widened(self, slack: Any) -> "Planes":
        """Moves the planes apart, in place."""
        self.ends[0, 0] -= slack
        self.ends[1, 0] += slack
        return self


def around(middle: np.ndarray, radius: np.ndarray) -> Planes:
    """The inverse of `Planes.middle_and_radius`."""
    ends = np.empty((2, *middle.shape), np.float32)
    np.subtract(middle, radius, out=ends[0])
    np.add(middle, radius, out=ends[1])
    return Planes(ends)


def tighter(first: Planes, second: Planes) -> Planes:
    """The better of two bounds at the centre, or a blend of them where neither is much better.

    The second may have no slopes.
    """
    change = -first.ends
    change[:, : second.ends.shape[1]] += second.ends
    gain = change[:, 0] * np.array([1, -1], np.float32).reshape(2, *[1] * (change.ndim - 2))
    share = (0.5 + RAMP_GAIN / 2 * gain / (Planes(change).reach + TINY)).clip(0, 1)
    slack = worst_share(OWN_ROUNDINGS) * (first.size + second.size)
    return Planes(first.ends + share[:, None] * change).widened(slack)
