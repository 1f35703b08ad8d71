"""Branch and bound: halve the cells that fail until none is left, or halving cannot help."""

import enum
import itertools
import math
from concurrent.futures import CancelledError
from threading import Event
from typing import NamedTuple

import numpy as np

from tf_crobust.bounds import pixels
from tf_crobust.bounds.prover import BATCH, Claim, Method, Prover
from tf_crobust.threat import TransformSpace
from tf_crobust.threat.translation import farthest_half_pixel

# A node of a proof's tree is one of these leaves, or an axis to halve: 0 to 2, and then 5 onwards.
LEAF, REFINED_LEAF = 3, 4
_WIDEST_WINDOW = 4
# Keep using a method on a level while it proves this share of each batch. Halving a cell instead
# costs at least two more bounds.
_WORTHWHILE = {Method.INTERVALS: 0.2, Method.LINEAR: 0.6, Method.REFINED: 0.5}
_REFINED_AT_ONCE = 4
# The search for a transform that fails runs one round for every 256 unproved cells.
_CELLS_PER_ROUND, _MOST_ROUNDS = 256, 12
_PARENTS = 16
# The cells of one level are held in memory together.
MOST_OPEN_CELLS = 1 << 22
_IDENTITY = np.zeros(3, np.float32)


class Outcome(enum.IntEnum):
    """How a search for a proof ended."""

    NOT_TRIED = 0
    PROVED = 1
    FAILS_AT_A_TRANSFORM = 2
    OUT_OF_CELLS = 3


class Attempt(NamedTuple):
    """A search's outcome, the cells that it spent, and the proof's tree, level by level.

    If it fails at a transform, `transform` is that one.
    """

    outcome: Outcome
    cells: int = 0
    tree: np.ndarray = np.zeros(0, np.uint8)
    transform: np.ndarray = _IDENTITY


class _GiveUpError(Exception):
    def __init__(self, outcome: Outcome, transform: np.ndarray = _IDENTITY) -> None:
        self.outcome, self.transform = outcome, transform.astype(np.float32)


def prove(prover: Prover, claim: Claim, budget: int, stop: Event | None = None) -> Attempt:
    """Searches for a proof of the claim within `budget` cells. Setting `stop` cancels it."""
    search = _Search(prover, claim, budget, stop or Event())
    try:
        tree = search.tree() if claim.space.moves else search.single_leaf()
    except _GiveUpError as end:
        return Attempt(end.outcome, search.spent, transform=end.transform)
    return Attempt(Outcome.PROVED, search.spent, tree)


def fewest_cells(space: TransformSpace, image_shape: tuple[int, ...]) -> int:
    """How many cells the limits must be cut into before any is small enough to bound."""
    radii, count = space.radius * space.is_geometric, 1
    while pixels.window_for(radii, image_shape, space) > _WIDEST_WINDOW:
        radii[np.argmax(radii * space.pixels_per_unit(image_shape))] /= 2
        count *= 2
    return count


def _pixels_per_unit(prover: Prover, claim: Claim) -> np.ndarray:
    """How far each axis moves a typical pixel, or the shift that widens the ranges as much."""
    space, shape = claim.space, claim.image.shape
    usual = space.pixels_per_unit(shape).astype(np.float64)
    if len(usual) > 3:  # What these do depends on the image: contrast leaves black as it is.
        centres = space.at(np.full((1, len(usual)), 0.5))
        low, high = prover.pixel_ranges(claim, centres, np.diag(0.02 / usual))
        widths = np.sum(high - low, axis=(1, 2, 3))[: len(usual)]
        usual *= np.clip(widths / max(widths[1:3].mean(), 1e-9), 0.05, 20)
    return np.r_[math.radians(max(shape[:2]) / 3), 1, 1, usual[3:]]


