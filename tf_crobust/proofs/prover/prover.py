"""Bound a model's worst margin over cells of transforms, in compiled batches."""

import enum
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.proofs.cells import CellBatch, Claim, offsets_around
from tf_crobust.proofs.program import Program, UnsupportedError
from tf_crobust.proofs.prover import pixels, windows
from tf_crobust.proofs.prover.network import BoundedNetwork, Propagation, Region
from tf_crobust.proofs.prover.operations import Interval
from tf_crobust.proofs.rounding import MARGIN_SLACK, PIXEL_SLACK
from tf_crobust.runtime import hardware
from tf_crobust.threat.fill import Fill
from tf_crobust.threat.model import NORM_BY_NAME

# The cells, and the linear bounds, in one call. More would not stay in the processor's cache.
BATCH, _LINEAR_BATCH = 64, 32
# Boxes go through the network in multiples of the first number, so that few shapes are compiled.
_BOXES_STEP, _MAX_BOXES = 16, 192
# A linear bound repeats the intervals, then goes back through the network for each close rival.
_LINEAR_COST = 3
# Sums of bounds below this size still fit in a float32.
_OVERFLOWING = 1e30


class Method(enum.IntEnum):
    """The ways to bound a cell, from the cheapest to the tightest."""

    INTERVALS = 0
    LINEAR = 1
    REFINED = 2


class Bounds(NamedTuple):
    """What bounding some cells gave.

    Args:
        margins: for each cell, a bound that proves the claim if it is below 0.
        boxes: how many went through the network: one for each cell, or for each of its windows.
        cut_off: [N, 2], the summed pixels that only some of the whole shifts keep in the frame.
        open_offsets: as `CellBatch.offsets`, around the windows that failed.
        narrows: whether those leave out a window that was proved.
    """

    margins: np.ndarray
    boxes: int
    cut_off: np.ndarray
    open_offsets: np.ndarray
    narrows: np.ndarray


class _Boxes(NamedTuple):
    """What goes through the network: for each box, its cell's row in `cells`, and its window."""

    cells: Region
    label: tf.Tensor
    rows: Any
    offsets: Any

    def take(self, chosen: Any) -> "_Boxes":
        """The chosen boxes, as tensors."""
        return _Boxes(*self[:2], *(tf.constant(part[chosen]) for part in self[2:]))


