"""What a proof claims, and the cells that it cuts the transforms into."""

import math
from typing import NamedTuple, Self

import numpy as np

from tf_crobust.threat import TransformSpace
from tf_crobust.threat.family import BuiltIn
from tf_crobust.threat.fill import Fill

# Further than any window can lie from the middle.
_ANY_OFFSET = 1 << 20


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
        offsets: [N, 2, 2], the least and the greatest offset, down and right, of the windows of a
            `CentredWindow` that are still to be proved.
    """

    centres: np.ndarray
    radii: np.ndarray
    shifts: np.ndarray
    offsets: np.ndarray

    @classmethod
    def around(cls, centres: np.ndarray, radii: np.ndarray | float = 0.0) -> Self:
        """Cells with no whole-pixel shifts. By default they are single transforms."""
        none = np.zeros((len(centres), 2, 2), np.int32)
        every = none + np.array([[-_ANY_OFFSET], [_ANY_OFFSET]], np.int32)
        return cls(centres, radii + np.zeros(centres.shape), none, every)

    def take(self, rows: np.ndarray | slice) -> "CellBatch":
        """The cells in these rows."""
        return CellBatch(*(part[rows] for part in self))


def offsets_around(cells: np.ndarray, offsets: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` cells, the `CellBatch.offsets` that just hold those of its windows."""
    ends = np.full((count, 2, 2), [[_ANY_OFFSET], [-_ANY_OFFSET]], np.int32)
    np.minimum.at(ends[:, 0], cells, offsets)
    np.maximum.at(ends[:, 1], cells, offsets)
    return ends
