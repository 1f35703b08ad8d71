"""The checker's bounds for proofs of releases up to 0.4, whose leaves hold on intervals."""

from typing import Any

import numpy as np

from tf_crobust.proofs import rounding
from tf_crobust.proofs.cells import Claim
from tf_crobust.proofs.checker.steps import AffineMap, MaxPool, PiecewiseLinear, picker, step_of
from tf_crobust.proofs.program import (
    FLAT_RAMP,
    LEANING_RAMP,
    RAMP_GAIN,
    Pooling,
    Program,
    Rectifier,
    Sum,
    Weighted,
)
from tf_crobust.proofs.rounding import Slack

Box = tuple[np.ndarray, np.ndarray]
# The box that holds the inputs before the noise, and the noise's greatest length in ℓ2.
Ball = tuple[Box, float] | None
# More would not stay in the processor's cache.
_BOXES_AT_ONCE, _FUNCTIONS_AT_ONCE = 64, 256
_MAX_REFINED_UNITS = 4096
# The 16 roundings that `Slack.FIXED` demands.
_FIXED_SHARE = 16 * rounding.UNIT


class IntervalNetwork:
    """Upper bounds on margins, which allow the model that slack in each sum."""

    def __init__(self, program: Program, slack: Slack) -> None:
        nodes, self._classes = program.nodes, program.num_classes
        self._steps = {
            place: (step_of(node, nodes[node.sources[0]].shape), node.sources)
            for place, node in enumerate(nodes[1:], 1)
        }
        self._refinable, counts = _refinable(program), rounding.roundings(program)
        self._shares = [rounding.worst_share(count) for count in counts]
        if slack == Slack.FIXED:
            rounds = [n and not program.is_pixelwise(place) for place, n in enumerate(counts)]
            self._shares = [_FIXED_SHARE if each else 0.0 for each in rounds]
            for place, (step, sources) in self._steps.items():
                if isinstance(step, AffineMap):
                    self._steps[place] = step._replace(offset_size=abs(step.offset)), sources
                else:
                    self._shares[place] = 0.0

    def margins(
        self, box: Box, claim: Claim, refined: bool, enough: float, ball: Ball = None
    ) -> np.ndarray:
        """[N, rivals]. A bound is tightened only until it is below `enough`."""
        scores, last = np.eye(self._classes), len(self._steps)
        functions = scores[claim.rivals_among(self._classes)] - scores[claim.label]

        def chosen(rows: Any) -> tuple[Box, Ball]:
            return _rows_of(box, rows), ball and (_rows_of(ball[0], rows), ball[1])

        if len(box[0]) > (size := 1 if refined else _BOXES_AT_ONCE):
            parts = [chosen(slice(start, start + size)) for start in range(0, len(box[0]), size)]
            return np.vstack([self.margins(part, claim, refined, enough, b) for part, b in parts])
        box, ball = chosen(slice(None))
        boxes = self._boxes(box, ball, refined)
        if refined:
            return self._crown(boxes, last, functions, True, ball)[None]
        bounds = self._by_intervals(boxes, functions)
        cells, rivals = np.nonzero(~(bounds < enough))
        for start in range(0, len(cells), _FUNCTIONS_AT_ONCE):
            rows, some = (part[start : start + _FUNCTIONS_AT_ONCE] for part in (cells, rivals))
            repeated, balls = [_rows_of(each, rows) for each in boxes], chosen(rows)[1]
            bounds[rows, some] = self._crown(repeated, last, functions[some], False, balls)
        return bounds

    def _by_intervals(self, boxes: list[Box], functions: np.ndarray) -> np.ndarray:
        """[N, functions], with a last linear step folded into the functions."""
        (low, high), constant = boxes[-1], 0.0
        step, sources = self._steps.get(len(self._steps), (None, ()))
        if isinstance(step, AffineMap):
            low, high = _joined(boxes, sources)
            error = self._error(len(self._steps), low, high)
            constant = (functions * step.offset).sum(1) + error @ abs(functions).T
            functions = step.times_transpose(functions)
        return high @ functions.clip(min=0).T + low @ functions.clip(max=0).T + constant

    def _error(self, place: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """How far the model's rounding may move each output of a step."""
        step, size = self._steps[place][0], np.maximum(-low, high)
        terms = step.times_sizes(size) + step.offset_size if isinstance(step, AffineMap) else size
        return self._shares[place] * terms + rounding.TINY / 2

    def _boxes(self, inputs: Box, ball: Ball, refined: bool) -> list[Box]:
        boxes = [inputs]
        noiseless = {0: (ball[0], np.ones_like(inputs[0][:1]))} if ball else {}
        for place, (step, sources) in self._steps.items():
            (low, high), share = _joined(boxes, sources), self._shares[place]
            if isinstance(step, PiecewiseLinear):
                error = self._error(place, low, high) if share else 0.0
                boxes.append((step(low) - error, step(high) + error))
            elif isinstance(step, MaxPool):
                boxes.append((low[:, step.windows].max(1), high[:, step.windows].max(1)))
            else:
                boxes.append(_through(step, low, high, share * np.maximum(-low, high), share))
            if (
                ball
                and isinstance(step, AffineMap)
                and len(sources) == 1
                and sources[0] in noiseless
            ):
                centres, gains = noiseless[sources[0]]
                centres = _through(step, *centres, share * np.maximum(-low, high), share)
                gains = step.times_squares(gains)
                if step.keeps_apart:
                    noiseless[place] = centres, gains
                noise = ball[1] * np.sqrt(gains)
                low = np.maximum(boxes[-1][0], centres[0] - noise)
                boxes[-1] = low, np.minimum(boxes[-1][1], centres[1] + noise)
            if refined and place in self._refinable:
                self._refine(boxes, place, ball)
        return boxes

    def _refine(self, boxes: list[Box], place: int, ball: Ball) -> None:
        units = boxes[place][0].size
        ends = [
            [self._crown(boxes, place, sign * picks, True, ball) for sign in (-1, 1)]
            for start in range(0, units, _FUNCTIONS_AT_ONCE)
            for picks in [np.eye(min(_FUNCTIONS_AT_ONCE, units - start), units, start)]
        ]
        below, above = np.concatenate(ends, axis=1)
        boxes[place] = -below[None], above[None]

    def _crown(
        self, boxes: list[Box], place: int, functions: np.ndarray, adaptive: bool, ball: Ball
    ) -> np.ndarray:
        """Upper bounds on linear functions of a node: the best met in back-substitution."""
        pending, constant, best = {place: functions}, 0.0, np.inf
        while True:
            best = np.minimum(best, constant + sum(_reach(a, boxes[i]) for i, a in pending.items()))
            if not (place := max(pending)):
                break
            sources = self._steps[place][1]
            low, high = _joined(boxes, sources)
            carried, more = self._back(place, pending.pop(place), low, high, adaptive)
            constant = constant + more.sum(1)
            for source, part in zip(sources, np.split(carried, len(sources), 1), strict=True):
                pending[source] = pending.get(source, 0) + part
        if ball:
            noise = ball[1] * np.linalg.norm(pending[0], axis=1)
            best = np.minimum(best, constant + _reach(pending[0], ball[0]) + noise)
        return np.asarray(best)

    def _back(
        self, place: int, a: np.ndarray, low: np.ndarray, high: np.ndarray, adaptive: bool
    ) -> Box:
        """Coefficients on a step's input, and a constant's terms, to bound `a` on its output."""
        step, rising, falling = self._steps[place][0], np.maximum(a, 0), np.minimum(a, 0)
        if isinstance(step, AffineMap):
            return step.times_transpose(a), a * step.offset + abs(a) * self._error(place, low, high)
        if isinstance(step, MaxPool):
            scatter = picker(step.windows.ravel(), low.shape[1])
            low, high = low[:, step.windows], high[:, step.windows]
            floor = low.max(1, keepdims=True)
            shares = (high - floor + 1e-20) * (high >= floor)
            shares /= shares.sum(1, keepdims=True)
            gap = (high - shares * (high - low)).max(1) - (shares * low).sum(1)
            return (a[:, None] * shares).reshape(len(a), -1) @ scatter, rising * gap
        width = np.maximum(high - low, 1e-300)
        upper = lower = (step(high) - step(low)) / width
        if step.ceiling == np.inf:
            ramp = LEANING_RAMP if adaptive else FLAT_RAMP
            lean = RAMP_GAIN * np.clip(high, 0, width) / width - ramp
            lower = step.leak + (1 - step.leak) * np.clip(lean, 0, 1)
        points = np.array([low, high, np.clip(0, low, high), np.clip(step.ceiling, low, high)])
        lift, drop = (step(points) - upper * points).max(0), (step(points) - lower * points).min(0)
        error = abs(a) * self._error(place, low, high) * max(1, step.leak)
        return rising * upper + falling * lower, rising * lift + falling * drop + error


def _refinable(program: Program) -> set[int]:
    """The inputs of ReLUs and maxima whose intervals a linear bound can tighten."""
    found = set()
    for step, sources, _ in program.nodes:
        if isinstance(step, Rectifier) or (isinstance(step, Pooling) and step.is_max):
            before, reads, shape = program.nodes[sources[0]]
            is_mean = isinstance(before, Pooling) and not before.is_max
            is_linear = isinstance(before, Weighted | Sum) or is_mean
            is_exact = len(reads) == 1 and program.is_pixelwise(reads[0])
            if is_linear and not is_exact and np.prod(shape) <= _MAX_REFINED_UNITS:
                found.add(sources[0])
    return found


def _through(
    step: AffineMap, low: np.ndarray, high: np.ndarray, slack: np.ndarray, share: float
) -> Box:
    """Intervals after a linear step, whose inputs the model's rounding may move by `slack`."""
    floor = rounding.TINY / 2 * bool(share)
    centre = step.times(low + high) / 2 + step.offset
    radius = step.times_sizes(high - low + 2 * slack) / 2
    radius += floor * (1 + step.times_sizes(np.ones_like(low[:1]))) + share * step.offset_size
    return centre - radius, centre + radius


def _reach(functions: np.ndarray, box: Box) -> np.ndarray:
    return np.maximum(functions * box[0], functions * box[1]).sum(1)


def _rows_of(box: Box, rows: Any) -> Box:
    low, high = (end.reshape(len(end), -1)[rows] for end in box)
    return low, high


def _joined(boxes: list[Box], sources: tuple[int, ...]) -> Box:
    if len(sources) == 1:
        return boxes[sources[0]]
    low, high = (np.hstack([boxes[source][end] for source in sources]) for end in (0, 1))
    return low, high
