"""Look for a single transform that no method can prove, since no cell around it can be proved."""

import itertools
from collections.abc import Iterator

import numpy as np

from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.certificate import Method
from tf_crobust.proofs.prover import regions
from tf_crobust.proofs.prover.budget import Budget, OutOfCellsError
from tf_crobust.proofs.prover.prover import BreakFoundError, Prover, Refined
from tf_crobust.proofs.prover.regions import Boxes
from tf_crobust.threat import TransformSpace
from tf_crobust.threat.translation import farthest_half_pixel

# The random search runs one round of so many steps for every 512 unproved cells.
_STEPS, _CELLS_PER_ROUND, _MAX_ROUNDS = 64, 512, 12
# Its steps start among the worst 16 cells, or the worst eighth if that is more.
_PARENTS, _PARENT_SHARE = 16, 8
# They shrink between these sizes, in pixels: from a cell of the first lattice to a small one.
_STEP_SIZES = 0.3, 0.05
# Splitting at one transform may take this share of the budget, as a proof needs it in many cells.
_SHARE_FOR_ONE = 1 / 32


class FailureError(Exception):
    """The bound fails at `Probe.worst`. `noise` is as in an `Attempt`."""

    def __init__(self, noise: np.ndarray | None = None) -> None:
        self.noise = np.zeros(0, np.float32) if noise is None else noise.ravel()


