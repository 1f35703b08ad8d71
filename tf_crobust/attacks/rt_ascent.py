"""RT with more parameters than a lattice can cover: climb from the worst points of a scan."""

import math

import numpy as np

from tf_crobust.attacks import grid
from tf_crobust.attacks.ascent import ascend
from tf_crobust.attacks.context import Context
from tf_crobust.attacks.leads import Scan
from tf_crobust.attacks.slots import Start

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
        field = context.candidates(examples, starts, Start.CENTRE)
        ascend(context, field, steps, last=0.1, move=_FAR)
        _try_neighbours(context, examples[~context.broken[examples]], number, steps)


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
    field = context.standing(context.candidates(examples, best[examples], Start.CENTRE))
    ascend(context, field, steps, last=0.1, move=_NEAR)
