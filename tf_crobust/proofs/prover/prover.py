"""Bound a model's worst margin over cells of transforms, in compiled batches."""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.proofs.cells import CellBatch, Claim, offsets_around
from tf_crobust.proofs.program import Program, UnsupportedError
from tf_crobust.proofs.prover import pixels, windows
from tf_crobust.proofs.prover.network import Ball, BoundedNetwork, Propagation
from tf_crobust.proofs.prover.operations import Interval
from tf_crobust.proofs.rounding import MARGIN_SLACK, PIXEL_SLACK
from tf_crobust.runtime import hardware

BATCH = 64
_LINEAR_BATCH = 32
# Boxes go through the network in multiples of the first number, so that few shapes are compiled.
_FEWEST_BOXES, _MOST_BOXES = 16, 192
# A linear bound repeats the intervals, then goes back through the network for each close rival.
_LINEAR_COST = 3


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


class _Inputs(NamedTuple):
    """A batch of cells as the network meets them. Only noise in ℓ2 has a `ball`."""

    bounds: Interval
    ball: Ball | None


class Prover:
    """Bounds for one program."""

    def __init__(self, program: Program) -> None:
        self.program, self._network = program, BoundedNetwork(program)
        # If the bounds over all images are finite, no narrower bound can overflow.
        black = tf.zeros([1, *program.nodes[0].shape])
        widest = Propagation(self._network, Interval(black, black + 1))
        sizes = [*(bounds.size for bounds in widest.bounds), abs(widest.interval_margins(0))]
        if not all((size.numpy() < 1e30).all() for size in sizes):
            raise UnsupportedError("its weights are not finite, or its intervals overflow")
        self._ranges = functools.cache(_traced_ranges)
        self._costs = (1, _LINEAR_COST, self._network.refined_units + program.num_classes)

    def cost(self, method: Method) -> int:
        """What one box costs, in boxes bounded by intervals."""
        return self._costs[method]

    def whole_shifts(self, claim: Claim) -> int:
        """How far the whole-pixel shifts go that one cell serves; 0 if cells are plain."""
        return claim.whole_shifts if self.program.window else 0

    def scores_at(self, images: np.ndarray) -> np.ndarray:
        """[N, classes] at single images, by which the reading of a model can be checked."""
        points, window = tf.constant(images), self.program.window
        return self._network.scores(window.call(points) if window else points).numpy()

    def pixel_ranges(self, claim: Claim, cells: CellBatch, margin: int = 0) -> Interval:
        """For up to `BATCH` cells, which are repeated to fill a batch."""
        window = pixels.window_for(cells.radii.max(axis=0), claim.image.shape, claim.space)
        padded = (np.resize(rows, (BATCH, rows.shape[1])) for rows in cells[:2])
        boxes = (tf.constant(part, tf.float32) for part in (claim.image[None], *padded))
        return Interval(*self._ranges(claim.fill, window, claim.space.families, margin)(*boxes))

    def bound(self, method: Method, claim: Claim, cells: CellBatch) -> Bounds:
        """For up to `BATCH` cells."""
        count, label = len(cells.centres), tf.constant(claim.label, tf.int32)
        inputs, rows, offsets, cut_off = self._inputs(claim, cells)
        margins = np.empty((len(rows), self.program.num_classes), np.float32)
        for start in range(0, len(rows), _MOST_BOXES):
            chosen = np.arange(start, min(start + _MOST_BOXES, len(rows)))
            filled = np.resize(chosen, math.ceil(len(chosen) / _FEWEST_BOXES) * _FEWEST_BOXES)
            found = self._by_intervals(inputs, label, rows[filled], offsets[filled])
            margins[chosen] = found.numpy()[: len(chosen)] + MARGIN_SLACK
        margins[:, claim.label] = -np.inf
        if method == Method.LINEAR:
            self._tighten(margins, inputs, label, rows, offsets)
        if method == Method.REFINED:
            for box in range(len(rows)):
                found = self._refined(inputs, label, rows[box, None], offsets[box, None])
                margins[box] = found.numpy()[0] + MARGIN_SLACK
            margins[:, claim.label] = -np.inf
        worst, each = np.full(count, -np.inf), np.nan_to_num(margins.max(axis=1), nan=np.inf)
        np.maximum.at(worst, rows, each)
        open_offsets = offsets_around(rows[each >= 0], offsets[each >= 0], count)
        narrows = (open_offsets != offsets_around(rows, offsets, count)).any(axis=(1, 2))
        return Bounds(worst, max(count, len(rows)), cut_off, open_offsets, narrows)

    def _tighten(
        self,
        margins: np.ndarray,
        inputs: _Inputs,
        label: tf.Tensor,
        rows: np.ndarray,
        offsets: np.ndarray,
    ) -> None:
        """Gives each cell's worst margin a linear bound, and if that holds, its other ones."""

        def bound_by_lines(chosen: np.ndarray) -> None:
            for start in range(0, len(chosen), _LINEAR_BATCH):
                some = chosen[start : start + _LINEAR_BATCH]
                box, rival = (np.resize(part[some], _LINEAR_BATCH) for part in (boxes, rivals))
                found = self._by_lines(
                    inputs, label, rows[box], offsets[box], np.int32(rival[:, None])
                )
                margins[boxes[some], rivals[some]] = found.numpy()[: len(some), 0] + MARGIN_SLACK

        boxes, rivals = np.nonzero(~(margins < 0))
        order = np.argsort(-margins[boxes, rivals], kind="stable")
        worst = order[np.unique(rows[boxes[order]], return_index=True)[1]]
        bound_by_lines(worst)
        hopeful = rows[boxes[worst]][margins[boxes[worst], rivals[worst]] < 0]
        bound_by_lines(np.setdiff1d(np.flatnonzero(np.isin(rows[boxes], hopeful)), worst))

    def _inputs(
        self, claim: Claim, cells: CellBatch
    ) -> tuple[_Inputs, np.ndarray, np.ndarray, np.ndarray]:
        """The cells with their noise, each box's cell and window offset, and `cut_off`."""
        count, margin, window = len(cells.centres), self.whole_shifts(claim), self.program.window
        ranges, epsilon = (
            self.pixel_ranges(claim, cells, margin),
            tf.constant(claim.epsilon, tf.float32),
        )
        if not window:
            ball = _ball(ranges, epsilon) if claim.norm == "l2" else None
            inputs, zeros = (
                _Inputs(_with_noise(ranges, epsilon), ball),
                np.zeros((count, 2), np.int32),
            )
            return inputs, np.arange(count, dtype=np.int32), zeros, zeros
        shifts = tf.constant(np.resize(cells.shifts, (BATCH, 2, 2)), tf.int32)
        framed, cut_off = hardware.compiled(_framed)(window, ranges, epsilon, shifts, margin)
        first = np.maximum(framed.first.numpy()[:count], cells.offsets[:, 0])
        boxes = windows.each_window(
            first, np.minimum(framed.last.numpy()[:count], cells.offsets[:, 1])
        )
        return _Inputs(framed.bounds, None), *boxes, cut_off.numpy()[:count]

    def _propagate(
        self, inputs: _Inputs, rows: tf.Tensor, offsets: tf.Tensor, refined: bool = False
    ) -> Propagation:
        def chosen(bounds: Interval) -> Interval:
            if window := self.program.window:
                return Interval(*(window.cut(end, offsets, rows) for end in bounds))
            return Interval(*(tf.gather(end, rows) for end in bounds))

        ball = inputs.ball and inputs.ball._replace(centres=chosen(inputs.ball.centres))
        return Propagation(self._network, chosen(inputs.bounds), ball, refined)

    @functools.cached_property
    def _by_intervals(self) -> Callable[..., tf.Tensor]:
        def margins(inputs: _Inputs, label: tf.Tensor, *boxes: tf.Tensor) -> tf.Tensor:
            return self._propagate(inputs, *boxes).interval_margins(label)

        traced = _traced(margins)
        boxes = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 2], tf.int32)
        concrete: dict[Any, Any] = {}

        def call(inputs: _Inputs, label: tf.Tensor, *given: np.ndarray) -> tf.Tensor:
            key = inputs.bounds.low.shape[1], inputs.ball is None
            if key not in concrete:
                concrete[key] = traced.get_concrete_function(inputs, label, *boxes)
            return concrete[key](inputs, label, *map(tf.constant, given))

        return call

    @functools.cached_property
    def _by_lines(self) -> Callable[..., tf.Tensor]:
        def margins(inputs: _Inputs, label: tf.Tensor, *boxes: tf.Tensor) -> tf.Tensor:
            rows, offsets, rivals = boxes
            return self._propagate(inputs, rows, offsets).linear_margins(label, rivals)

        return _traced(margins)

    @functools.cached_property
    def _refined(self) -> Callable[..., tf.Tensor]:
        def margins(
            inputs: _Inputs, label: tf.Tensor, rows: tf.Tensor, offsets: tf.Tensor
        ) -> tf.Tensor:
            rivals = tf.range(self.program.num_classes)[None]
            return self._propagate(inputs, rows, offsets, refined=True).linear_margins(
                label, rivals
            )

        return _traced(margins)


def _traced_ranges(fill: float, window: int, families: Any, margin: int) -> Any:
    settings = {"fill": fill, "window": window, "families": families, "margin": margin}
    return tf.function(functools.partial(pixels.pixel_ranges, **settings), autograph=False)


def _traced(function: Callable[..., tf.Tensor]) -> Any:
    return tf.function(function, jit_compile=hardware.wants_xla(), autograph=False)


def _with_noise(ranges: Interval, epsilon: tf.Tensor) -> Interval:
    reach = epsilon + PIXEL_SLACK
    return Interval(
        tf.maximum(ranges.low - reach, -PIXEL_SLACK),
        tf.minimum(ranges.high + reach, 1 + PIXEL_SLACK),
    )


def _ball(ranges: Interval, epsilon: tf.Tensor) -> Ball:
    return Ball(_with_noise(ranges, 0.0), epsilon * (1 + PIXEL_SLACK))


def _framed(
    window: Any, ranges: Interval, epsilon: tf.Tensor, shifts: tf.Tensor, margin: int
) -> Any:
    framed = windows.framed(window, _with_noise(ranges, epsilon), shifts, margin)
    return framed, windows.cut_off(ranges.high, shifts, margin)
