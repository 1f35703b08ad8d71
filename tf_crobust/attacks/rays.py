"""RayS (Chen and Gu, KDD 2020): an attack that needs nothing of a model but its answers."""

import dataclasses
import math

import numpy as np

from tf_crobust import losses
from tf_crobust.attacks.candidates import Candidates
from tf_crobust.attacks.context import Context
from tf_crobust.attacks.grid import logits_at
from tf_crobust.attacks.pool import Arrays
from tf_crobust.attacks.pooled import PooledAttack, Unsearched
from tf_crobust.attacks.slots import Start
from tf_crobust.attacks.witnesses import transforms_of

_QUERIES, _PROBES, _FIRST_RAYS = 20_000, 8, 24
# A flip is kept if it shortens the ray by a share of itself, which falls from the first to the last.
_FIRST_TOLERANCE, _LAST_TOLERANCE = 1e-3, 2e-6
# Continue while length − 10 × the last sweep's gain ≤ ε.
_PATIENCE = 10
_FLAT = "The model's scores do not move"


@dataclasses.dataclass(frozen=True)
class RayS(PooledAttack):
    """Shortens the ray from an image to the nearest wrong answer, by flipping blocks of its signs.

    It attacks only the examples whose scores do not move, and returns those for which it had no
    boundary to follow, or was still on its way when its queries ran out.

    Args:
        threat: `composition` if the transform was to be searched as well.
    """

    threat: str = "linf"

    def cost(self, effort: float) -> float:
        return effort * _QUERIES / 4

    def search(
        self,
        context: Context,
        examples: np.ndarray,
        around: np.ndarray | None,
        best: Candidates | None,
    ) -> Unsearched:
        """`best` has the points from which to start, if a search has left any."""

        def work(block: slice) -> Arrays:
            rows = examples[block]
            transforms, unsettled = transforms_of(rows, around), np.zeros(len(rows), bool)
            is_flat = _has_flat_scores(context, rows, transforms)
            if context.threat.norm == "linf" and is_flat.any():
                rays = _Rays(context, rows[is_flat], transforms[is_flat])
                unsettled[is_flat] = rays.shortened(best)
            return {"flat": is_flat, "unsettled": unsettled}

        found = context.in_blocks(examples, work, _PROBES, 4 * context.side_by_side)
        if context.threat.norm != "linf":
            cause = f"{_FLAT}, and its answers alone can be searched only in the ℓ∞ norm."
        elif self.threat == "composition" and context.threat.limits.any():
            cause = f"{_FLAT}, so nothing shows which transform lets noise do the most harm."
        else:
            cause = (
                f"{_FLAT}, and the search by its answers found no boundary to follow, or ran out "
                "of queries, of which a higher --effort gives more."
            )
            return Unsearched(examples[found["unsettled"]], cause)
        return Unsearched(examples[found["flat"]], cause)


