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
        if not rt_cells.has_lattice(stage.space):
            most = stage.block_size(2 * rt_ascent.rounds_for(stage, False).starts)
        stage.in_blocks(examples, lambda block: self._refine(stage, scan.of(examples[block])), most)
        margin, gain = stage.margin[examples], np.ptp(scan.of(examples).margin, axis=1)
        return {"ceiling": np.maximum(margin + _STILL_TO_GAIN * gain, margin / 2), "gain": gain}

    def _refine(self, stage: Stage, scan: Scan) -> None:
        stage.margin[scan.examples] = scan.margin.max(axis=1)
        stage.transform[scan.examples] = scan.worst
        if not rt_cells.has_lattice(stage.space):
            rt_ascent.climb(stage, scan, self.coarse)
        elif stage.space.moves:
            counts = rt_cells.point_counts(stage, self.coarse)
            rt_cells.refine(stage, scan.examples, scan.transforms, scan.margin, counts, self.brief)


BRIEF_RT = RefinedRT(half_pixels=True, coarse=True, brief=True)
FINER_RT, FULL_RT = RefinedRT(half_pixels=True, brief=True), RefinedRT(half_pixels=True)


def needs_full_rt(runner: Runner) -> bool:
    """Whether every example gets `FULL_RT`, which then serves all the searches that follow.

    Nothing says that a user's transforms are smooth. Short rounds drop far examples by themselves.
    """
    has_rounds = not rt_cells.has_lattice(runner.threat.space)
    is_large = rt_ascent.is_large(runner.images.shape[1:])
    return bool(runner.threat.transforms) or (has_rounds and is_large)


@dataclasses.dataclass(frozen=True)
class _SpacedScan(PooledAttack):
    half_pixels: bool
    coarse: bool
    threat, is_separable = "rt", True

    def cost(self, effort: float) -> float:
        return math.prod(rt_cells.FEWEST_POINTS) / (4 if self.coarse else 1)

    def search(self, stage: Stage, examples: np.ndarray) -> Scan:
        space, shifts = stage.space, 3 if self.coarse else 6
        if rt_cells.has_lattice(space):
            transforms = space.lattice(rt_cells.point_counts(stage, self.coarse))
        else:
            transforms = space.spread(rt_ascent.rounds_for(stage, self.coarse).scanned)
            shifts = 2 if rt_ascent.is_large(stage.image_shape) else shifts
        if self.half_pixels:
            transforms = np.vstack([transforms, stage.threat.half_pixel_shifts(shifts)])
        return grid.scan(stage, examples, transforms)
