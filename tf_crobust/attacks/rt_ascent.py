"""RT with more parameters than a lattice can cover: climb from the worst points of a scan."""

import math

import numpy as np

from tf_crobust.attacks import grid
from tf_crobust.attacks.ascent import ascend
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.leads import Scan
from tf_crobust.attacks.engine.slots import Start

STARTS = 12
_AIMED, _STEPS, _ROUNDS, _NEIGHBOURS = 4, 10, 4, 48
# The first step of a climb from the scan, and of one from the best point, as shares of the limits.
_FAR, _NEAR = 0.3, 0.08
# An example stays while its margin is within this many of the scan's standard deviations of zero.
_WITHIN_REACH = 2.0
UNGUIDED = (
    "Its scores do not change with the transform, and more than three parameters are too many to "
    "scan. Give a model that returns scores, or a threat with fewer parameters."
)


def climb(context: Context, scan: Scan) -> None:
    """Rounds of gradient ascent in the parameters, and of random steps that need no gradient."""
    space, seen, root = context.space, context.seen, math.sqrt(context.config.effort)
    deviation = np.nan_to_num(scan.margin).std(axis=1, dtype=np.float64)
    seen.unsearched[scan.examples[(scan.margin == scan.margin[:, :1]).all(axis=1)]] = UNGUIDED
    count, steps = max(1, round(STARTS * min(1, root))), max(3, round(_STEPS * min(1, root)))
    diverse = scan.diverse(space.radius, count * context.scaled(_ROUNDS))
    for number in range(context.scaled(_ROUNDS)):
        is_open = ~context.broken[scan.examples]
        if number:
            is_open &= seen.margin[scan.examples] > -_WITHIN_REACH * max(1, root) * deviation
        if not len(examples := scan.examples[is_open]):
            return
        ranks = (np.arange(_AIMED) + number * _AIMED) % scan.targets.shape[1]
        places = (np.arange(count) + number * count) % diverse.shape[1]
        starts = np.hstack([diverse[is_open][:, places], scan.target_transforms[is_open][:, ranks]])
        _ascend(context, examples, starts, steps, _FAR)
        _try_neighbours(context, examples[~context.broken[examples]], number, steps)


def _ascend(
    context: Context, examples: np.ndarray, starts: np.ndarray, steps: int, move: float
) -> None:
    """From starts [N, K, P]: by gradients, or by finite differences where those move nothing."""
    space, moved = context.space, context.seen.moved
    moved[examples] = False
    ascend(context, context.candidates(examples, starts, Start.CENTRE), steps, last=0.1, move=move)
    axes, is_open = np.diag(space.radius)[space.radius > 0], ~moved[examples]
    for size in np.geomspace(1.5 * move, move / 6, steps):
        is_open &= ~context.broken[examples]
        if not (count := is_open.sum()):
            return
        probes = space.clip(starts[is_open, :, None] + size * np.vstack([axes, -axes]))
        margins = grid.margins_at(
            context, examples[is_open], probes.reshape(count, -1, axes.shape[1])
        )
        up, down = np.moveaxis(np.nan_to_num(margins).reshape(count, -1, 2, len(axes)), 2, 0)
        starts[is_open] = space.clip(starts[is_open] + size * np.sign(up - down) @ axes)


def _try_neighbours(context: Context, examples: np.ndarray, number: int, steps: int) -> None:
    """Random steps from the best point, as bilinear reads give the margin many small peaks."""
    if not len(examples):
        return
    space, best = context.space, context.seen.transform
    draws = context.uniform(examples, [2, _NEIGHBOURS, len(space.names)], number)
    reach = np.geomspace(1, 0.03, _NEIGHBOURS)[:, None] * space.radius
    # Half of the parameters keep their values, as the best point often lies on their limits.
    moved = best[examples, None] + reach * draws[:, 0] * (draws[:, 1] > 0)
    grid.margins_at(context, examples, space.clip(moved))
    if len(examples := examples[~context.broken[examples]]):
        _ascend(context, examples, best[examples, None], steps, _NEAR)