class Probe:
    """Bounds at single transforms.

    Args:
        is_thorough: as for `search.prove`.

    Attributes:
        worst: the worst transform of the last check.
        suits_intervals: whether the network seems to have been trained on them.
        room: by how much a typical transform holds.
        splitting: the most passes that splitting has needed at one transform.
    """

    def __init__(self, prover: Prover, claim: Claim, budget: Budget, is_thorough: bool) -> None:
        self._prover, self._claim, self._budget = prover, claim, budget
        self._rng, self.worst = np.random.default_rng(0), claim.space.identity()
        self.is_thorough, self.room = is_thorough, 0.0
        self.suits_intervals, self.splitting, self._refined_up_to = True, 0.0, -np.inf

    @property
    def lead(self) -> np.ndarray:
        """The worst transform, as an attack takes it."""
        return self._claim.space.clip(self.worst)

    @property
    def may_need_refining(self) -> bool:
        """For a network that suits intervals, that pays only where lines fail at a transform."""
        is_possible = not self._prover.network.is_too_large_to_refine
        return is_possible and (self._refined_up_to > -np.inf or not self.suits_intervals)

    @property
    def lines(self) -> Method:
        """The kind of lines that suits the network."""
        return Method.FLAT_LINES if self.suits_intervals else Method.LEANING_LINES

    def open(self) -> None:
        """Checks the transforms that most often fail, and learns what suits the network."""
        transforms = _likely_failures(self._claim.space)
        if self.is_thorough:
            self.suits_intervals = self._prover.suits_intervals(self._claim, self._budget)
        self._check_worst(transforms, scores := self._scores(transforms))
        self.room = -float(np.median(scores))

    def search(self, cells: CellBatch, scores: np.ndarray, pixels_per_unit: np.ndarray) -> None:
        """Random steps from the worst of these unproved cells, at the ends of their whole shifts.

        Halving alone would reach a small region that fails only after proving all the rest.
        """
        candidates = max(_PARENTS, len(scores) // _PARENT_SHARE)
        worst, count = np.argsort(-scores)[:candidates], min(_STEPS, candidates)
        transforms, _, shifts, _ = cells.take(worst[:: max(1, len(worst) // count)][:count])
        if shifts.any():
            is_first = self._rng.random((len(transforms), 2)) < 0.5
            transforms[:, 1:3] += np.where(is_first, *shifts.transpose(2, 0, 1))
        scores, shape = self._scores(transforms), (_STEPS, transforms.shape[1])
        rounds = min(_MAX_ROUNDS, len(cells.centres) // _CELLS_PER_ROUND)
        for reach in np.geomspace(*_STEP_SIZES, rounds):
            if scores.max() >= 0:
                break
            parents = np.resize(transforms[np.argsort(-scores)[:_PARENTS]], shape)
            steps = self._rng.normal(0, reach / pixels_per_unit, shape)
            children = np.clip(parents + steps, *self._claim.space.ends)
            transforms = np.concatenate([transforms, children])
            scores = np.concatenate([scores, self._scores(children)])
        self._check_worst(transforms, scores)

    def refined(self, boxes: Boxes, box: int, allowance: float, steps: int = 0) -> Refined:
        """For a box of `worst`. Raises `FailureError` if a failed bound leads to a break."""
        room = -self._value(boxes)
        if self._prover.network.is_too_large_to_refine:
            raise FailureError
        try:
            given = self._claim, boxes.take([box]), self._budget, allowance, room, steps
            return self._prover.by_refinement(*given)
        except BreakFoundError as found:
            if boxes.window:  # The attack must also bring the window there.
                raise FailureError from None
            low, high = regions.pixel_ranges(self._claim, CellBatch.around(self.worst[None]))[:, 0]
            raise FailureError(found.inputs - (low + high) / 2) from None

    def floors(self, cells: CellBatch) -> np.ndarray:
        """[2, N], at each cell's centre: the bound that halving tends to, and the true margin."""
        parts = [np.zeros((2, 0))]
        # These keep their slopes, as planes enlarge the slack for rounding more than intervals do.
        for boxes in self._boxes(cells._replace(radii=1e-6 * cells.radii)):
            found = [np.zeros(0)] * 2
            if len(boxes.rows):
                found = [self._by_lines(boxes), self._values(boxes)]
            parts.append(np.array([boxes.worst_of_cells(each) for each in found]))
        return np.concatenate(parts, axis=1)

    def _check_worst(self, transforms: np.ndarray, scores: np.ndarray) -> None:
        """Raises unless some method proves the transform of highest score."""
        self.worst = transforms[scores.argmax()]
        if self.suits_intervals and scores.max() < 0:
            return
        boxes = self._prover.boxes(self._claim, CellBatch.around(self.worst[None]))
        self._value(boxes)
        if (bounds := self._by_lines(boxes)).max() < 0:
            return
        if not self.is_thorough:
            raise FailureError
        # Refining is dear, and would show little new unless this transform is the worst so far.
        if scores.max() <= self._refined_up_to:
            return
        before, self._refined_up_to = self._budget.spent, scores.max()
        found = self.refined(boxes, int(bounds.argmax()), _SHARE_FOR_ONE * self._budget.left)
        if not found.certificate:
            raise FailureError if found.is_hopeless else OutOfCellsError
        self.splitting = max(self.splitting, self._budget.spent - before - found.cost)

    def _by_lines(self, boxes: Boxes) -> np.ndarray:
        found = self._prover.by_lines(self._claim, boxes, boxes.every, self._budget, self.lines)
        return found.margins

    def _scores(self, transforms: np.ndarray) -> np.ndarray:
        """Each transform's bound by intervals if those are of use, and else its true margin."""
        cells = CellBatch.around(transforms)
        if self.suits_intervals:
            return self._prover.cells_by_intervals(self._claim, cells, self._budget)
        return np.concatenate([self._values(boxes) for boxes in self._boxes(cells)])

    def _value(self, boxes: Boxes) -> float:
        """The graph's worst margin in the middle of these boxes. Raises if that is a mistake."""
        if (margin := self._values(boxes).max()) >= 0:
            raise FailureError
        return float(margin)

    def _values(self, boxes: Boxes) -> np.ndarray:
        region = boxes.take(boxes.every)
        middles = (region.centres or region.bounds).ends[:, 0].mean(axis=0)
        return self._prover.values(self._claim, middles, self._budget).max(axis=0)

    def _boxes(self, cells: CellBatch) -> Iterator[Boxes]:
        for _, some in regions.batches(self._claim, cells):
            yield self._prover.boxes(self._claim, some)


def _likely_failures(space: TransformSpace) -> np.ndarray:
    """The limits' corners and edges, and the half-pixel shifts at which a warp blurs most."""
    if len(space.names) > 3:
        return space.spread(_STEPS).astype(np.float64)
    turn, reach = space.ends[1, :2]
    if not reach:
        return space.lattice([_PARENTS - 1]).astype(np.float64)
    half = farthest_half_pixel(reach)
    turned = itertools.product((-turn, turn), *[np.linspace(-reach, reach, 4)] * 2)
    upright = itertools.product([0], *[(-half, -min(half, 0.5), min(half, 0.5), half)] * 2)
    between = itertools.product((-turn / 2, turn / 2), *[(-reach, reach)] * 2)
    return np.unique([*turned, *upright, *between], axis=0)
