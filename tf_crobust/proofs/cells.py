"""What a proof claims, and the cells that it cuts the transforms into."""

import math
from typing import NamedTuple, Self

import numpy as np

from tf_crobust.threat import TransformSpace
from tf_crobust.threat.family import BuiltIn
from tf_crobust.threat.fill import Fill


class Claim(NamedTuple):
    """That the model gives `label` for `image` [H, W, C], within these budgets.

    Args:
        rivals: the only classes that `label` must beat, if not all.
        lead: by how much its logit must beat theirs. A threshold makes that more or less than 0.
    """

    image: np.ndarray
    label: int
    space: TransformSpace
    epsilon: float
    fill: Fill
    norm: str = "linf"
    rivals: tuple[int, ...] | None = None
    lead: float = 0.0

    def rivals_among(self, num_classes: int) -> np.ndarray:
        """Whether `label` must beat each of the classes."""
        classes = np.arange(num_classes)
        return classes != self.label if self.rivals is None else np.isin(classes, self.rivals)

    @property
    def sloped_axes(self) -> list[int]:
        """The parameters that a plane has slopes in. A user's transform has only ranges."""
        families = [f for f in self.space.families if isinstance(f, BuiltIn)]
        if len(families) < len(self.space.families):
            return []
        is_smooth = [family.is_smooth for family in families for _ in family.parameters]
        return np.flatnonzero(is_smooth & (self.space.radius > 0)).tolist()

    @property
    def whole_shifts(self) -> int:
        """How far whole-pixel shifts go, if one cell can serve them all; otherwise 0.

        That needs a black fill, transforms that treat every place alike, and limits that whole
        pixels tile and that stay within the image's size.
        """
        limit = self.space.ends[1, 1]
        is_uniform = all(
            isinstance(f, BuiltIn) and f.treats_places_alike for f in self.space.families
        )
        is_tiled = not 2 * limit % 1 and limit <= max(self.image.shape[:2])
        return math.floor(limit) if is_uniform and not self.fill and is_tiled else 0


class CellBatch(NamedTuple):
    """Boxes of transforms, each moved by every one of a set of whole-pixel shifts.

    Args:
        centres: [N, P], and `radii` their half-widths.
        shifts: [N, 2, 2], the first and last whole shift to the right, and then downwards.
        proved: [N, S, S], the windows of a `CentredWindow` that need no further proof, with that
            of no offset in the middle. A model without one has that window alone.
    """

    centres: np.ndarray
    radii: np.ndarray
    shifts: np.ndarray
    proved: np.ndarray

    @classmethod
    def around(cls, centres: np.ndarray, radii: np.ndarray | float = 0.0, reach: int = 0) -> Self:
        """Cells with no whole-pixel shifts. By default they are single transforms.

        Args:
            reach: the greatest offset of a window that can be marked as proved.
        """
        shifts, side = np.zeros((len(centres), 2, 2), np.int32), 2 * reach + 1
        proved = np.zeros((len(centres), side, side), bool)
        return cls(centres, radii + np.zeros(centres.shape), shifts, proved)

    def take(self, rows: np.ndarray | slice) -> "CellBatch":
        """The cells in these rows."""
        return CellBatch(*(part[rows] for part in self))

    def windows_open(self, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Whether the windows at `offsets` [B, 2] of those cells are still to be proved."""
        if not self.proved.any():
            return np.ones(len(rows), bool)
        return ~self.proved[rows, *(offsets.T + self.proved.shape[1] // 2)]

    def mark_proved(self, rows: np.ndarray, offsets: np.ndarray) -> None:
        """Notes that those windows of those cells hold."""
        self.proved[rows, *(offsets.T + self.proved.shape[1] // 2)] = True
