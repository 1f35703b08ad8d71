"""RT with more parameters than a lattice can cover: climb from the worst points of a scan."""

import math

import numpy as np

from tf_crobust.attacks import grid, rt_cells
from tf_crobust.attacks.ascent import ascend
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage, Unsearched
from tf_crobust.attacks.grid import Scan

# Each round climbs from so many diverse points, and from the worst for so many wrong classes.
STARTS, _AIMED, _STEPS, _ROUNDS = 12, 4, 10, 4
# The first step of a climb from the scan, and of one from the best point, as shares of the limits.
_FAR, _NEAR = 0.3, 0.08
# Bilinear reads give the margin many small peaks, which random steps of these sizes cross.
_RANDOM_STEPS = np.geomspace(1, 0.03, 48)
# Along each axis of a user's transform of one, two or three parameters: a point for each pixel of a
# small image's side, where that keeps the lattice near a thousand points.
_OWN_POINTS = (65, 33, 11)
# An example stays while its margin is within this many of the scan's standard deviations of zero.
_WITHIN_REACH = 2.0


def climb(stage: Stage, scan: Scan, coarse: bool) -> None:
    """Rounds of gradient ascent in the parameters, and of tries that need no gradient."""
    effort = stage.config.effort / (_ROUNDS if coarse else 1)
    root, rounds = math.sqrt(effort), max(1, round(_ROUNDS * effort))
    deviation = np.nan_to_num(scan.margin).std(axis=1, dtype=np.float64)
    is_flat = (scan.margin == scan.margin[:, :1]).all(axis=1)
    stage.unsearched[scan.examples[is_flat]] = Unsearched.TOO_MANY_PARAMETERS
    count, steps = max(1, round(STARTS * min(1, root))), max(3, round(_STEPS * min(1, root)))
    diverse = scan.diverse(stage.space.radius, count * rounds)
    for number in range(rounds):
        is_open = ~stage.broken[scan.examples]
        if number:
            is_open &= stage.margin[scan.examples] > -_WITHIN_REACH * max(1, root) * deviation
        if not len(examples := scan.examples[is_open]):
            return
        ranks = (np.arange(_AIMED) + number * _AIMED) % scan.targets.shape[1]
        places = (np.arange(count) + number * count) % diverse.shape[1]
        starts = np.hstack([diverse[is_open][:, places], scan.target_transforms[is_open][:, ranks]])
        _ascend(stage, examples, starts, steps, _FAR)
        if not number:
            _sweep_own_transforms(stage, examples, steps)
        if len(examples := examples[~stage.broken[examples]]):
            grid.try_nearby(stage, examples, stage.transform[examples], _RANDOM_STEPS, number)
            _try_limits(stage, examples)
        if len(examples := examples[~stage.broken[examples]]):
            _ascend(stage, examples, stage.transform[examples, None], steps, _NEAR)


def _try_limits(stage: Stage, examples: np.ndarray) -> None:
    """The best point with one parameter at either limit, as both ends are often peaks."""
    space, best = stage.space, stage.transform[examples, None]
    is_moved = np.diag(space.radius > 0)[space.radius > 0]
    ends = [np.where(is_moved, end, best) for end in (space.low, space.high)]
    grid.margins_at(stage, examples, np.hstack(ends))


def _sweep_own_transforms(stage: Stage, examples: np.ndarray, steps: int) -> None:
    """A user's transform may have steps that no gradient shows, so each gets a lattice of its own.

    The other parameters stay at the best point so far, and then climb from its worst points.
    """
    space = stage.space
    for family in stage.threat.transforms:
        varying = np.flatnonzero(np.isin(space.names, family.parameters) & (space.radius > 0))
        for first in range(0, len(varying), rt_cells.MOST_AXES):
            if not len(examples := examples[~stage.broken[examples]]):
                return
            axes = np.isin(range(len(space.names)), varying[first : first + rt_cells.MOST_AXES])
            counts = np.where(axes, _OWN_POINTS[axes.sum() - 1], 1).tolist()
            transforms = np.where(axes, space.lattice(counts), stage.transform[examples, None])
            margins = grid.margins_at(stage, examples, transforms)
            rt_cells.refine(stage, examples, transforms, margins, counts, brief=True)
            worst = np.argsort(-margins, axis=1)[:, :STARTS, None]
            _ascend(stage, examples, np.take_along_axis(transforms, worst, axis=1), steps, _FAR)


def _ascend(
    stage: Stage, examples: np.ndarray, starts: np.ndarray, steps: int, move: float
) -> None:
    """From starts [N, K, P]: by gradients, or by finite differences where those move nothing."""
    space, moved = stage.space, stage.moved
    moved[examples] = False
    ascend(stage, stage.candidates(examples, starts, Start.CENTRE), steps, last=0.1, move=move)
    axes, is_open = np.diag(space.radius)[space.radius > 0], ~moved[examples]
    for size in np.geomspace(1.5 * move, move / 6, steps):
        is_open &= ~stage.broken[examples]
        if not (count := is_open.sum()):
            return
        probes = space.clip(starts[is_open, :, None] + size * np.vstack([axes, -axes]))
        margins = grid.margins_at(
            stage, examples[is_open], probes.reshape(count, -1, axes.shape[1])
        )
        up, down = np.moveaxis(np.nan_to_num(margins).reshape(count, -1, 2, len(axes)), 2, 0)
        starts[is_open] = space.clip(starts[is_open] + size * np.sign(up - down) @ axes)
