"""RayS (Chen and Gu, KDD 2020): an attack that needs nothing of a model but its answers."""

import dataclasses
import math

import numpy as np

from tf_crobust import warp
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.pooled import PooledAttack

_QUERIES, _FIRST_RAYS, _TRANSFORMS = 20_000, 24, 48
# A flip is kept if it shortens the ray by this share, which falls from the first to the last.
_FIRST_TOLERANCE, _LAST_TOLERANCE = 1e-3, 2e-6
# Continue while length − 10 × the last sweep's gain ≤ ε.
_PATIENCE = 10
_NO_GRADIENT = "The model gives no gradient for them"


@dataclasses.dataclass(frozen=True)
class RayS(PooledAttack):
    """Shortens the ray from an image to the nearest wrong answer, by flipping blocks of its signs.

    Args:
        is_stuck: for each example, whether no earlier search had anything to follow. Those for
            which RayS cannot stand in for a gradient attack are marked as unsearched.
        moves: search the transform as well.
    """

    is_stuck: np.ndarray = dataclasses.field(repr=False)
    moves: bool = False
    threat = "linf"

    def cost(self, effort: float) -> float:
        return effort * _QUERIES / 4

    def block_size(self, context: Context) -> int:
        return min(context.block_size(), 4 * context.side_by_side)

    def search_block(self, context: Context, examples: np.ndarray) -> None:
        moves, unsearched = self.moves and context.space.moves, self.is_stuck[examples]
        if context.threat.norm != "linf":
            cause = "only ℓ∞ can be searched without one"
        elif moves:  # Against models whose true figure is known, it fell several points short.
            _Rays(context, examples, moves).shorten()
            cause = "without one no search finds the worst transform and noise together"
        else:
            unsearched &= ~_Rays(context, examples, moves).shorten()
            cause = "the search by its answers found no boundary, or needs a higher --effort"
        context.seen.unsearched[examples[unsearched]] = f"{_NO_GRADIENT}, and {cause}."