def _has_flat_scores(context: Context, examples: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """Whether random noise of the full size mostly gives one and the same margin."""
    corners = context.candidates(examples, transforms[:, None].repeat(_PROBES, 1), Start.CORNER)
    margins = losses.margin(logits_at(context, corners), context.labels[corners.example]).numpy()
    repeats = np.diff(np.sort(margins.reshape(-1, _PROBES)), axis=1) == 0
    return repeats.mean(axis=1) >= 0.5


class _Rays:
    """For each example, the `signs` of a ray, and the least `length` at which the model errs."""

    def __init__(self, context: Context, examples: np.ndarray, transforms: np.ndarray) -> None:
        self._context, self._examples, self._transforms = context, examples, transforms
        self._centres = context.centres(examples, transforms).reshape(len(examples), -1)
        self._signs, self._length = np.ones_like(self._centres), np.full(len(examples), np.inf)
        self._queries = np.zeros(len(examples), int)
        self._tolerance = np.full(len(examples), _FIRST_TOLERANCE)

    def shortened(self, best: Candidates | None) -> np.ndarray:
        """Returns which examples stand without the search having come to rest."""
        context, every = self._context, np.arange(len(self._examples))
        self._start(best)
        budget, rows = context.scaled(_QUERIES), every[np.isfinite(self._length)]
        is_settled, sweeps = np.zeros(len(every), bool), 0
        while len(rows := rows[~context.broken[self._examples[rows]]]):
            before = self._length.copy()
            rows = self._sweep(rows, budget, sweeps)
            length, gain = self._length[rows], before[rows] - self._length[rows]
            # Each pixel may still hold a gain that is too small to have been kept.
            tolerance = self._tolerance[rows]
            hidden = length * tolerance * self._signs.shape[1] / 4 * (tolerance > _LAST_TOLERANCE)
            is_settled[rows] = length - _PATIENCE * gain - hidden > context.threat.epsilon
            self._tolerance[rows] = np.where(gain < hidden, tolerance / 8, tolerance)
            rows, sweeps = rows[~is_settled[rows]], sweeps + 1
        return ~is_settled

    def _start(self, best: Candidates | None) -> None:
        """Takes the shortest ray among those to the best point so far and to other images."""
        context, rows = self._context, np.arange(len(self._examples))
        draws = (context.uniform(self._examples, [_FIRST_RAYS]) + 1) / 2
        others = (draws * len(context.labels)).astype(int) % len(context.labels)
        if best is not None:
            aims = best.image[np.searchsorted(best.example, self._examples)].reshape(len(rows), -1)
            self._try(rows, np.where(aims > self._centres, 1, -1))
        self._try(rows, np.ones_like(self._signs))
        for other in others.T:
            aims = context.clean(other).reshape(len(rows), -1)
            self._try(rows, np.where(aims > self._centres, 1, -1))

    def _sweep(self, rows: np.ndarray, budget: int, number: int) -> np.ndarray:
        """Flips halves, then quarters, down to single pixels. Returns the rows that got through."""
        size = self._signs.shape[1]
        # Later sweeps go along the columns too, and cut their blocks elsewhere.
        places = np.arange(size).reshape(self._context.image_shape)
        places = np.roll(places.transpose([(2, 0, 1), (2, 1, 0)][number % 2]).ravel(), number**2)
        for level in range(math.ceil(math.log2(size)) + 1):
            for block in np.array_split(places, min(size, 2**level)):
                rows = rows[~self._context.broken[self._examples[rows]]]
                if not len(rows := rows[self._queries[rows] < budget]):
                    return rows
                signs = self._signs[rows]
                signs[:, block] *= -1
                self._try(rows, signs)
        return rows

    def _try(self, rows: np.ndarray, signs: np.ndarray) -> None:
        """Keeps each ray on which the model errs sooner, and finds its length by bisection."""
        epsilon = self._context.threat.epsilon
        high = np.maximum(np.minimum(self._length[rows] * (1 - self._tolerance[rows]), 1), epsilon)
        is_shorter = self._errs(rows, signs, high)
        rows, signs, high = rows[is_shorter], signs[is_shorter], high[is_shorter]
        self._signs[rows], self._length[rows] = signs, high
        # Most flips gain little, so the steps down start small and grow until one is too far.
        low, step = np.zeros(len(rows)), 4 * self._tolerance[rows]
        while (open_ := (high > epsilon) & (high - low > self._tolerance[rows] * high)).any():
            rows, signs, high, low, step = (a[open_] for a in (rows, signs, high, low, step))
            length = np.maximum(np.maximum(high * (1 - step), (low + high) / 2), epsilon)
            errs = self._errs(rows, signs, length)
            high, low = np.where(errs, length, high), np.where(errs, low, length)
            self._length[rows], step = high, 4 * step

    def _errs(self, rows: np.ndarray, signs: np.ndarray, length: np.ndarray) -> np.ndarray:
        context, examples = self._context, self._examples[rows]
        points = (self._centres[rows] + length[:, None] * signs).clip(0, 1).astype(np.float32)
        points = points.reshape(-1, *context.image_shape)
        self._queries[rows] += 1
        errs = context.pool.judge(points, context.labels[examples])[0] >= 0
        within = errs & (length <= context.threat.epsilon)
        context.claim(examples[within], self._transforms[rows[within]], points[within])
        return errs
