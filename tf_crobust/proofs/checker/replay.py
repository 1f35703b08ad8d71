"""Check a stored proof again, in NumPy's float64. It shares no arithmetic with the prover.

The prover's slack covers the rounding of the model and its own. This demands the model's alone, so
it accepts what float32 proved.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_crobust.proofs import codes
from tf_crobust.proofs.cells import CellBatch, Claim, offsets_around
from tf_crobust.proofs.checker.network import CheckedNetwork
from tf_crobust.proofs.checker.pixels import cell_ranges
from tf_crobust.proofs.checker.windows import window_boxes
from tf_crobust.proofs.program import Program
from tf_crobust.proofs.rounding import MARGIN_SLACK, PIXEL_SLACK, Slack

# The pixels of the cells in one batch. More would not stay in the processor's cache.
_VALUES_AT_ONCE = 1 << 16
# The prover's other half of the slack covers its own float32.
_ENOUGH = -MARGIN_SLACK / 2


class Checker:
    """Checks the proofs of one program, with the slack that they were found with."""

    def __init__(self, program: Program, slack: Slack = Slack.WORST_CASE) -> None:
        self._window, self._slack = program.window, slack
        self._network = CheckedNetwork(program, slack)

    def fault(self, claim: Claim, tree: np.ndarray) -> str | None:
        """Why the tree is no proof of the claim; None if it is one."""
        if codes.WHOLE_SHIFTS in tree[:1] and not (self._window and claim.whole_shifts):
            return "it merges whole-pixel shifts, which this model or threat does not allow"
        size = max(1, _VALUES_AT_ONCE // claim.image.size)
        try:  # A damaged tree should not wait for bounds.
            for _ in levels_of(tree, claim.space.ends):
                pass
        except ValueError as error:
            return str(error)
        for cells, nodes, narrows in levels_of(tree, claim.space.ends):
            for rows in _in_batches(narrows, size):
                owners, offsets, bounds = self._boxes(claim, cells.take(rows), False, np.inf)
                is_open = ~(bounds < _ENOUGH)
                cells.offsets[rows] = offsets_around(owners[is_open], offsets[is_open], len(rows))
            for leaf in codes.LEAVES:
                for rows in _in_batches(nodes == leaf, size):
                    bounds = self.margins(claim, cells.take(rows), leaf == codes.REFINED_LEAF)
                    if not (holds := bounds < _ENOUGH).all():
                        centre = cells.centres[rows[holds.argmin()]].tolist()
                        return f"the cell around {centre} does not hold"
        return None

    def margins(self, claim: Claim, cells: CellBatch, refined: bool) -> np.ndarray:
        """A bound on each cell's worst margin. It is tightened only until it proves the cell."""
        owners, _, bounds = self._boxes(claim, cells, refined, _ENOUGH)
        worst = np.full(len(cells.centres), -np.inf)
        np.maximum.at(worst, owners, np.nan_to_num(bounds, nan=np.inf))
        return worst

    def _boxes(
        self, claim: Claim, cells: CellBatch, refined: bool, enough: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each cell, or each of its open windows: the cell, the offset and the bound."""
        margin, slack = int(abs(cells.shifts).max()), PIXEL_SLACK / 2
        low, high = cell_ranges(claim.image, *cells[:2], claim.fill, claim.space, margin)
        noisy = np.maximum(low - claim.epsilon, 0), np.minimum(high + claim.epsilon, 1)
        box = noisy[0] - slack, noisy[1] + slack
        owners, offsets, ball = np.arange(len(low)), np.zeros((len(low), 2), int), None
        if self._window:
            owners, offsets, box = window_boxes(self._window, *box, cells, margin)
        elif claim.norm == "l2" and self._slack == Slack.WORST_CASE:  # Earlier proofs used the box.
            ball = (low - slack, high + slack), claim.epsilon
        if not len(owners):
            return owners, offsets, np.zeros(0)
        margins = self._network.margins(box, claim, refined, enough - claim.lead, ball)
        return owners, offsets, margins.max(axis=1) + claim.lead


def levels_of(tree: np.ndarray, ends: np.ndarray) -> Iterator[tuple[CellBatch, Any, Any]]:
    """Each level's cells, their nodes, and which narrow their windows. Leaves tile the limits."""
    cells = CellBatch.around((ends[1:] + ends[:1]) / 2, (ends[1:] - ends[:1]) / 2)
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
        if len(nodes) < count or not np.isin(nodes, [*range(axes + 2), *codes.HALVES_SHIFTS]).all():
            raise ValueError("its cells do not cover the limits")
        yield cells, nodes, narrows
        parents = np.flatnonzero(~np.isin(nodes, codes.LEAVES)).repeat(2)
        nodes, cells, is_second = nodes[parents], cells.take(parents), np.arange(len(parents)) % 2
        for axis in range(axes):
            rows = nodes == axis + 2 * (axis >= codes.LEAF)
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


def _in_batches(is_chosen: np.ndarray, size: int) -> list[np.ndarray]:
    rows = np.flatnonzero(is_chosen)
    return [rows[start : start + size] for start in range(0, len(rows), size)]
