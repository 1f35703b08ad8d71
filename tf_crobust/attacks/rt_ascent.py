"""RT with more parameters than a lattice can cover: climb from the worst points of a scan."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_crobust.attacks import grid, rt_cells
from tf_crobust.attacks.ascent import Loss, ascend
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage, Unsearched
from tf_crobust.attacks.grid import Scan


class Rounds(NamedTuple):
    """How a search of many parameters spends its passes.

    Args:
        scanned: the points of the scan that it starts from.
        most: the most rounds.
        starts: a round climbs from so many diverse points, and towards `aimed` classes.
        steps: of each climb, and `stride` the first of them as a share of the limits.
        tries: the random steps of a round.
        period: one round in so many tries each parameter's limits, and every JPEG quality.
        reach: an example stays while it is so many of the scan's standard deviations from a break.
        narrowing: that reach falls with the rounds done, to this power.
    """

    scanned: int
    most: int
    starts: int
    aimed: int
    steps: int
    stride: float
    tries: int
    period: int
    reach: float
    narrowing: float


# A pass of a large image costs so much that rounds are short, and an example that is far from a
# break leaves after the first.
_WIDE = Rounds(432, 4, 12, 4, 10, 0.3, 48, period=1, reach=2, narrowing=0)
_NARROW = Rounds(32, 12, 1, 1, 7, 0.6, 12, period=4, reach=3, narrowing=0.5)
_LARGE_IMAGE = 128 * 128
_FEWEST_SCANNED = 1 / 9  # The share of a scan that no effort cuts.
# The first step of a climb from the best point, as a share of the limits.
_NEAR = 0.08
# A class that is far behind at the scan's points may win in a corner. So the first round aims at
# each likely class, in a few steps that cross the limits, and later ones at so many of the nearest.
_AIMED_STEPS, _ACROSS, _CLOSE = 3, 1.2, 3
# Bilinear reads give the margin many small peaks, which random steps between these sizes cross.
_RANDOM_STEPS = 1, 0.03
# Along each axis of a user's transform of one, two or three parameters: a point for each pixel of a
# small image's side, where that keeps the lattice near a thousand points.
_OWN_POINTS = (65, 33, 11)


def is_large(image_shape: tuple[int, ...]) -> bool:
    """Whether such images get many short rounds."""
    return image_shape[0] * image_shape[1] >= _LARGE_IMAGE


def rounds_for(stage: Stage, coarse: bool) -> Rounds:
    """The rounds that suit the stage's images and effort."""
    whole = _NARROW if is_large(stage.image_shape) else _WIDE
    effort = stage.config.effort / (_WIDE.most if coarse else 1)
    root = math.sqrt(min(1, effort))
    scanned = round(whole.scanned * (_FEWEST_SCANNED + (1 - _FEWEST_SCANNED) * effort))
    return whole._replace(
        scanned=min(rt_cells.MOST_POINTS, max(grid.PER_SLOT, scanned)),
        most=max(1, round(whole.most * effort)),
        starts=max(1, round(whole.starts * root)),
        steps=max(3, round(whole.steps * root)),
    )


def climb(stage: Stage, scan: Scan, coarse: bool) -> None:
    """Rounds of gradient ascent in the parameters, and of tries that need no gradient."""
    plan = rounds_for(stage, coarse)
    reach = plan.reach * np.nan_to_num(scan.margin).std(axis=1, dtype=np.float64)
    reach *= max(1, math.sqrt(stage.config.effort / (_WIDE.most if coarse else 1)))
    is_flat = (scan.margin == scan.margin[:, :1]).all(axis=1)
    stage.unsearched[scan.examples[is_flat]] = Unsearched.TOO_MANY_PARAMETERS
    diverse = scan.diverse(stage.space.radius, plan.starts * plan.most)
    sizes, nearness = np.geomspace(*_RANDOM_STEPS, plan.tries), np.zeros(scan.targets.shape)
    for number in range(plan.most):
        is_open = ~stage.broken[scan.examples]
        if number:
            is_open &= stage.margin[scan.examples] > -reach / number**plan.narrowing
        if not len(examples := scan.examples[is_open]):
            return
        places = (np.arange(plan.starts) + number * plan.starts) % diverse.shape[1]
        turns = np.arange(plan.aimed) + number * plan.aimed
        of_classes = scan.target_transforms[is_open][
            :, turns[: plan.starts - 1] % scan.targets.shape[1]
        ]
        starts = diverse[is_open][:, places]
        _ascend(stage, examples, np.hstack([starts, of_classes]), plan.steps, plan.stride)
        if number:  # The classes that came nearest take turns, from new starts.
            turns = (turns - 1) % max(_CLOSE, plan.aimed)
            ranks = np.argsort(-nearness[is_open], axis=1)[:, turns % scan.targets.shape[1]]
            targets = np.take_along_axis(scan.targets[is_open], ranks, axis=1)
            _ascend(stage, examples, starts[:, turns % plan.starts], plan.steps, _ACROSS, targets)
        else:
            aim = scan.target_transforms[is_open], _AIMED_STEPS, _ACROSS, scan.targets[is_open]
            nearness[is_open] = _ascend(stage, examples, *aim)
        is_thorough = number % plan.period == 1 % plan.period
        for counts, fixed in _lattices(stage):
            if is_thorough if stage.space.is_discrete[counts > 1].any() else not number:
                _sweep(stage, examples[~stage.broken[examples]], counts, fixed, plan)
        if len(examples := examples[~stage.broken[examples]]):
            grid.try_nearby(stage, examples, stage.transform[examples], sizes, number)
            if is_thorough:
                _try_limits(stage, examples)
        if len(examples := examples[~stage.broken[examples]]):
            _ascend(stage, examples, stage.transform[examples, None], plan.steps, _NEAR)


