"""A witness is the proof of one break: a transform, and the image that the model gets wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_crobust.threat.norm import Norm

# A witness that lies this near its transformed image differs from it by rounding alone.
NO_NOISE = 1e-4


class Witnesses(NamedTuple):
    """`example` [M] holds places among the examples, and `transform` [M, P] their rows."""

    example: np.ndarray
    transform: np.ndarray
    image: np.ndarray

    def take(self, rows: np.ndarray) -> "Witnesses":
        """Some of the rows."""
        return Witnesses(*(field[rows] for field in self))

    def as_arrays(self) -> dict[str, np.ndarray]:
        """Under the names that files use."""
        return {"index": self.example, "transform": self.transform, "image": self.image}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Witnesses":
        """From what `as_arrays` gave."""
        return cls(arrays["index"], arrays["transform"], arrays["image"])


def none_of(image_shape: Sequence[int], parameters: int) -> Witnesses:
    """No rows, of these shapes."""
    transforms, images = (
        np.zeros((0, *shape), np.float32) for shape in ([parameters], image_shape)
    )
    return Witnesses(np.zeros(0, np.int64), transforms, images)


def merge(parts: Sequence[Witnesses]) -> Witnesses:
    """One witness per example, from the first part that has one, in the examples' order."""
    joined = Witnesses(*map(np.concatenate, zip(*parts, strict=True)))
    return joined.take(np.unique(joined.example, return_index=True)[1])


def on_levels(
    points: np.ndarray, centres: np.ndarray, norm: Norm, epsilons: np.ndarray, levels: int
) -> tuple[np.ndarray, np.ndarray]:
    """The points on the pixel levels wherever ε allows, and as a picture file would hold them."""
    scaled, top = points * (levels - 1), np.float32(levels - 1)
    inwards = np.where(points > centres, np.floor(scaled + 1e-3), np.ceil(scaled - 1e-3))
    rounded, points = abs(inwards) / top, points.copy()
    for row, noise in enumerate(rounded.astype(np.float64) - centres):
        if norm.size(noise) <= epsilons[row] + 6e-8:
            points[row] = rounded[row]
    return points, np.round(points * top) / top