class Prover:
    """Bounds for one program."""

    def __init__(self, program: Program) -> None:
        self.program, self._network = program, BoundedNetwork(program)
        # If the bounds over all images are finite, no narrower bound can overflow.
        black = tf.zeros([1, *program.nodes[0].shape])
        widest = Propagation(self._network, Region(Interval(black, black + 1)))
        sizes = [*(bounds.size for bounds in widest.bounds), abs(widest.interval_margins(0))]
        if not all((size.numpy() < _OVERFLOWING).all() for size in sizes):
            raise UnsupportedError("its weights are not finite, or its intervals overflow")
        self._ranges = functools.cache(_traced_ranges)
        compiled = functools.partial(tf.function, jit_compile=hardware.wants_xla(), autograph=False)
        self._by_intervals, self._graphs = compiled(self._interval_margins), dict[Any, Any]()
        self._by_lines, self._by_crown = map(compiled, (self._linear_margins, self._crown_margins))
        self._slope = tf.function(self._slope_of_bound, autograph=False)
        # What one box costs by each method, in boxes bounded by intervals.
        self.costs = (1, _LINEAR_COST, self._network.refined_units + program.num_classes)

    def whole_shifts(self, claim: Claim) -> int:
        """How far the whole-pixel shifts go that one cell serves; 0 if cells are plain."""
        return claim.whole_shifts if self.program.window else 0

    def logits_at(self, images: np.ndarray) -> np.ndarray:
        """[N, classes] at single images, by which the reading of a model can be checked."""
        return self._network.logits(self._windowed(tf.constant(images))).numpy()

    def worst_corner(self, claim: Claim) -> np.ndarray:
        """The image at the transform of worst bound among many, with the noise that raises it."""
        image = claim.image[None]
        if claim.space.moves:
            cells = CellBatch.around(claim.space.spread(BATCH))
            worst = self.bound(Method.INTERVALS, claim, cells).margins.argmax()
            image = self.pixel_ranges(claim, cells).high[worst, None]
        given = tf.cast(image, tf.float32), tf.cast(claim.epsilon, tf.float32)
        rivals = tf.constant(claim.rivals_among(self.program.num_classes))
        slope = self._slope(*given, tf.constant(claim.label, tf.int32), rivals, claim.norm)
        return np.clip(image + claim.epsilon * NORM_BY_NAME[claim.norm].steepest(slope), 0, 1)[0]

    def pixel_ranges(self, claim: Claim, cells: CellBatch, margin: int = 0) -> Interval:
        """The range of each pixel over up to `BATCH` cells, which are repeated to fill a batch."""
        window = pixels.window_for(
            cells.radii.max(axis=0), claim.image.shape, claim.space, claim.fill
        )
        window = min(window, pixels.MAX_WINDOW)
        padded = (np.resize(rows, (BATCH, rows.shape[1])) for rows in cells[:2])
        boxes = (tf.constant(part, tf.float32) for part in (claim.image[None], *padded))
        return Interval(*self._ranges(claim.fill, window, claim.space.families, margin)(*boxes))

    def bound(self, method: Method, claim: Claim, cells: CellBatch) -> Bounds:
        """Upper bounds on the worst margin of up to `BATCH` cells."""
        boxes, cut_off = self._boxes(claim, cells)
        count, rows, offsets = len(cells.centres), boxes.rows, boxes.offsets
        lead = claim.lead + MARGIN_SLACK
        margins = np.empty((len(rows), self.program.num_classes), np.float32)
        if (key := (boxes.cells.bounds.low.shape[1], claim.norm)) not in self._graphs:
            specs = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 2], tf.int32)
            self._graphs[key] = self._by_intervals.get_concrete_function(_Boxes(*boxes[:2], *specs))
        for start in range(0, len(rows), _MAX_BOXES):
            chosen = np.arange(start, min(start + _MAX_BOXES, len(rows)))
            filled = np.resize(chosen, math.ceil(len(chosen) / _BOXES_STEP) * _BOXES_STEP)
            found = self._graphs[key](boxes.take(filled))
            margins[chosen] = found.numpy()[: len(chosen)] + lead
        if method == Method.REFINED:
            for box in range(len(rows)):
                margins[box] = self._by_crown(boxes.take([box])).numpy()[0] + lead
        margins[:, ~claim.rivals_among(self.program.num_classes)] = -np.inf
        if method == Method.LINEAR:
            self._tighten(margins, boxes, lead)
        worst, each = np.full(count, -np.inf), np.nan_to_num(margins.max(axis=1), nan=np.inf)
        np.maximum.at(worst, rows, each)
        open_offsets = offsets_around(rows[each >= 0], offsets[each >= 0], count)
        narrows = (open_offsets != offsets_around(rows, offsets, count)).any(axis=(1, 2))
        return Bounds(worst, max(count, len(rows)), cut_off, open_offsets, narrows)

    def _tighten(self, margins: np.ndarray, boxes: _Boxes, lead: float) -> None:
        """Gives each cell's worst margin a linear bound, and if that holds, its other ones."""

        def bound_by_lines(chosen: np.ndarray) -> None:
            for start in range(0, len(chosen), _LINEAR_BATCH):
                some = chosen[start : start + _LINEAR_BATCH]
                box, rival = (np.resize(part[some], _LINEAR_BATCH) for part in (failing, rivals))
                found = self._by_lines(boxes.take(box), np.int32(rival[:, None]))
                margins[failing[some], rivals[some]] = found.numpy()[: len(some), 0] + lead

        failing, rivals = np.nonzero(~(margins < 0))
        order, cells = np.argsort(-margins[failing, rivals], kind="stable"), boxes.rows[failing]
        worst = order[np.unique(cells[order], return_index=True)[1]]
        bound_by_lines(worst)
        hopeful = cells[worst][margins[failing[worst], rivals[worst]] < 0]
        bound_by_lines(np.setdiff1d(np.flatnonzero(np.isin(cells, hopeful)), worst))

    def _boxes(self, claim: Claim, cells: CellBatch) -> tuple[_Boxes, np.ndarray]:
        """The boxes of these cells with their noise, and `Bounds.cut_off`."""
        count, margin, window = len(cells.centres), self.whole_shifts(claim), self.program.window
        ranges, label = self.pixel_ranges(claim, cells, margin), tf.constant(claim.label, tf.int32)
        noisy = _with_noise(ranges, tf.constant(claim.epsilon, tf.float32), claim.norm)
        if not window:
            zeros = np.zeros((count, 2), np.int32)
            return _Boxes(noisy, label, np.arange(count, dtype=np.int32), zeros), zeros
        shifts = tf.constant(np.resize(cells.shifts, (BATCH, 2, 2)), tf.int32)
        framed = hardware.compiled(windows.framed)(window, ranges, noisy.bounds, shifts, margin)
        first = np.maximum(framed.first.numpy()[:count], cells.offsets[:, 0])
        last = np.minimum(framed.last.numpy()[:count], cells.offsets[:, 1])
        boxes = _Boxes(Region(framed.bounds), label, *windows.each_window(first, last))
        return boxes, framed.cut_off.numpy()[:count]

    def _propagate(self, boxes: _Boxes, refined: bool = False) -> Propagation:
        def chosen(ends: Interval) -> Interval:
            if window := self.program.window:
                return Interval(*(window.cut(end, boxes.offsets, boxes.rows) for end in ends))
            return Interval(*(tf.gather(end, boxes.rows) for end in ends))

        bounds, centres, radius = boxes.cells
        inputs = Region(chosen(bounds), centres and chosen(centres), radius)
        return Propagation(self._network, inputs, refined)

    def _interval_margins(self, boxes: _Boxes) -> tf.Tensor:
        return self._propagate(boxes).interval_margins(boxes.label)

    def _linear_margins(self, boxes: _Boxes, rivals: tf.Tensor) -> tf.Tensor:
        return self._propagate(boxes).linear_margins(boxes.label, rivals)

    def _crown_margins(self, boxes: _Boxes) -> tf.Tensor:
        rivals = tf.range(self.program.num_classes)[None]
        return self._propagate(boxes, refined=True).linear_margins(boxes.label, rivals)

    def _slope_of_bound(
        self, image: tf.Tensor, epsilon: Any, label: Any, rivals: Any, norm: str
    ) -> tf.Tensor:
        """The gradient of the worst margin's interval bound, in the centre of the noise."""
        with tf.GradientTape() as tape:
            tape.watch(image)
            inputs = _with_noise(Interval(*[self._windowed(image)] * 2), epsilon, norm)
            margins = Propagation(self._network, inputs).interval_margins(label)
            worst = tf.reduce_max(tf.where(rivals, margins, -np.inf))
        return tf.convert_to_tensor(tape.gradient(worst, image))

    def _windowed(self, images: tf.Tensor) -> tf.Tensor:
        return self.program.window.call(images) if self.program.window else images


def _traced_ranges(fill: Fill, window: int, families: Any, margin: int) -> Any:
    settings = {"fill": fill, "window": window, "families": families, "margin": margin}
    return tf.function(functools.partial(pixels.pixel_ranges, **settings), autograph=False)


def _with_noise(ranges: Interval, epsilon: tf.Tensor, norm: str) -> Region:
    def widened(reach: Any) -> Interval:
        low = tf.maximum(ranges.low - reach, -PIXEL_SLACK)
        return Interval(low, tf.minimum(ranges.high + reach, 1 + PIXEL_SLACK))

    ball = (widened(PIXEL_SLACK), epsilon * (1 + PIXEL_SLACK)) if norm == "l2" else ()
    return Region(widened(epsilon + PIXEL_SLACK), *ball)