class _Rays:
    """For each example, the `signs` of a ray, and the least `length` at which the model errs."""

    def __init__(self, context: Context, examples: np.ndarray, moves: bool) -> None:
        self._context, self._examples, self._moves = context, examples, moves
        self._transforms, self._epsilons = context.starts(examples), context.epsilons[examples]
        self._centres = context.centres(examples, self._transforms)
        self._signs, self._length = np.ones_like(self._centres), np.full(len(examples), np.inf)
        self._queries = np.zeros(len(examples), int)
        self._tolerance = np.full(len(examples), _FIRST_TOLERANCE)

    def shorten(self) -> np.ndarray:
        """Returns the examples on which the search came to rest."""
        pixels = self._signs[0].size
        self._start()
        rows = np.flatnonzero(np.isfinite(self._length))
        is_settled, sweeps = np.zeros(len(self._examples), bool), 0
        while len(rows := self._open(rows)):
            before = self._length.copy()
            rows = self._sweep(rows, sweeps)
            length, tolerance = self._length[rows], self._tolerance[rows]
            gain = before[rows] - length
            # Each pixel may still hold a gain that is too small to have been kept.
            hidden = length * tolerance * pixels / 4 * (tolerance > _LAST_TOLERANCE)
            is_settled[rows] = length - _PATIENCE * gain - hidden > self._epsilons[rows]
            self._tolerance[rows] = np.where(gain < hidden, tolerance / 8, tolerance)
            rows, sweeps = rows[~is_settled[rows]], sweeps + 1
        return is_settled

    def _open(self, rows: np.ndarray) -> np.ndarray:
        has_queries = self._queries[rows] < self._context.scaled(_QUERIES)
        return rows[has_queries & ~self._context.broken[self._examples[rows]]]

    def _start(self) -> None:
        """Takes the shortest ray among those to the best point so far, to white and to images."""
        context, rows = self._context, np.arange(len(self._examples))
        draws = (context.uniform(self._examples, [_FIRST_RAYS]) + 1) / 2
        others = (draws * len(context.labels)).astype(int) % len(context.labels)
        if best := context.leads.best:
            aims = best.image[np.searchsorted(best.example, self._examples)]
            self._try(rows, np.where(aims > self._centres, 1, -1))
        self._try(rows, np.ones_like(self._signs))
        for other in others.T:
            self._try(rows, np.where(context.clean(other) > self._centres, 1, -1))

    def _sweep(self, rows: np.ndarray, number: int) -> np.ndarray:
        """Flips halves, then quarters, down to single pixels. Returns the rows that got through."""
        size = self._signs[0].size
        # Later sweeps go along the columns too, and cut their blocks elsewhere.
        places = np.arange(size).reshape(self._context.image_shape)
        places = np.roll(places.transpose([(2, 0, 1), (2, 1, 0)][number % 2]).ravel(), number**2)
        for level in range(math.ceil(math.log2(size)) + 1):
            if self._moves and len(rows):
                self._move(rows, number, level)
            for block in np.array_split(places, min(size, 2**level)):
                if not len(rows := self._open(rows)):
                    return rows
                signs = self._signs[rows]
                signs.reshape(len(rows), -1)[:, block] *= -1
                self._try(rows, signs)
        return rows

    def _move(self, rows: np.ndarray, *purpose: int) -> None:
        """Tries other transforms, far and then near, with the signs moved along with the image."""
        context, space = self._context, self._context.space
        draws = context.uniform(self._examples[rows], [_TRANSFORMS, len(space.names)], *purpose)
        for reach, draw in zip(
            np.geomspace(2, 0.02, _TRANSFORMS), draws.swapaxes(0, 1), strict=True
        ):
            transforms = space.clip(self._transforms[rows] + reach * space.radius * draw)
            signs = warp.warp(
                self._signs[rows], (transforms - self._transforms[rows])[:, :3]
            ).numpy()
            self._try(rows, np.where(signs == 0, self._signs[rows], np.sign(signs)), transforms)

    def _try(
        self, rows: np.ndarray, signs: np.ndarray, transforms: np.ndarray | None = None
    ) -> None:
        """Keeps each ray on which the model errs sooner, and finds its length by bisection."""
        context, epsilon = self._context, self._epsilons
        centres = (
            self._centres[rows]
            if transforms is None
            else context.centres(self._examples[rows], transforms)
        )
        high = np.maximum(
            np.minimum(self._length[rows] * (1 - self._tolerance[rows]), 1), epsilon[rows]
        )
        kept = self._errs(rows, centres, signs, high)
        rows, high = rows[kept], high[kept]
        self._centres[rows], self._signs[rows], self._length[rows] = (
            centres[kept],
            signs[kept],
            high,
        )
        if transforms is not None:
            self._transforms[rows] = transforms[kept]
        # Most flips gain little, so the steps down start small and grow until one is too far.
        changed, low, step = rows, np.zeros(len(rows)), 4 * self._tolerance[rows]
        while (
            is_open := (high > epsilon[rows]) & (high - low > self._tolerance[rows] * high)
        ).any():
            rows, high, low, step = (part[is_open] for part in (rows, high, low, step))
            length = np.maximum(np.maximum(high * (1 - step), (low + high) / 2), epsilon[rows])
            errs = self._errs(rows, self._centres[rows], self._signs[rows], length)
            high, low = np.where(errs, length, high), np.where(errs, low, length)
            self._length[rows], step = high, 4 * step
        rows = changed[self._length[changed] <= epsilon[changed]]
        noise = epsilon[rows, None, None, None] * self._signs[rows]
        points = np.float32(self._centres[rows] + noise).clip(0, 1)
        context.claim(self._examples[rows], self._transforms[rows], points)

    def _errs(
        self, rows: np.ndarray, centres: np.ndarray, signs: np.ndarray, length: np.ndarray
    ) -> np.ndarray:
        points = np.float32(centres + length[:, None, None, None] * signs).clip(0, 1)
        self._queries[rows] += 1
        return self._context.pool.judge(points, self._context.labels[self._examples[rows]])[0] >= 0
