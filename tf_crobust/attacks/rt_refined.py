"""RT as good as exactly: a scan, then more points wherever a break could still lie."""

import dataclasses
import math

import numpy as np

from tf_crobust.attacks import grid, rt_ascent
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.leads import Leads, Scan
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, Stage, survivors

# From one point of the scan to the next, the edge of the image moves by at most so many pixels,
# or by that many 32nds of a larger image's side.
_SPACING, _SPACED_SIDE = 1.5, 32
_FEWEST_POINTS, _FEWEST_OTHERS, _MOST_POINTS = (11, 5, 5), 7, 4096
# With more parameters that vary, the scan is of so many well-spread points, and is no lattice.
_MOST_AXES, _SPREAD_POINTS = 3, 384
# A cell has room for a break if its margin would reach zero at this multiple of the example's
# slope, which is the 32nd steepest between neighbouring points of the scan.
_SLOPE_FACTOR, _SLOPE_RANK = 3.0, 32
# The most points for an example, for each point of the scan.
_POINTS_PER_SCANNED = 24
_SMALLEST_CELL = 0.01


@dataclasses.dataclass(frozen=True)
class RefinedRT(PooledAttack):
    """A scan that is spaced by how far pixels move, and then a search between its points.

    Each point stands for a cell of transforms. The search cuts a cell in three wherever the
    margin at its centre and the example's slope leave room for a break inside it. With more than
    three parameters, it climbs from the scan's worst points instead.

    Args:
        half_pixels: also try upright shifts by half a pixel, at which a warp blurs most.
    """

    half_pixels: bool = False
    name, threat = "rt_refined", "rt"

    def cost(self, effort: float) -> float:
        return 500 * effort

    def stages(self, runner: Runner, examples: np.ndarray) -> list[Stage]:
        scanned = runner.run(_Scan(self.half_pixels), examples, separable=True)
        standing = survivors(examples, [scanned])
        return [scanned, runner.following(scanned.leads).run(self, standing, separable=True)]

    def block_size(self, context: Context) -> int:
        most = max(1, (1 << 16) // len(context.scan(np.zeros(0, int)).transforms))
        return most if _has_lattice(context) else context.block_size(2 * rt_ascent.STARTS)

    def search_block(self, context: Context, examples: np.ndarray) -> None:
        scan = context.scan(examples)
        context.seen.margin[examples] = scan.margin.max(axis=1)
        context.seen.transform[examples] = scan.worst
        if not _has_lattice(context):
            rt_ascent.climb(context, scan)
        elif context.space.moves:
            _Cells(context, scan).refine()


def from_worst_warps(runner: Runner, refined: Stage) -> Runner:
    """The runner with the scan, and each example's worst transform, that `RefinedRT` found."""
    return runner.following(Leads(refined.seen.transform, refined.leads.scan))


@dataclasses.dataclass(frozen=True)
class _Scan(PooledAttack):
    half_pixels: bool
    name, threat = "scan", "rt"

    def cost(self, effort: float) -> float:
        return math.prod(_FEWEST_POINTS) + 36 * self.half_pixels

    def search(self, context: Context, examples: np.ndarray) -> None:
        space = context.space
        if _has_lattice(context):
            transforms = [space.lattice(_point_counts(context))]
        else:
            transforms = [space.spread(min(_MOST_POINTS, 48 + context.scaled(_SPREAD_POINTS)))]
        transforms += [context.threat.half_pixel_shifts()] * self.half_pixels
        context.leads.scan = grid.scan(context, examples, np.vstack(transforms))


def _has_lattice(context: Context) -> bool:
    return int(np.count_nonzero(context.space.radius)) <= _MOST_AXES


def _point_counts(context: Context) -> list[int]:
    """The scan's points along each axis. The counts are odd, so that zero is among them."""
    reach = context.space.radius * context.space.pixels_per_unit(context.image_shape)
    spacing = _SPACING * max(1, max(context.image_shape[:2]) / _SPACED_SIDE)
    fewest = [*_FEWEST_POINTS, *[_FEWEST_OTHERS] * (len(reach) - 3)]
    while True:
        counts = np.maximum(2 * np.ceil(reach / spacing) + 1, fewest) ** (reach > 0)
        if counts.prod() <= _MOST_POINTS:
            return counts.astype(int).tolist()
        spacing *= 1.1


class _Cells:
    """Each example's cells, as [examples, cells] arrays of which the first `count` are in use."""

    def __init__(self, context: Context, scan: Scan) -> None:
        self._context, self._examples, self._space = context, scan.examples, context.space
        self._pixels = context.space.pixels_per_unit(context.image_shape)
        counts = _point_counts(context)
        spacing = 2 * self._space.radius / np.maximum(np.subtract(counts, 1), 1)
        self._count = len(scan.transforms)
        shape = len(scan.examples), self._count + context.scaled(_POINTS_PER_SCANNED * self._count)
        self._margin, self._size = np.zeros((2, *shape), np.float32)
        self._centre, self._radius = np.zeros((2, *shape, len(counts)), np.float32)
        self._store(np.arange(shape[0]), slice(self._count), scan.transforms, spacing / 2)
        self._margin[:, : self._count] = scan.margin
        lattice = scan.margin[:, : math.prod(counts)].reshape(-1, *counts)
        slopes = [
            abs(np.diff(lattice, axis=axis + 1)).reshape(len(lattice), -1) / (step * pixels)
            for axis, (step, pixels) in enumerate(zip(spacing, self._pixels, strict=True))
            if step
        ]
        ranked = np.sort(np.nan_to_num(np.hstack(slopes)), axis=1)
        slope = ranked[:, -1 - min(_SLOPE_RANK, ranked.shape[1] // 20)]
        # Scores that do not move say nothing of where a break lies, so every cell has room.
        factor = _SLOPE_FACTOR * max(1, context.config.effort) ** 0.25
        self._steepest = np.where(slope > 0, factor * slope, np.inf)

    def refine(self) -> None:
        """Cuts the cells that have most room, round by round."""
        context, rows = self._context, np.arange(len(self._examples))
        while len(rows := rows[~context.broken[self._examples[rows]]]):
            margin, size = self._margin[rows, : self._count], self._size[rows, : self._count]
            needed_slope = np.where(size > _SMALLEST_CELL, -margin / size, np.inf)
            has_room = needed_slope.min(axis=1) < self._steepest[rows]
            rows, needed_slope = rows[has_room], needed_slope[has_room]
            # Each example fills whole slots, and a few examples fill all of them between them.
            slots = max(4, context.side_by_side // max(1, len(rows)))
            left = self._margin.shape[1] - self._count
            cuts = min(slots * grid.PER_SLOT // 2, left // 2, self._count // 4)
            if not len(rows) or not cuts:
                break
            self._cut(rows, np.argpartition(needed_slope, cuts, axis=1)[:, :cuts])

    def _cut(self, rows: np.ndarray, cells: np.ndarray) -> None:
        """Each cell keeps the middle third of its longest side, and two new ones get the rest."""
        centre, radius = self._centre[rows[:, None], cells], self._radius[rows[:, None], cells]
        step = (
            2
            / 3
            * radius
            * np.eye(len(self._pixels), dtype=np.float32)[(radius * self._pixels).argmax(axis=2)]
        )
        self._store(rows[:, None], cells, centre, radius - step)
        centres = np.hstack([centre - step, centre + step])
        new = slice(self._count, self._count + centres.shape[1])
        inside = self._space.clip(centres)
        self._store(rows, new, inside, np.hstack([radius - step] * 2))
        margin = grid.margins_at(self._context, self._examples[rows], inside)
        self._margin[rows, new] = np.where((inside == centres).all(axis=2), margin, -np.inf)
        self._count = new.stop

    def _store(
        self, rows: np.ndarray, cells: np.ndarray | slice, centre: np.ndarray, radius: np.ndarray
    ) -> None:
        self._centre[rows, cells], self._radius[rows, cells] = centre, radius
        self._size[rows, cells] = np.linalg.norm(radius * self._pixels, axis=-1)
