"""RT off the grid: random search around each example's worst transforms, by successive halving.

With three dimensions, forward passes do as well as gradients, and no model can mask them.
"""

import numpy as np

from tf_crobust.attacks import grid
from tf_crobust.attacks.arena import Arena, Arrays
from tf_crobust.attacks.candidates import Candidates

# Transforms kept per example, tries around each, and their reach as a share of the limits.
_STAGES = ((12, 4, 0.3), (5, 8, 0.2), (2, 12, 0.12), (1, 16, 0.06), (1, 12, 0.025))
# The grid is finer in θ than in the shifts.
_REACH = np.array([0.6, 1, 1], np.float32)


def rt_refined(arena: Arena, survey: grid.Survey) -> np.ndarray:
    """The worst transform found for each of the survey's examples."""
    limits = arena.threat.limits
    if not limits.any():
        return survey.worst
    arena.expect(len(survey.examples) * sum(k * arena.scaled(n) for k, n, _ in _STAGES))

    def work(block: slice) -> Arrays:
        part = survey.of(survey.examples[block])
        starts = grid.diverse(part, limits, _STAGES[0][0], apart=0.55)
        owners = np.repeat(part.examples, starts.shape[1])
        best = Candidates.at(arena, owners, starts.reshape(-1, 3))
        _try(arena, best, best.transform.copy())
        for stage, (kept, tries, reach) in enumerate(_STAGES):
            best, tries = best.best(kept), arena.scaled(tries)
            each = len(best) // len(part.examples)
            draws = arena.uniform(part.examples, [each, tries, 3], stage).reshape(-1, tries, 3)
            for offset in (draws * reach * _REACH * limits).transpose(1, 0, 2):
                _try(arena, best, np.clip(best.transform + offset, -limits, limits))
        return {"worst": best.best().transform}

    return arena.in_blocks(survey.examples, work, _STAGES[0][0])["worst"]


def _try(arena: Arena, best: Candidates, transforms: np.ndarray) -> None:
    rows = np.flatnonzero(~arena.broken[best.example])
    if len(rows):
        examples = best.example[rows]
        points = arena.centres(examples, transforms[rows])
        reading = arena.engine.read(points, arena.labels[examples])
        best.observe(arena, rows, transforms[rows], points, reading)
