"""Grid search with adaptive refinement: a scan, then more points wherever a break could lie."""

import dataclasses
import math

import numpy as np

from tf_crobust.attacks import grid, rt_ascent, rt_cells
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, survivors
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.grid import Scan

# With more parameters than a lattice takes, the scan is of so many well-spread points.
_FEWEST_SPREAD, _SPREAD_POINTS = 48, 384
# The most margins of the scan in one piece of work.
_BLOCK_MARGINS = 1 << 16
# A better search is expected to gain at most this share of the range of a scan's margins, or to
# halve what is left of the margin, since one that is far from zero is hardly refined.
_STILL_TO_GAIN = 0.03


@dataclasses.dataclass(frozen=True)
class RefinedRT(PooledAttack):
    """A scan that is spaced by how far pixels move, and then a search between its points.

    Each point stands for a cell of transforms. The search cuts a cell in three wherever the
    margin at its centre and the example's slope leave room for a break inside it. With more than
    three parameters, it climbs from the scan's worst points instead.

    Args:
        half_pixels: also try upright shifts by half a pixel, at which a warp blurs most.
        coarse: scan every other point.
        brief: cut only the likeliest cells.
    """

    half_pixels: bool = False
    coarse: bool = False
    brief: bool = False
    name, threat, is_separable = "rt_refined", "rt", True

    def cost(self, effort: float) -> float:
        return (100 if self.coarse else 500) * effort

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        names = ("coarse_scan", "coarse_refined") if self.coarse else ("scan", self.name)
        scanned = runner.run(_SpacedScan(self.half_pixels, self.coarse), examples, names[0])
        standing = survivors(examples, [scanned])
        return [scanned, runner.run(self, standing, names[1], scan=scanned.outcome)]

    def search(self, stage: Stage, examples: np.ndarray, scan: Scan | None = None) -> Arrays:
        """Its outcome is for `audited`."""
        assert scan is not None
        most = max(1, _BLOCK_MARGINS // len(scan.transforms))
        most = most if rt_cells.has_lattice(stage) else stage.block_size(2 * rt_ascent.STARTS)
        stage.in_blocks(examples, lambda block: self._refine(stage, scan.of(examples[block])), most)
        margin, gain = stage.margin[examples], np.ptp(scan.of(examples).margin, axis=1)
        return {"ceiling": np.maximum(margin + _STILL_TO_GAIN * gain, margin / 2), "gain": gain}

    def _refine(self, stage: Stage, scan: Scan) -> None:
        stage.margin[scan.examples] = scan.margin.max(axis=1)
        stage.transform[scan.examples] = scan.worst
        if not rt_cells.has_lattice(stage):
            rt_ascent.climb(stage, scan, self.coarse)
        elif stage.space.moves:
            counts = rt_cells.point_counts(stage, self.coarse)
            rt_cells.refine(stage, scan.examples, scan.transforms, scan.margin, counts, self.brief)


BRIEF_RT = RefinedRT(half_pixels=True, coarse=True, brief=True)
FINER_RT, FULL_RT = RefinedRT(half_pixels=True, brief=True), RefinedRT(half_pixels=True)


@dataclasses.dataclass(frozen=True)
class _SpacedScan(PooledAttack):
    half_pixels: bool
    coarse: bool
    threat, is_separable = "rt", True

    def cost(self, effort: float) -> float:
        return math.prod(rt_cells.FEWEST_POINTS) / (4 if self.coarse else 1)

    def search(self, stage: Stage, examples: np.ndarray) -> Scan:
        space = stage.space
        if rt_cells.has_lattice(stage):
            transforms = space.lattice(rt_cells.point_counts(stage, self.coarse))
        else:
            count = _FEWEST_SPREAD + stage.scaled(_SPREAD_POINTS / (4 if self.coarse else 1))
            transforms = space.spread(min(rt_cells.MOST_POINTS, count))
        if self.half_pixels:
            blurred = stage.threat.half_pixel_shifts(3 if self.coarse else 6)
            transforms = np.vstack([transforms, blurred])
        return grid.scan(stage, examples, transforms)
