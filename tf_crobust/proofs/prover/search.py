"""Branch and bound: halve the cells that fail until none is left, or halving cannot help."""

import enum
import itertools
import math
from concurrent.futures import CancelledError
from threading import Event
from typing import NamedTuple

import numpy as np

from tf_crobust.proofs import codes
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.prover import pixels
from tf_crobust.proofs.prover.prover import BATCH, Bounds, Method, Prover
from tf_crobust.threat import TransformSpace
from tf_crobust.threat.fill import Fill
from tf_crobust.threat.translation import farthest_half_pixel

# Keep using a method on a level while it proves this share of each batch. Halving a cell instead
# costs at least two more bounds.
_WORTHWHILE = {Method.INTERVALS: 0.2, Method.LINEAR: 0.6, Method.REFINED: 0.5}
# The cells in a level's first batch, which shows whether the method is of use, and in later ones.
_AT_ONCE = {Method.INTERVALS: (BATCH, BATCH), Method.LINEAR: (16, BATCH), Method.REFINED: (4, 4)}
# A cell whose bound is still this share of its parent's may fail even at its centre.
_STUCK = 0.8
# The search for a transform that fails runs one round for every 512 unproved cells.
_CELLS_PER_ROUND, _MAX_ROUNDS = 512, 12
# Its random steps start among the worst 16 cells, or the worst eighth if that is more.
_PARENTS, _PARENT_SHARE = 16, 8
# They shrink between these sizes, in pixels: from a cell of the first lattice to a small one.
_STEP_SIZES = 0.3, 0.05
# Refining is allowed if the first lattice, which needs it only in part, costs this many budgets.
_REFINED_BUDGETS = 4
# A further axis is tried this many pixels wide, and its weight changed by at most this factor.
_TRIAL_WIDTH, _MAX_REWEIGHTING = 0.02, 20
# The cells of one level are held in memory together.
MAX_OPEN_CELLS = 1 << 22
_LEAF_OF = dict.fromkeys(Method, codes.LEAF) | {Method.REFINED: codes.REFINED_LEAF}
_IDENTITY = np.zeros(3, np.float32)


class ProofStatus(enum.IntEnum):
    """How a search for a proof ended."""

    NOT_TRIED = 0
    PROVED = 1
    FAILS_AT_A_TRANSFORM = 2
    OUT_OF_CELLS = 3


class Attempt(NamedTuple):
    """A search's outcome, the cells that it spent, and the proof's tree, level by level.

    If it fails at a transform, `transform` is that one.
    """

    outcome: ProofStatus
    cells: int = 0
    tree: np.ndarray = np.zeros(0, np.uint8)
    transform: np.ndarray = _IDENTITY


class _GiveUpError(Exception):
    def __init__(self, outcome: ProofStatus, transform: np.ndarray = _IDENTITY) -> None:
        self.outcome, self.transform = outcome, transform.astype(np.float32)


def prove(prover: Prover, claim: Claim, budget: int, stop: Event | None = None) -> Attempt:
    """Searches for a proof of the claim within `budget` cells. Setting `stop` cancels it."""
    search = _BranchAndBound(prover, claim, budget, stop or Event())
    try:
        tree = search.tree() if claim.space.moves else search.single_leaf()
    except _GiveUpError as end:
        return Attempt(end.outcome, search.spent, transform=end.transform)
    return Attempt(ProofStatus.PROVED, search.spent, tree)


def fewest_cells(space: TransformSpace, image_shape: tuple[int, ...], fill: Fill) -> int:
    """How many cells the limits must be cut into before any is small enough to bound."""
    radii, count = space.radius * space.is_geometric, 1
    while pixels.window_for(radii, image_shape, space, fill) > pixels.MAX_WINDOW:
        radii[np.argmax(radii * space.pixels_per_unit(image_shape))] /= 2
        count *= 2
    return count


def _pixels_per_unit(prover: Prover, claim: Claim) -> np.ndarray:
    """How far each axis moves a typical pixel, or the shift that widens the ranges as much."""
    space, shape = claim.space, claim.image.shape
    usual = space.pixels_per_unit(shape).astype(np.float64)
    if len(usual) > 3:  # What these do depends on the image: contrast leaves black as it is.
        centres = space.at(np.full((len(usual), len(usual)), 0.5))
        cells = CellBatch.around(centres, np.diag(_TRIAL_WIDTH / usual))
        low, high = prover.pixel_ranges(claim, cells)
        widths = np.sum(high - low, axis=(1, 2, 3))[: len(usual)]
        factors = widths / max(widths[1:3].mean(), 1e-9)
        usual *= np.clip(factors, 1 / _MAX_REWEIGHTING, _MAX_REWEIGHTING)
    return np.r_[math.radians(max(shape[:2]) / 3), 1, 1, usual[3:]]