class _Search:
    def __init__(self, prover: Prover, claim: Claim, budget: int, stop: Event) -> None:
        self._prover, self._claim, self._budget, self._stop = prover, claim, budget, stop
        self._methods, self._may_refine = [Method.INTERVALS, Method.LINEAR], False
        self._pixels_per_unit = _pixels_per_unit(prover, claim)
        self._point = np.zeros(len(claim.space.names))
        self._rng, self.spent = np.random.default_rng(0), 0

    def single_leaf(self) -> np.ndarray:
        """Proves noise alone, which is one cell, by the cheapest method that succeeds."""
        self.spent = 1
        for method in Method:
            if self._prover.bound(method, self._claim, self._point[None], self._point)[0] < 0:
                return np.array([_leaf(method)], np.uint8)
        raise _GiveUpError(Outcome.FAILS_AT_A_TRANSFORM)

    def tree(self) -> np.ndarray:
        space = self._claim.space
        centres, radii = space.ends.mean(axis=0)[None], (space.ends[1] - space.ends[0]) / 2
        scores, levels, is_probed = np.zeros(1), [], False
        while len(centres):
            if len(centres) > min(MOST_OPEN_CELLS, self._budget - self.spent):
                raise _GiveUpError(Outcome.OUT_OF_CELLS)
            fits = pixels.window_for(radii, self._claim.image.shape, space) <= _WIDEST_WINDOW
            axis = int(np.argmax(radii * self._pixels_per_unit * (fits | space.is_geometric)))
            halved = axis if axis < LEAF else axis + 2
            nodes = np.full(len(centres), halved, np.uint8)
            if fits:
                if not is_probed:
                    self._may_refine = (
                        self._prover.cost(Method.REFINED) * len(centres) <= 4 * self._budget
                    )
                    self._check_transforms(_likely_failures(space))
                self._bound_level(centres, radii, scores, nodes, whole=not is_probed)
                is_probed = True
                failing = np.flatnonzero(nodes == halved)
                worst = failing[np.argsort(-scores[failing])][: max(BATCH, len(failing) // 8)]
                starts = centres[worst[:: max(1, len(worst) // BATCH)][:BATCH]]
                rounds = min(_MOST_ROUNDS, len(failing) // _CELLS_PER_ROUND)
                self._check_transforms(self._climbed(starts, rounds))
            levels.append(nodes)
            radii[axis] /= 2
            step = np.outer([-1, 1], radii * (np.arange(len(radii)) == axis))
            centres = (centres[nodes == halved][:, None] + step).reshape(-1, len(radii))
            scores = scores[nodes == halved].repeat(2)
        return np.concatenate(levels)

    def _bound_level(
        self,
        centres: np.ndarray,
        radii: np.ndarray,
        scores: np.ndarray,
        nodes: np.ndarray,
        whole: bool,
    ) -> None:
        """Marks the cells that it proves, trying first those whose last bound came nearest."""
        waiting = np.arange(len(centres))
        for method in self._methods:
            waiting = waiting[np.argsort(scores[waiting], kind="stable")]
            size = _REFINED_AT_ONCE if method == Method.REFINED else BATCH
            for start in range(0, len(waiting), size):
                rows = waiting[start : start + size]
                bounds = self._bound(method, centres[rows], radii)
                if method == Method.INTERVALS:
                    scores[rows] = bounds
                nodes[rows[bounds < 0]] = _leaf(method)
                ranks_all = whole and method == Method.INTERVALS
                if np.mean(bounds < 0) < _WORTHWHILE[method] and not ranks_all:
                    break
            waiting = waiting[~np.isin(nodes[waiting], (LEAF, REFINED_LEAF))]

    def _climbed(self, transforms: np.ndarray, rounds: int) -> np.ndarray:
        """The transforms of worst bound, after so many rounds of random steps from the worst.

        Halving alone would reach a small region that fails only after proving all the rest.
        """
        if not rounds:
            return transforms
        point, shape = self._point, (BATCH, len(self._point))
        bounds = self._bound(Method.INTERVALS, transforms, point)
        for reach in np.geomspace(0.3, 0.05, rounds):
            if bounds.max() >= 0:
                break
            parents = np.resize(transforms[np.argsort(-bounds)[:_PARENTS]], shape)
            steps = self._rng.normal(0, reach / self._pixels_per_unit, shape)
            children = np.clip(parents + steps, *self._claim.space.ends)
            transforms = np.concatenate([transforms, children])
            bounds = np.concatenate([bounds, self._bound(Method.INTERVALS, children, point)])
        return transforms[np.argsort(-bounds)[:_PARENTS]]

    def _check_transforms(self, transforms: np.ndarray) -> None:
        """Gives up if no method proves one of these single transforms, as no cell around it can."""
        for method in (Method.INTERVALS, Method.LINEAR):
            if not len(transforms):
                return
            bounds = self._bound(method, transforms, self._point)
            order = np.argsort(-bounds)[: np.sum(bounds >= 0)]
            transforms = transforms[order]
            # Where the worst one fails, the others need no second look.
            if len(order) and method == Method.INTERVALS and not self._holds_at(transforms[:1]):
                raise _GiveUpError(Outcome.FAILS_AT_A_TRANSFORM, transforms[0])
        if len(transforms) and not self._holds_at(transforms[:1]):
            raise _GiveUpError(Outcome.FAILS_AT_A_TRANSFORM, transforms[0])

    def _holds_at(self, transform: np.ndarray) -> bool:
        if self._bound(Method.LINEAR, transform, self._point)[0] < 0:
            return True
        if not self._may_refine or self._bound(Method.REFINED, transform, self._point)[0] >= 0:
            return False
        self._methods = list(Method)
        return True

    def _bound(self, method: Method, centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
        if self._stop.is_set():
            raise CancelledError
        cost = self._prover.cost(method) * len(centres)
        if self.spent + cost > self._budget:
            raise _GiveUpError(Outcome.OUT_OF_CELLS)
        self.spent += cost
        return self._prover.bound(method, self._claim, centres, radii)


def _leaf(method: Method) -> int:
    return REFINED_LEAF if method == Method.REFINED else LEAF


def _likely_failures(space: TransformSpace) -> np.ndarray:
    """The limits' corners and edges, and the half-pixel shifts at which a warp blurs most."""
    if len(space.names) > 3:
        return space.spread(BATCH).astype(np.float64)
    turn, reach = space.ends[1, :2]
    half = farthest_half_pixel(reach)
    turned = itertools.product((-turn, turn), *[np.linspace(-reach, reach, 4)] * 2)
    upright = itertools.product([0], *[(-half, -min(half, 0.5), min(half, 0.5), half)] * 2)
    between = itertools.product((-turn / 2, turn / 2), *[(-reach, reach)] * 2)
    return np.unique([*turned, *upright, *between], axis=0)
