"""A witness is the proof of one break: a transform, and the image that the model gets wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_crobust import norms
from tf_crobust.threat import ThreatModel


class Witnesses(NamedTuple):
    """`example` [M] holds places among the examples, `transform` [M, 3] is (θ, dx, dy)."""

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


def merge(parts: Sequence[Witnesses], image_shape: Sequence[int]) -> Witnesses:
    """One witness per example, from the first part that has one, in the examples' order."""
    none = Witnesses(
        np.zeros(0, np.int64), np.zeros((0, 3), np.float32), np.zeros((0, *image_shape), np.float32)
    )
    joined = Witnesses(*map(np.concatenate, zip(none, *parts, strict=True)))
    return joined.take(np.unique(joined.example, return_index=True)[1])


def transforms_of(examples: np.ndarray, around: np.ndarray | None) -> np.ndarray:
    """The examples' rows of `around`, or else the transform that changes nothing."""
    return np.zeros((len(examples), 3), np.float32) if around is None else around[examples]


def on_levels(
    points: np.ndarray, centres: np.ndarray, threat: ThreatModel, levels: int
) -> tuple[np.ndarray, np.ndarray]:
    """The points on the pixel levels wherever ε allows, and as a picture file would hold them."""
    scaled, top = points * (levels - 1), np.float32(levels - 1)
    inwards = np.where(points > centres, np.floor(scaled + 1e-3), np.ceil(scaled - 1e-3))
    rounded, points = abs(inwards) / top, points.copy()
    for row, noise in enumerate(rounded.astype(np.float64) - centres):
        if norms.BY_NAME[threat.norm].size(noise) <= threat.epsilon + 6e-8:
            points[row] = rounded[row]
    return points, np.round(points * top) / top