class _BranchAndBound:
    def __init__(self, prover: Prover, claim: Claim, budget: int, stop: Event) -> None:
        self._prover, self._claim, self._budget, self._stop = prover, claim, budget, stop
        self._methods, self._may_refine = [Method.INTERVALS, Method.LINEAR], False
        self._pixels_per_unit = _pixels_per_unit(prover, claim)
        self._rng, self.spent = np.random.default_rng(0), 0
        self._boxes_per_cell = 1.0

    def single_leaf(self) -> np.ndarray:
        """Proves noise alone, which is one cell, by the cheapest method that succeeds."""
        self.spent, cell = 1, CellBatch.around(self._claim.space.identity(1))
        for method in Method:
            if self._prover.bound(method, self._claim, cell).margins[0] < 0:
                return np.array([_LEAF_OF[method]], np.uint8)
        raise _GiveUpError(ProofStatus.FAILS_AT_A_TRANSFORM)

    def tree(self) -> np.ndarray:
        """Proves a claim over transforms, level by level."""
        space, (cells, levels) = self._claim.space, self._root()
        scores, is_probed = np.zeros(1), False
        while len(scores):
            affordable = (self._budget - self.spent) / self._boxes_per_cell
            if len(scores) > min(MAX_OPEN_CELLS, affordable):
                raise _GiveUpError(ProofStatus.OUT_OF_CELLS)
            widest = cells.radii.max(axis=0)
            window = pixels.window_for(widest, self._claim.image.shape, space, self._claim.fill)
            fits = window <= pixels.MAX_WINDOW
            axes = np.argmax(cells.radii * self._pixels_per_unit * (fits | space.is_geometric), 1)
            nodes = np.where(axes < codes.LEAF, axes, axes + 2).astype(np.uint8)
            narrowed = np.zeros(len(nodes), bool)
            if fits:
                if not is_probed:
                    cost = self._prover.costs[Method.REFINED] * len(scores)
                    is_affordable = cost <= _REFINED_BUDGETS * self._budget
                    self._may_refine = is_affordable and not self._prover.program.window
                    self._check_transforms(_likely_failures(space))
                narrowed, is_stuck = self._bound_level(cells, scores, nodes, whole=not is_probed)
                is_probed, failing = True, np.flatnonzero(~np.isin(nodes, codes.LEAVES))
                self._look_for_failure(cells.take(failing), scores[failing])
                self._choose_shifts(cells, failing[is_stuck[failing]], nodes)
            halved = ~np.isin(nodes, codes.LEAVES)
            marked = np.flatnonzero(narrowed & halved)
            levels.append(np.insert(nodes, marked, codes.NARROWS_WINDOWS))
            cells = _halves(cells.take(halved), nodes[halved])
            scores = scores[halved].repeat(2)
        return np.concatenate(levels)

    def _root(self) -> tuple[CellBatch, list[np.ndarray]]:
        """The cell of all transforms, and the levels of the tree above it."""
        ends, whole = self._claim.space.ends, self._prover.whole_shifts(self._claim)
        root = CellBatch.around(ends.mean(axis=0)[None], (ends[1] - ends[0]) / 2)
        if not whole:
            return root, []
        root.centres[:, 1:3], root.radii[:, 1:3] = whole - ends[1, 1] + 0.5, 0.5
        root.shifts[:] = -whole, round(2 * ends[1, 1]) - whole - 1
        return root, [np.array([codes.WHOLE_SHIFTS], np.uint8)]

    def _bound_level(
        self, cells: CellBatch, scores: np.ndarray, nodes: np.ndarray, whole: bool
    ) -> np.ndarray:
        """Marks the cells that it proves, trying first those whose last bound came nearest.

        Returns which cells have fewer windows left to prove, and which gained little from their
        last halving while some of their whole shifts cut pixels off.
        """
        waiting, (narrowed, is_stuck) = np.arange(len(scores)), np.zeros((2, len(scores)), bool)
        for method in self._methods:
            waiting = waiting[np.argsort(scores[waiting], kind="stable")]
            first, size = _AT_ONCE[method]
            for rows in np.split(waiting, range(first, len(waiting), size)) if len(waiting) else ():
                found = self._bound(method, cells.take(rows))
                bounds = found.margins
                if method == Method.INTERVALS:
                    is_stuck[rows] = found.cut_off.any(axis=1) & (bounds > _STUCK * scores[rows])
                    self._boxes_per_cell = found.boxes / len(rows)
                    scores[rows], narrowed[rows] = bounds, found.narrows
                    cells.offsets[rows[found.narrows]] = found.open_offsets[found.narrows]
                nodes[rows[bounds < 0]] = _LEAF_OF[method]
                ranks_all = whole and method == Method.INTERVALS
                if np.mean(bounds < 0) < _WORTHWHILE[method] and not ranks_all:
                    break
            waiting = waiting[~np.isin(nodes[waiting], codes.LEAVES)]
        return np.array([narrowed, is_stuck])

    def _look_for_failure(self, cells: CellBatch, scores: np.ndarray) -> None:
        """A random search from the worst cells that failed, at the ends of their whole shifts."""
        candidates = max(_PARENTS, len(scores) // _PARENT_SHARE)
        worst, count = np.argsort(-scores)[:candidates], min(BATCH, candidates)
        starts, _, shifts, _ = cells.take(worst[:: max(1, len(worst) // count)][:count])
        if shifts.any():
            is_first = self._rng.random((len(starts), 2)) < 0.5
            starts[:, 1:3] += np.where(is_first, *shifts.transpose(2, 0, 1))
        rounds = min(_MAX_ROUNDS, len(scores) // _CELLS_PER_ROUND)
        self._check_transforms(self._random_search(starts, rounds) if rounds else starts)

    def _choose_shifts(self, cells: CellBatch, rows: np.ndarray, nodes: np.ndarray) -> None:
        """Where even a cell's centre fails under all its whole shifts, only fewer can help."""
        rows = rows[np.diff(cells.shifts[rows]).any(axis=(1, 2))]
        for start in range(0, len(rows), BATCH):
            batch = rows[start : start + BATCH]
            some = cells.take(batch)
            found = self._bound(Method.INTERVALS, some._replace(radii=0 * some.radii))
            counts, fails = np.diff(some.shifts)[..., 0], found.margins >= 0
            axes = np.argmax((found.cut_off + 1e-9 * counts) * (counts > 0), axis=1)
            nodes[batch[fails]] = np.take(codes.HALVES_SHIFTS, axes[fails])

    def _random_search(self, transforms: np.ndarray, rounds: int) -> np.ndarray:
        """The transforms of worst bound, after so many rounds of random steps from the worst.

        Halving alone would reach a small region that fails only after proving all the rest.
        """
        shape = BATCH, transforms.shape[1]
        bounds = self._at(Method.INTERVALS, transforms)
        for reach in np.geomspace(*_STEP_SIZES, rounds):
            if bounds.max() >= 0:
                break
            parents = np.resize(transforms[np.argsort(-bounds)[:_PARENTS]], shape)
            steps = self._rng.normal(0, reach / self._pixels_per_unit, shape)
            children = np.clip(parents + steps, *self._claim.space.ends)
            transforms = np.concatenate([transforms, children])
            bounds = np.concatenate([bounds, self._at(Method.INTERVALS, children)])
        return transforms[np.argsort(-bounds)[:_PARENTS]]

    def _check_transforms(self, transforms: np.ndarray) -> None:
        """Gives up if no method proves one of these single transforms, as no cell around it can."""
        for method in (Method.INTERVALS, Method.LINEAR):
            if not len(transforms):
                return
            bounds = self._at(method, transforms)
            order = np.argsort(-bounds)[: np.sum(bounds >= 0)]
            transforms = transforms[order]
            # Where the worst one fails, the others need no second look.
            if len(order) and method == Method.INTERVALS and not self._holds_at(transforms[:1]):
                raise _GiveUpError(ProofStatus.FAILS_AT_A_TRANSFORM, transforms[0])
        if len(transforms) and not self._holds_at(transforms[:1]):
            raise _GiveUpError(ProofStatus.FAILS_AT_A_TRANSFORM, transforms[0])

    def _holds_at(self, transform: np.ndarray) -> bool:
        if self._at(Method.LINEAR, transform)[0] < 0:
            return True
        if not self._may_refine or self._at(Method.REFINED, transform)[0] >= 0:
            return False
        self._methods = list(Method)
        return True

    def _at(self, method: Method, transforms: np.ndarray) -> np.ndarray:
        return self._bound(method, CellBatch.around(transforms)).margins

    def _bound(self, method: Method, cells: CellBatch) -> Bounds:
        if self._stop.is_set():
            raise CancelledError
        cost = self._prover.costs[method]
        if self.spent + cost * len(cells.centres) > self._budget:
            raise _GiveUpError(ProofStatus.OUT_OF_CELLS)
        bounds = self._prover.bound(method, self._claim, cells)
        self.spent = min(self._budget, self.spent + cost * bounds.boxes)
        return bounds


def _halves(cells: CellBatch, nodes: np.ndarray) -> CellBatch:
    """The two children of each cell, in turn."""
    axes = np.where(nodes > codes.REFINED_LEAF, nodes - 2, nodes)
    step = cells.radii / 2 * (axes[:, None] == np.arange(cells.radii.shape[1]))
    centres = np.stack([cells.centres - step, cells.centres + step], axis=1)
    shifts, middles = np.stack([cells.shifts] * 2, axis=1), cells.shifts.sum(axis=2) // 2
    for axis, code in enumerate(codes.HALVES_SHIFTS):
        rows = nodes == code
        shifts[rows, 0, axis, 1] = middles[rows, axis]
        shifts[rows, 1, axis, 0] = middles[rows, axis] + 1
    radii, offsets = (part.repeat(2, axis=0) for part in (cells.radii - step, cells.offsets))
    return CellBatch(centres.reshape(radii.shape), radii, shifts.reshape(-1, 2, 2), offsets)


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