def _try_limits(stage: Stage, examples: np.ndarray) -> None:
    """The best point with one parameter at either limit, as both ends are often peaks."""
    space, best = stage.space, stage.transform[examples, None]
    is_moved = np.diag(space.radius > 0)[space.radius > 0]
    ends = [np.where(is_moved, end, best) for end in (space.low, space.high)]
    grid.margins_at(stage, examples, np.hstack(ends))


def _lattices(stage: Stage) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each family with steps or places: the points along each axis, and the axes at a limit.

    Nothing says that a user's transform has no steps. A cover is moved about at its full size.
    """
    space, stops = stage.space, stage.space.stops(stage.image_shape)
    for family in space.families:
        varies = np.isin(space.names, family.parameters) & (space.radius > 0)
        if stops[varies].any():
            fixed = varies & ~space.is_place & ~space.is_discrete
            yield np.where(varies & ~fixed, stops, 1), fixed
        elif family in stage.threat.transforms:
            varying = np.flatnonzero(varies)
            for first in range(0, len(varying), rt_cells.MOST_AXES):
                axes = np.isin(range(len(varies)), varying[first : first + rt_cells.MOST_AXES])
                yield np.where(axes, _OWN_POINTS[axes.sum() - 1], 1), np.zeros_like(axes)


def _sweep(
    stage: Stage, examples: np.ndarray, counts: np.ndarray, fixed: np.ndarray, plan: Rounds
) -> None:
    """Tries a lattice with the other parameters at the best so far, and climbs from its worst."""
    if not len(examples):
        return
    space = stage.space
    others = np.where(fixed, space.high, stage.transform[examples, None])
    transforms = np.where(counts > 1, space.lattice(counts.tolist()), others)
    margins = grid.margins_at(stage, examples, transforms)
    rt_cells.refine(stage, examples, transforms, margins, counts.tolist(), brief=True)
    if not space.is_discrete[counts > 1].any():
        worst = np.argsort(-margins, axis=1)[:, : _WIDE.starts, None]
        starts = np.take_along_axis(transforms, worst, axis=1)
        if fixed.any():  # One step would take a cover off its place.
            _ascend(stage, examples, starts, _AIMED_STEPS, _ACROSS, held=fixed | space.is_place)
        _ascend(stage, examples, starts, plan.steps, _NEAR if fixed.any() else _WIDE.stride)


def _ascend(
    stage: Stage,
    examples: np.ndarray,
    starts: np.ndarray,
    steps: int,
    move: float,
    targets: np.ndarray | None = None,
    held: np.ndarray | None = None,
) -> np.ndarray:
    """From starts [N, K, P]: by gradients, or by finite differences where those move nothing.

    Returns the highest loss of each climb, which aims at its class if `targets` [N, K] has one.
    """
    moved, field = stage.moved, stage.candidates(examples, starts, Start.CENTRE)
    moved[examples] = False
    loss, target = (Loss.MARGIN, 0) if targets is None else (Loss.TARGETED_MARGIN, targets.ravel())
    seen = ascend(
        stage, field, steps, 1.0, 0.1, loss, target, move=move, reports=["top_loss"], held=held
    )
    _by_differences(stage, examples, starts.copy(), steps, min(move, _WIDE.stride))
    return seen.get("top_loss", field.margin).reshape(starts.shape[:2])


def _by_differences(
    stage: Stage, examples: np.ndarray, starts: np.ndarray, steps: int, move: float
) -> None:
    space, moved = stage.space, stage.moved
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
