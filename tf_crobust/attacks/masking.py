"""Judge example by example whether gradients have been of use, and search without them if not."""

import dataclasses

import numpy as np

from tf_crobust.attacks import square
from tf_crobust.attacks.engine.candidates import Candidates
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.slots import Start

_TRIAL_QUERIES = 31
# The queries of each further leg. Continue while margin + 10 × gain ≥ 0.
_LEGS, _PATIENCE = (200, 1000, 3800), 10
# Where Square's schedule has reached squares of a tenth of the image's side.
_MIDDLE_SQUARES = 501


def keeping_up(context: Context, ascended: Candidates) -> Candidates:
    """A brief Square from scratch, on the examples where it does as well as an ascent has."""
    start = context.candidates(ascended.example, context.starts(ascended.example), Start.STRIPES)
    return _no_worse(square.continue_square(context, start, 1, _TRIAL_QUERIES), ascended)


@dataclasses.dataclass(frozen=True)
class SquareWhereMasked(PooledAttack):
    """Square, on the examples where it still gains on the gradients' best, or keeps up with it."""

    threat: str

    def cost(self, effort: float) -> float:
        return 4 * _TRIAL_QUERIES

    def search(self, context: Context, examples: np.ndarray) -> None:
        best, doubtful = context.leads.best, context.leads.doubtful
        assert best is not None and doubtful is not None
        best = before = best.take(np.isin(best.example, examples))
        query = _MIDDLE_SQUARES
        for queries in (_TRIAL_QUERIES, _LEGS[0], *map(context.scaled, _LEGS[1:])):
            after = square.continue_square(context, before, query, queries)
            gain = after.margin - before.margin[np.searchsorted(before.example, after.example)]
            before, query = after.take(after.margin + _PATIENCE * gain >= 0), query + queries
        doubtful = doubtful.take(np.isin(doubtful.example, examples))
        doubtful = _no_worse(
            square.continue_square(context, doubtful, 1 + _TRIAL_QUERIES, _LEGS[0]), best
        )
        square.continue_square(
            context, doubtful, 1 + _TRIAL_QUERIES + _LEGS[0], context.scaled(square.Square.queries)
        )


def _no_worse(rows: Candidates, others: Candidates) -> Candidates:
    return rows.take(rows.margin >= others.margin[np.searchsorted(others.example, rows.example)])
