"""Check a stored proof again, in NumPy's float64. It shares no arithmetic with the prover.

The prover's slack covers the rounding of the model and its own. This demands the model's alone, so
it accepts what float32 proved.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_crobust.proofs import codes
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.certificate import Method, ProvedBoxes
from tf_crobust.proofs.checker.certificates import worst_margins
from tf_crobust.proofs.checker.inputs import CellInputs
from tf_crobust.proofs.checker.intervals import IntervalNetwork
from tf_crobust.proofs.checker.planes import PlanarNetwork
from tf_crobust.proofs.program import Program
from tf_crobust.proofs.rounding import MARGIN_SLACK, Slack
from tf_crobust.store.files import ARCHIVE_ERRORS

# The pixels of the cells in one batch, and the units of its boxes. More would leave the cache.
_PIXELS_AT_ONCE, _UNITS_AT_ONCE = 1 << 16, 1 << 20
# The prover's other half of the slack covers its own float32.
_ENOUGH = -MARGIN_SLACK / 2
_LEAVES = (codes.LEAF, *codes.INTERVAL_LEAVES)


class Checker:
    """Checks the proofs of one program, with the slack that they were found with."""

    def __init__(self, program: Program, slack: Slack = Slack.WORST_CASE) -> None:
        self._program, self._window, self._slack = program, program.window, slack

    @functools.cached_property
    def network(self) -> PlanarNetwork:
        """What bounds the boxes of a proof."""
        return PlanarNetwork(self._program)

    def fault(self, claim: Claim, tree: np.ndarray, packed: np.ndarray) -> str | None:
        """Why a tree and its packed `ProvedBoxes` are no proof of the claim, or else None."""
        margin = claim.whole_shifts if self._window and codes.WHOLE_SHIFTS in tree[:1] else 0
        if codes.WHOLE_SHIFTS in tree[:1] and not margin:
            return "it merges whole-pixel shifts, which this model or threat does not allow"
        reach = self._window.reach + margin if self._window else 0
        try:
            # A damaged tree should not wait for bounds.
            count = sum(len(nodes) for _, nodes, _ in levels_of(tree, claim.space.ends))
            boxes, first = _unpacked(packed, count, reach), 0
            for cells, nodes, narrows in levels_of(tree, claim.space.ends, reach):
                from_here = boxes._replace(cells=boxes.cells - first)
                self._check_boxes(claim, cells, nodes, margin, from_here)
                self._check_on_intervals(claim, cells, nodes, margin, narrows)
                first += len(nodes)
        except ValueError as error:
            return str(error)
        except IndexError:
            return "its slopes do not fit the network"
        return None

    def _check_boxes(
        self, claim: Claim, cells: CellBatch, nodes: np.ndarray, margin: int, boxes: ProvedBoxes
    ) -> None:
        """Bounds the boxes of one level's cells, and then sees that they cover its leaves."""
        numbers, is_leaf = np.cumsum(boxes.methods == Method.REFINED) - 1, nodes == codes.LEAF
        for rows in _in_batches(is_leaf | np.isin(np.arange(len(nodes)), boxes.cells), claim):
            some, own = cells.take(rows), np.flatnonzero(np.isin(boxes.cells, rows))
            inputs = CellInputs(claim, some, self._window, margin, first_order=True)
            for method, chosen in self._by_method(claim, boxes.methods, own):
                at = np.searchsorted(rows, boxes.cells[chosen]), boxes.offsets[chosen]
                given = inputs.of(*at, slopes=method != Method.INTERVALS)
                stored = (
                    [boxes.certificates[numbers[chosen[0]]]] if method == Method.REFINED else []
                )
                with np.errstate(all="ignore"):  # A bound that is not finite proves nothing.
                    margins = worst_margins(self.network, claim, given, method, _ENOUGH, *stored)
                _refuse(some, at[0][~(margins < _ENOUGH)], "does not hold")
                some.mark_proved(*at)
            cells.proved[rows], (unproved, _) = some.proved, inputs.open_windows()
            _refuse(some, unproved[is_leaf[rows][unproved]], "has no bound")

    def _by_method(
        self, claim: Claim, methods: np.ndarray, boxes: np.ndarray
    ) -> Iterator[tuple[Method, np.ndarray]]:
        """Those boxes, in batches of one method. Each refined box is a batch of its own."""
        for method in Method:
            own = boxes[methods[boxes] == method]
            parts = 1 if method == Method.INTERVALS else 1 + len(claim.sloped_axes)
            size = max(1, _UNITS_AT_ONCE // (parts * self.network.first_units[-1]))
            size = 1 if method == Method.REFINED else size
            for start in range(0, len(own), size):
                yield method, own[start : start + size]

    def _check_on_intervals(
        self, claim: Claim, cells: CellBatch, nodes: np.ndarray, margin: int, narrows: np.ndarray
    ) -> None:
        """For the codes of releases up to 0.4."""
        for rows in _in_batches(narrows, claim):
            owners, offsets, bounds = self._on_intervals(
                claim, cells.take(rows), margin, False, np.inf
            )
            cells.mark_proved(rows[owners[bounds < _ENOUGH]], offsets[bounds < _ENOUGH])
        for leaf in codes.INTERVAL_LEAVES:
            for rows in _in_batches(nodes == leaf, claim):
                some, refined = cells.take(rows), leaf == codes.CROWN_LEAF
                owners, _, bounds = self._on_intervals(claim, some, margin, refined, _ENOUGH)
                _refuse(some, owners[~(bounds < _ENOUGH)], "does not hold")

    def _on_intervals(
        self, claim: Claim, cells: CellBatch, margin: int, refined: bool, enough: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each cell, or each of its open windows: the cell, the offset and the bound."""
        inputs = CellInputs(claim, cells, self._window, margin, first_order=False)
        owners, offsets = inputs.open_windows()
        if not len(owners):
            return owners, offsets, np.zeros(0)
        planes, noiseless, radius = inputs.of(owners, offsets)
        # Proofs with the fixed slack took the box around a ball.
        ball: Any = (
            noiseless is not None and self._slack == Slack.WORST_CASE and (noiseless[:, 0], radius)
        )
        margins = self._intervals.margins(
            (planes[0, 0], planes[1, 0]), claim, refined, enough - claim.lead, ball or None
        )
        return owners, offsets, margins.max(axis=1) + claim.lead

    @functools.cached_property
    def _intervals(self) -> IntervalNetwork:
        return IntervalNetwork(self._program, self._slack)


def _unpacked(packed: np.ndarray, cells: int, reach: int) -> ProvedBoxes:
    if not len(packed):
        return ProvedBoxes(none := np.zeros(0, int), none.reshape(0, 2), none, [])
    try:
        boxes = ProvedBoxes.unpacked(packed)
    except (LookupError, MemoryError, *ARCHIVE_ERRORS) as error:
        raise ValueError("its list of boxes is damaged, or too large") from error
    count = len(boxes.cells)
    fits = (boxes.offsets.shape, boxes.methods.shape) == ((count, 2), (count,))
    is_within = ((boxes.cells >= 0) & (boxes.cells < cells)).all() and (
        abs(boxes.offsets) <= reach
    ).all()
    if not (fits and is_within):
        raise ValueError("it has boxes that lie nowhere")
    if np.sum(boxes.methods == Method.REFINED) != len(boxes.certificates):
        raise ValueError("it lacks the slopes of some boxes")
    return boxes


def _refuse(cells: CellBatch, rows: np.ndarray, fault: str) -> None:
    if len(rows):
        raise ValueError(f"the cell around {cells.centres[rows[0]].tolist()} {fault}")


def levels_of(
    tree: np.ndarray, ends: np.ndarray, reach: int = 0
) -> Iterator[tuple[CellBatch, Any, Any]]:
    """Each level's cells, their nodes, and which narrow their windows. Leaves tile the limits."""
    cells = CellBatch.around((ends[1:] + ends[:1]) / 2, (ends[1:] - ends[:1]) / 2, reach)
    axes = ends.shape[1]
    if codes.WHOLE_SHIFTS in tree[:1]:
        firsts, tree = np.ceil(ends[0, 1:3]), tree[1:]
        cells.centres[0, 1:3], cells.radii[0, 1:3] = ends[0, 1:3] - firsts + 0.5, 0.5
        cells.shifts[0] = np.transpose([firsts, firsts + np.ceil(ends[1, 1:3] - ends[0, 1:3]) - 1])
    is_mark = tree == codes.NARROWS_WINDOWS
    marked = np.append(False, is_mark[:-1])[: len(tree)][~is_mark]
    tree = tree[~is_mark].astype(np.int64)
    while count := len(cells.centres):
        nodes, narrows, tree, marked = tree[:count], marked[:count], tree[count:], marked[count:]
        if (
            len(nodes) < count
            or not np.isin(nodes, [*range(axes + 2), codes.LEAF, *codes.HALVES_SHIFTS]).all()
        ):
            raise ValueError("its cells do not cover the limits")
        yield cells, nodes, narrows
        parents = np.flatnonzero(~np.isin(nodes, _LEAVES)).repeat(2)
        nodes, cells, is_second = nodes[parents], cells.take(parents), np.arange(len(parents)) % 2
        for axis in range(axes):
            rows = nodes == axis + 2 * (axis >= codes.INTERVAL_LEAF)
            cells.radii[rows, axis] /= 2
            cells.centres[rows, axis] += cells.radii[rows, axis] * (2 * is_second[rows] - 1)
        for axis, code in enumerate(codes.HALVES_SHIFTS):
            rows = np.flatnonzero(nodes == code)
            middles = cells.shifts[rows, axis].sum(axis=1) // 2
            cells.shifts[rows, axis, 1 - is_second[rows]] = middles + is_second[rows]
        if (cells.shifts[..., 0] > cells.shifts[..., 1]).any():
            raise ValueError("it has cells that lie nowhere")
    if len(tree):
        raise ValueError("it has cells that lie nowhere")


def _in_batches(is_chosen: np.ndarray, claim: Claim) -> list[np.ndarray]:
    rows, size = np.flatnonzero(is_chosen), max(1, _PIXELS_AT_ONCE // claim.image.size)
    return [rows[start : start + size] for start in range(0, len(rows), size)]
