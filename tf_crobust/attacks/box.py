"""The points within ε of a centre and inside [0, 1]."""

from typing import NamedTuple

import numpy as np


class Box(NamedTuple):
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def around(cls, centre: np.ndarray, epsilon: float) -> "Box":
        """Its float32 walls are rounded inwards, so that no point is a hair past ε."""
        exact = centre.astype(np.float64)

        def wall(offset: float) -> np.ndarray:
            rounded = np.clip(exact + offset, 0, 1).astype(np.float32)
            past = np.abs(rounded - exact) > epsilon
            # Neighbouring floats of one sign are neighbouring integers.
            return (rounded.view(np.int32) - past * np.int32(np.sign(offset))).view(np.float32)

        return cls(centre, wall(-epsilon), wall(epsilon))

    def take(self, rows: np.ndarray) -> "Box":
        return Box(*(part[rows] for part in self))

    def clip(self, points: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(points, self.low, dtype=np.float32), self.high)

    def share_of(self, points: np.ndarray) -> np.ndarray:
        """How far each pixel is from its low wall to its high one, from 0 to 1."""
        return (points - self.low) / np.maximum(self.high - self.low, 1e-12)

    def at_share(self, share: np.ndarray) -> np.ndarray:
        return self.clip(self.low + share * (self.high - self.low))


def per_row(values: np.ndarray) -> np.ndarray:
    """Shapes one value per row so that it broadcasts over images."""
    return values[:, None, None, None]
