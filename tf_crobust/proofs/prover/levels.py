"""Prove what can be proved of one level of cells, by the methods that pay there."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.proofs import codes
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.certificate import Certificate, Method, ProvedBoxes
from tf_crobust.proofs.prover import regions
from tf_crobust.proofs.prover.budget import Budget, OutOfCellsError
from tf_crobust.proofs.prover.probing import FailureError, Probe
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.prover.regions import Boxes

# The rest of a level is halved unseen once a batch has less than this share of its boxes proved,
# and bounds that lie above zero by this share of the margin that the network usually keeps.
_WORTHWHILE, _FAR = 0.25, 0.5
# Beside intervals, so many boxes of a level show whether lines pay. A later box gets a pass back
# if its planes fail by less than so many times the most that such a pass gained there.
_TRIAL_BOXES, _HOPE = 24, 1.5
# Blame can make a parameter's width count so many times more, or less.
_MOST_BLAME = 4
# Moving pixels also bends them away from their planes, so that its blame counts so many times.
_BENDING = 3
# Above its floor, a bound by lines falls with this power of a cell's width.
_ORDER_OF_LINES = 2.4
# Where lines fail at its centre, a cell is refined once they lose at most so many times as much.
_NEAR_FLOOR = 4
# A cell whose bound is still this share of its parent's may fail even at its centre.
_STUCK = 0.8
# Until it is measured, refining is taken to cost a pass for so many units, up to a limit.
_UNITS_PER_PASS, _MOST_GUESSED = 20, 1000
# So many cells show whether refining may pay on a level.
_SAMPLE = 8
# Noise alone: splitting may first take so many times the cost of refining. Then each refinement
# takes steps on its slopes, and the splitting starts again.
_FIRST_SPLITTING, _TUNING_STEPS = 8, 8


class Level(NamedTuple):
    """The cells at one depth of the tree. Proving them changes these arrays.

    Args:
        first: the place of its first cell among all those of the tree.
        scores: the last bound on each, or on a cell above it.
        weights: [N, P], how much more a parameter's width costs the bound than is usual.
        nodes: the code of each leaf or halving of whole shifts, and else 0.
    """

    cells: CellBatch
    first: int
    scores: np.ndarray
    weights: np.ndarray
    nodes: np.ndarray


class LevelProver:
    """Bounds the levels of one claim in turn, and keeps the boxes that it proves."""

    def __init__(self, prover: Prover, claim: Claim, budget: Budget, probe: Probe) -> None:
        self._prover, self._claim, self._budget, self._probe = prover, claim, budget, probe
        self._parts = [(np.zeros(0, int), np.zeros((0, 2), int), np.zeros(0, int))]
        self._certificates: list[Certificate] = []
        self._dimensions = np.count_nonzero(claim.space.radius)
        self._refining_cost = min(prover.network.first_units[-1] / _UNITS_PER_PASS, _MOST_GUESSED)
        self._lines_pay, self._hope = True, np.inf
        self._cell_cost, self._lines_cost = 0.0, 2.0 * (len(claim.sloped_axes) + 2)

    @property
    def proved(self) -> ProvedBoxes:
        """All so far."""
        cells, offsets, methods = map(np.concatenate, zip(*self._parts, strict=True))
        return ProvedBoxes(cells, offsets, methods, self._certificates)

    def prove_alone(self, cell: CellBatch) -> None:
        """Proves the one cell of noise alone, by the cheapest method that succeeds, or raises."""
        claim, budget, probe = self._claim, self._budget, self._probe
        level, boxes = Level(cell, 0, *[np.zeros(1)] * 3), self._prover.boxes(claim, cell)
        row, left = np.zeros(1, int), boxes.every
        for method in (Method.INTERVALS, Method.FLAT_LINES, Method.LEANING_LINES):
            if method == Method.INTERVALS:
                margins = self._prover.by_intervals(claim, boxes, left, budget)
            else:
                margins = self._prover.by_lines(claim, boxes, left, budget, method).margins
            self._keep(level, row, boxes, left[margins < 0], method)
            if not len(left := left[np.argsort(-margins)[: np.sum(margins >= 0)]]):
                return
        for box in left:
            found = probe.refined(boxes, box, _FIRST_SPLITTING * self._refining_cost)
            if not found.certificate and not found.is_hopeless:
                found = probe.refined(boxes, box, budget.left, _TUNING_STEPS)
            if not found.certificate:
                raise FailureError if found.is_hopeless else OutOfCellsError
            self._keep(level, row, boxes, [box], Method.REFINED, found.certificate)

    def prove(self, level: Level, pixels_per_unit: np.ndarray) -> None:
        """Marks the cells that it proves, and raises if it finds that the search is in vain."""
        if len(level.scores) * self._cell_cost > self._budget.left:
            raise OutOfCellsError
        stuck = self._bound_cheaply(level, pixels_per_unit)
        if not len(failing := np.flatnonzero(level.nodes != codes.LEAF)):
            return
        self._probe.search(level.cells.take(failing), level.scores[failing], pixels_per_unit)
        self._choose_shifts(level, stuck)
        if self._probe.may_need_refining:
            self._refine(level, np.flatnonzero(level.nodes == 0))

    def _bound_cheaply(self, level: Level, pixels_per_unit: np.ndarray) -> np.ndarray:
        """Bounds the cells whose last bound came nearest, and the others unless that is hopeless.

        Returns the cells that gained little from their last halving, while some of their whole
        shifts cut pixels off.
        """
        claim, budget, probe = self._claim, self._budget, self._probe
        order, stuck = np.argsort(level.scores, kind="stable"), []
        self._lines_pay, self._hope, start = True, np.inf, budget.spent
        for span, cells in regions.batches(claim, level.cells.take(order)):
            budget.spend(len(rows := order[span]))  # For their pixels.
            boxes = self._prover.boxes(claim, cells, probe.is_thorough)
            if probe.suits_intervals:
                margins = self._by_intervals_first(level, rows, boxes)
            else:
                found = self._prover.by_lines(claim, boxes, boxes.every, budget)
                self._keep(level, rows, boxes, (margins := found.margins) < 0, Method.LEANING_LINES)
                self._reweigh(level, rows, found.blame.T, pixels_per_unit)
            worst = boxes.worst_of_cells(margins)
            gained_little = worst >= np.maximum(_STUCK * level.scores[rows], 0)
            stuck.append(rows[gained_little & boxes.cut_off.any(axis=1)])
            level.scores[rows], level.nodes[rows[worst < 0]] = worst, codes.LEAF
            self._cell_cost = (budget.spent - start) / min(span.stop, len(order))
            is_far = np.median(worst) > _FAR * probe.room
            if is_far and np.mean(margins < 0) < _WORTHWHILE:
                level.scores[order[span.stop :]] = np.median(worst)
                level.weights[order[span.stop :]] = np.median(level.weights[rows], axis=0)
                break
        return np.concatenate(stuck)

    def _by_intervals_first(self, level: Level, rows: np.ndarray, boxes: Boxes) -> np.ndarray:
        """The boxes' margins. Lines follow while what they prove would cost more by halving."""
        margins = self._prover.by_intervals(self._claim, boxes, boxes.every, self._budget)
        self._keep(level, rows, boxes, margins < 0, Method.INTERVALS)
        if self._lines_pay and len(left := np.flatnonzero(margins >= 0)):
            left = left if self._hope < np.inf else left[:: math.ceil(len(left) / _TRIAL_BOXES)]
            given = self._claim, boxes, left, self._budget, Method.FLAT_LINES, self._hope
            lines, forward, _ = self._prover.by_lines(*given)
            self._keep(level, rows, boxes, left[lines < 0], Method.FLAT_LINES)
            if self._hope == np.inf:
                self._hope = _HOPE * np.nan_to_num(forward - lines).max()
            # Above its floor, a bound by intervals falls with the width.
            halves = ((margins[left] - lines) / -lines)[lines < 0] ** self._dimensions
            saved = np.minimum(halves / self._lines_cost, 1 / _WORTHWHILE)
            self._lines_pay = saved.sum() >= len(left)
            margins[left] = np.minimum(margins[left], lines)
        return margins

    def _reweigh(
        self, level: Level, rows: np.ndarray, blame: np.ndarray, pixels_per_unit: Any
    ) -> None:
        """So that each cell is halved along the parameter that its own bound blames."""
        is_blamed, axes = blame.sum(axis=1) > 0, self._claim.sloped_axes
        moves = self._claim.space.is_geometric[axes]
        rows, blame = rows[is_blamed], blame[is_blamed] * np.where(moves, _BENDING, 1)
        if len(rows):
            widths = (level.cells.radii[rows] * pixels_per_unit)[:, axes]
            shares, usual = (part / part.sum(axis=1, keepdims=True) for part in (blame, widths))
            level.weights[np.ix_(rows, axes)] = (shares / usual).clip(1 / _MOST_BLAME, _MOST_BLAME)

    def _choose_shifts(self, level: Level, rows: np.ndarray) -> None:
        """Where even a cell's centre fails under all its whole shifts, only fewer can help."""
        rows = rows[np.diff(level.cells.shifts[rows]).any(axis=(1, 2))]
        for span, cells in regions.batches(self._claim, level.cells.take(rows)):
            boxes = self._prover.boxes(self._claim, cells._replace(radii=0 * cells.radii))
            margins = self._prover.by_intervals(self._claim, boxes, boxes.every, self._budget)
            counts, fails = np.diff(cells.shifts)[..., 0], boxes.worst_of_cells(margins) >= 0
            axes = np.argmax((boxes.cut_off + 1e-9 * counts) * (counts > 0), axis=1)
            level.nodes[rows[span][fails]] = np.take(codes.HALVES_SHIFTS, axes[fails])

    def _refine(self, level: Level, rows: np.ndarray) -> None:
        """Refines cells, from the nearest to holding, until that fails more often than not."""
        rows = rows[np.argsort(level.scores[rows], kind="stable")]
        if len(rows) > _SAMPLE:
            sample = rows[np.linspace(0, len(rows) - 1, _SAMPLE).astype(int)]
            if not (share := len([*self._worth_refining(level, sample)]) / _SAMPLE):
                return
            if share * len(rows) * self._refining_cost > self._budget.left:
                raise OutOfCellsError
        balance = 0
        for row in self._worth_refining(level, rows):
            holds = self._refine_cell(level, row)
            level.nodes[row], balance = codes.LEAF * holds, min(balance + (1 if holds else -1), 2)
            if balance < 0:
                return

    def _refine_cell(self, level: Level, row: int) -> bool:
        boxes = self._prover.boxes(self._claim, level.cells.take(slice(row, row + 1)))
        for box in range(len(boxes.rows)):
            allowance = max(self._refining_cost, 4 * self._probe.splitting)
            found = self._prover.by_refinement(
                self._claim, boxes.take([box]), self._budget, allowance
            )
            self._refining_cost = found.cost
            if found.certificate is None:
                return False
            self._keep(level, np.array([row]), boxes, [box], Method.REFINED, found.certificate)
        return True

    def _worth_refining(self, level: Level, rows: np.ndarray) -> Iterator[int]:
        """Those that halving would serve worse, or not at all."""
        for span, cells in regions.batches(self._claim, level.cells.take(rows)):
            (floors, values), bounds = self._probe.floors(cells), level.scores[rows[span]]
            # Above its floor, a bound by lines falls a little faster than the square of the width.
            halves = 2 * ((bounds - floors) / -floors) ** (self._dimensions / _ORDER_OF_LINES)
            is_dearer = halves * self._lines_cost > self._refining_cost
            is_near_floor = bounds - values < _NEAR_FLOOR * (floors - values)
            yield from rows[span][np.where(floors < 0, is_dearer, is_near_floor)]

    def _keep(
        self,
        level: Level,
        rows: np.ndarray,
        boxes: Boxes,
        chosen: Any,
        method: Method,
        certificate: Certificate | None = None,
    ) -> None:
        """Notes that those boxes hold. `rows` has the place in the level of each of their cells."""
        cells, offsets = rows[boxes.rows[chosen]], boxes.offsets[chosen]
        level.cells.mark_proved(cells, offsets)
        self._parts.append((level.first + cells, offsets, np.full(len(cells), method)))
        self._certificates += [certificate] if certificate else []
