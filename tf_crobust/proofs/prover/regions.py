"""What the network may be given over some cells: their pixels with the noise, in each window."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.networks import CentredWindow
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.prover import pixels, windows
from tf_crobust.proofs.prover.network import Region
from tf_crobust.proofs.prover.planes import Planes, tighter
from tf_crobust.proofs.rounding import PIXEL_SLACK
from tf_crobust.runtime import hardware

# The pixels and the cells of one call. Fewer cells are repeated, so that one shape is compiled.
_VALUES_AT_ONCE, _MOST_CELLS = 16 * 32 * 32 * 3, 32
# The slack is for a CPU's float32. An accelerator may multiply matrices in less.
_DEVICE = "CPU"


class Boxes(NamedTuple):
    """One box of inputs for each cell, or for each of its windows that is still open.

    Args:
        intervals: of each cell, and `planes` the same with slopes. Behind a window, they cover
            the whole canvas.
        rows: [B], each box's cell, and `offsets` [B, 2] its window.
        cut_off: [N, 2], the summed pixels that only some of the whole shifts keep in the frame.
    """

    intervals: Region
    planes: Region
    rows: np.ndarray
    offsets: np.ndarray
    cut_off: np.ndarray
    window: CentredWindow | None = None

    @property
    def every(self) -> np.ndarray:
        """The numbers of all the boxes."""
        return np.arange(len(self.rows))

    @property
    def parts(self) -> int:
        """One more than the number of slopes."""
        return self.planes.bounds.ends.shape[1]

    def take(self, chosen: Any, slopes: bool = True) -> Region:
        """The inputs of those boxes."""
        region, cells = self.planes if slopes else self.intervals, self.rows[chosen]
        if not self.window:
            return region.take(cells)
        return Region(
            Planes(windows.cut(self.window, region.bounds.ends, cells, self.offsets[chosen]))
        )

    def worst_of_cells(self, values: np.ndarray) -> np.ndarray:
        """[N]: the greatest of each cell's values [B]."""
        worst = np.full(len(self.cut_off), -np.inf)
        np.maximum.at(worst, self.rows, values)
        return worst


def cells_at_once(claim: Claim) -> int:
    """The most cells that `boxes` and `pixel_ranges` take."""
    return min(max(_VALUES_AT_ONCE // claim.image.size, 1), _MOST_CELLS)


def batches(claim: Claim, cells: CellBatch) -> Iterator[tuple[slice, CellBatch]]:
    """The cells in turn, as many at once as `boxes` takes, and where those lie among them."""
    size = cells_at_once(claim)
    for start in range(0, len(cells.centres), size):
        yield (span := slice(start, start + size)), cells.take(span)


def pixel_ranges(claim: Claim, cells: CellBatch) -> np.ndarray:
    """[2, N, H, W, C]: the least and the greatest value of each pixel."""
    return _pixels(claim, cells, 0, ())[:, : len(cells.centres)]


def boxes(
    claim: Claim, cells: CellBatch, window: CentredWindow | None, first_order: bool = True
) -> Boxes:
    """Planes have slopes in `Claim.sloped_axes`, unless the cells are single transforms."""
    count, margin = len(cells.centres), claim.whole_shifts if window else 0
    names = tuple(
        claim.space.names[axis] for axis in claim.sloped_axes if first_order and cells.radii.any()
    )
    found, epsilon = _pixels(claim, cells, margin, names), claim.epsilon * (1 + PIXEL_SLACK)
    parts = np.ascontiguousarray(np.moveaxis(found[:, :count], 1, -1))

    def with_noise(reach: float) -> list[Planes]:
        ranges = Planes(parts[:2, None].copy()).widened(reach + PIXEL_SLACK)
        ranges.ends.clip(-PIXEL_SLACK, 1 + PIXEL_SLACK, out=ranges.ends)
        if not names:
            return [ranges] * 2
        planes = Planes(np.array([parts[3:]] * 2)).widened(parts[2] + (reach + PIXEL_SLACK))
        return [ranges, tighter(planes, ranges)]

    noisy, zeros = with_noise(epsilon), np.zeros((count, 2), int)
    if not window:
        centres = with_noise(0) if claim.norm == "l2" else [None] * 2
        intervals, planes = (Region(*each, epsilon) for each in zip(noisy, centres, strict=True))
        return Boxes(intervals, planes, np.arange(count), zeros, zeros)
    shifts = np.resize(cells.shifts, (found.shape[1], 2, 2)).astype(np.int32)
    with tf.device(_DEVICE):
        given = map(tf.constant, (found[0], found[1], np.float32(epsilon + PIXEL_SLACK), shifts))
        framed = hardware.compiled(windows.framed)(window, *given, margin)
    always, ever, first, last, cut_off = (part.numpy()[:count] for part in framed)
    always, ever = (np.moveaxis(mask, 0, -1) for mask in (always, ever))

    def on_canvas(planes: Planes) -> Region:
        ends = planes.ends * np.array([always, ever])[:, None]
        ends[0, 0] -= (ever & ~always) * np.float32(PIXEL_SLACK)
        return Region(Planes(np.pad(ends, [(0, 0)] * 2 + [(window.reach,) * 2] * 2 + [(0, 0)] * 2)))

    rows, offsets = windows.each_window(first, last)
    is_open = cells.windows_open(rows, offsets)
    intervals, planes = map(on_canvas, noisy)
    return Boxes(intervals, planes, rows[is_open], offsets[is_open], cut_off, window)


def _pixels(claim: Claim, cells: CellBatch, margin: int, names: tuple[str, ...]) -> np.ndarray:
    """The two ends of each range, and with `names` each plane's radius, centre and slopes."""
    shape, space = claim.image.shape, claim.space
    window = pixels.window_for(cells.radii.max(axis=0), shape, space, claim.fill)
    padded = (np.resize(rows, (cells_at_once(claim), rows.shape[1])) for rows in cells[:2])
    settings = claim.fill, min(window, pixels.MAX_WINDOW), space.families, margin
    with tf.device(_DEVICE):
        given = (tf.constant(part, tf.float32) for part in (claim.image[None], *padded))
        return np.asarray(_traced(settings, names)(*given))


@functools.cache
def _traced(settings: Any, names: tuple[str, ...]) -> Callable[..., tf.Tensor]:
    fill, window, families, margin = settings

    def stacked(image: tf.Tensor, centres: tf.Tensor, radii: tf.Tensor) -> tf.Tensor:
        given = image, centres, radii, fill, window, families, margin
        if not names:
            return tf.stack(pixels.pixel_ranges(*given))
        (low, high), found = pixels.ranges_and_planes(*given, names)
        low = tf.maximum(low, found.centre - found.reach)
        high = tf.minimum(high, found.centre + found.reach)
        return tf.stack([low, high, found.radius, found.centre, *map(found.slopes.get, names)])

    return tf.function(stacked, autograph=False)
