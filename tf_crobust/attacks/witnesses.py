"""A witness is the proof of one break: a transform, and the image that the model gets wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Witnesses(NamedTuple):
    """`example` [M] holds places among the examples, `transform` [M, 3] is (θ, dx, dy)."""

    example: np.ndarray
    transform: np.ndarray
    image: np.ndarray

    def take(self, rows: np.ndarray) -> "Witnesses":
        return Witnesses(*(field[rows] for field in self))

    def as_arrays(self) -> dict[str, np.ndarray]:
        """Under the names that files use."""
        return {"index": self.example, "transform": self.transform, "image": self.image}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Witnesses":
        return cls(arrays["index"], arrays["transform"], arrays["image"])


def merge(parts: Sequence[Witnesses], image_shape: Sequence[int]) -> Witnesses:
    """One witness per example, from the first part that has one, in the examples' order."""
    none = Witnesses(
        np.zeros(0, np.int64), np.zeros((0, 3), np.float32), np.zeros((0, *image_shape), np.float32)
    )
    joined = Witnesses(*map(np.concatenate, zip(none, *parts, strict=True)))
    return joined.take(np.unique(joined.example, return_index=True)[1])
