"""Build a `Program` from the ops of a traced graph. Each library's reader calls these methods.

An op that only moves values makes no step until one is needed, and a scale is folded into the
weights before it. So one network gives one program, whichever layout its library prefers.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_crobust.networks import CentredWindow
from tf_crobust.proofs import program
from tf_crobust.proofs.program import Node, Padding, Pair, Pooling, Rectifier, Scale, Shape, Step

# A library may work a scale out in its own way, by a root and a quotient, and fold it into weights.
_SCALE_ROUNDINGS = 8
# A convolution with its gaps filled is held in float64, where this many take half a gigabyte.
_MAX_WEIGHTS = 1 << 26
NO_PADDING = ((0, 0), (0, 0))


class NoRuleError(Exception):
    """An op, or a use of it, that has no rule. The reader names the op."""


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor that depends on the pixels.

    Args:
        places: for the first image, where each entry lies in its node, or −1 for a zero. The
            tensor's first axis is that of `places` once for each image of the batch.
        head: `softmax`, its `log`, `log_softmax` or `sigmoid`, if applied. Nothing may follow it.
    """

    node: int
    places: np.ndarray
    head: str | None = None


class Magnitudes:
    """For each constant that was worked out from others, the summed sizes of its terms.

    Batch norm's offset is a difference, and rounding is a share of its terms and not of itself.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def of(self, constant: Any) -> np.ndarray:
        """Its own size, unless it was noted."""
        known = self._known.get(id(constant))
        return known[1] if known else abs(np.asarray(constant, np.float64))

    def note(self, result: Any, kind: str | None, operands: Sequence[Any]) -> None:
        """`result` was made from the operands by an op of that kind."""
        if kind == "reshape":
            self._known[id(result)] = result, self.of(operands[0]).reshape(np.shape(result))
        elif kind in ("add", "sub", "mul"):
            combine = np.multiply if kind == "mul" else np.add
            self._known[id(result)] = result, combine(*map(self.of, operands[:2]))


class Builder:
    """Collects the steps of a graph that is read at `batch` images of `shape`."""

    def __init__(self, shape: Shape, batch: int) -> None:
        self.batch, self.magnitudes, self._nodes = batch, Magnitudes(), list[Node]()
        self.pixels = self._add(None, (), shape)

    def shape_of(self, value: Value) -> Shape:
        """The tensor's shape in the graph, with the whole batch."""
        shape = value.places.shape
        return (shape[0] * self.batch, *shape[1:]) if shape else ()

    def moved(self, move: Callable[..., Any], *values: Value) -> Value:
        """What an op gives that only reshapes, picks, joins or pads with zeros.

        The op itself runs, on the numbers of the entries, so none of its settings can be misread.
        """
        starts = np.cumsum([1, *(value.places.size for value in values)])
        total, images = starts[-1] - 1, np.arange(self.batch)[:, None]
        numbered = [
            (start + np.arange(value.places.size) + total * images).reshape(self.shape_of(value))
            for start, value in zip(starts, values, strict=False)
        ]
        if np.any(move(*(np.zeros(numbers.shape, np.float32) for numbers in numbered))):
            raise NoRuleError("fills in something other than zeros")
        result = np.asarray(move(*numbered))
        if self.batch > 1:
            apart = result.ndim and len(result) % self.batch == 0
            rows = result.reshape(self.batch if apart else 1, -1)
            if not apart or (rows != np.where(rows[0], rows[0] + total * images, 0)).any():
                raise NoRuleError("mixes the images of a batch")
            result = result[: len(result) // self.batch]
        parts = []
        for start, value in zip(starts, values, strict=False):
            is_own = (result >= start) & (result < start + value.places.size)
            own = np.where(is_own, result - start, -1)
            places = np.append(value.places, -1)[own].astype(np.int32)
            parts.append(dataclasses.replace(value, places=places))
        return parts[0] if len(parts) == 1 else self.add(*parts)

    def transposed(self, value: Value, *axes: int) -> Value:
        """A picture with its axes in that order."""
        if len(axes) != value.places.ndim:
            raise NoRuleError("is not two-dimensional")
        return self.moved(lambda numbers: numbers.transpose(axes), value)

    def scaled(self, value: Value, scale: Any = 1.0, offset: Any = 0.0, size: Any = None) -> Value:
        """value × scale + offset. `size` is that of the constants that made the offset."""
        constants = [np.asarray(part, np.float64) for part in (scale, offset)]
        constants.append(abs(constants[1]) if size is None else np.asarray(size, np.float64))
        value = self._whole(self._broadcast(value, *(part.shape for part in constants)))
        roundings = _SCALE_ROUNDINGS if np.any(constants[0] != 1) else 1
        step, sources, shape = self._nodes[value.node]
        scale, offset, size = (self._on_node(value, part) for part in constants)
        if isinstance(step, Scale) or (isinstance(step, program.Weighted) and scale.ndim <= 1):
            folded = dataclasses.replace(
                step,
                weights=step.weights * scale,
                offset=step.offset * scale + offset,
                offset_size=step.offset_size * abs(scale) + size,
                roundings=step.roundings + roundings,
            )
            return self._like(value, folded, sources)
        return self._like(value, Scale(scale, offset, size, roundings), (value.node,))

    def add(self, *values: Value) -> Value:
        """The sum of these tensors, with broadcasting."""
        shapes = [self.shape_of(value) for value in values]
        terms = [self._broadcast(value, *shapes) for value in values]
        first = self._whole(terms[0])
        order, shape = np.argsort(first.places, axis=None), self._nodes[first.node].shape
        others = [self._laid_out(t, t.places.ravel()[order].reshape(shape)) for t in terms[1:]]
        # A library may add a run of sums in any order, so each becomes one sum of all its terms.
        flat = list[int]()
        for source in (first.node, *others):
            step, sources, _ = self._nodes[source]
            flat += sources if isinstance(step, program.Sum) else [source]
        return self._like(first, program.Sum(), tuple(flat))

    def rectified(self, value: Value, leak: float = 0.0) -> Value:
        """ReLU, with a slope of `leak` below zero."""
        if leak < 0:
            raise NoRuleError("has a negative slope")
        return self._like(self._unheaded(value), Rectifier(float(leak)), (value.node,))

    def clipped(self, value: Value, low: Any = -np.inf, high: Any = np.inf) -> Value:
        """Raised to `low`, and then lowered to `high`. Each is one number."""
        if any(np.size(end) != 1 or np.ndim(end) > value.places.ndim for end in (low, high)):
            raise NoRuleError("clips to more than one number")
        low, high = np.asarray(low, np.float64).item(), np.asarray(high, np.float64).item()
        step = self._nodes[self._unheaded(value).node].step
        if low > -np.inf and not (low <= 0 and isinstance(step, Rectifier) and not step.leak):
            value = self._floored(value, low, 1.0)
        step, sources, _ = self._nodes[value.node]
        if high == np.inf:
            return value
        if high > 0 and isinstance(step, Rectifier):
            return self._like(value, step._replace(ceiling=min(high, step.ceiling)), sources)
        return self._floored(value, high, -1.0)

    def product(self, value: Value, weights: np.ndarray) -> Value:
        """The matrix product along the last axis, with weights [inputs, outputs]."""
        if weights.ndim != 2 or (value.places.ndim < 2 and self.batch > 1):
            raise NoRuleError("is not a product of rows with one matrix")
        places, weights = value.places, weights.astype(np.float64)
        if places.size == len(weights) and self._is_whole(value):
            weights, places = weights[np.argsort(places, axis=None)], np.arange(places.size)
        elif places.ndim > 1 and len(places) == 1:
            places = places[0]
        step = program.Dense(weights, np.zeros(()), np.zeros(()), 1)
        shape = *places.shape[:-1], weights.shape[1]
        result = self._add(step, (self._laid_out(value, places),), shape)
        return Value(result.node, result.places.reshape(*value.places.shape[:-1], -1))

    def convolved(
        self, value: Value, weights: np.ndarray, strides: Pair, padding: Padding, dilations: Pair
    ) -> Value:
        """A convolution of [N, H, W, C], with weights [height, width, C / groups, filters]."""
        source, (*sides, channels) = self._as_picture(value), value.places.shape[1:]
        *size, each, filters = weights.shape
        size = [(side - 1) * gap + 1 for side, gap in zip(size, dilations, strict=True)]
        if math.prod(size) * channels * filters > _MAX_WEIGHTS:
            raise NoRuleError(f"has more than {_MAX_WEIGHTS:,} weights once its gaps are filled")
        # With zeros in the gaps of its dilation and between its groups, it is a plain convolution.
        full, groups = np.zeros((*size, channels, filters)), channels // each
        for group, own in enumerate(np.split(np.arange(filters), groups)):
            inputs = slice(group * each, (group + 1) * each)
            full[:: dilations[0], :: dilations[1], inputs, own[0] : own[-1] + 1] = weights[..., own]
        step = program.Convolution(full, np.zeros(()), np.zeros(()), 1, strides, padding)
        return self._add(step, (source,), (*_sides_after(sides, size, strides, padding), filters))

    def pooled(self, value: Value, pool: Pooling, counted: Padding = NO_PADDING) -> Value:
        """Pools [N, H, W, C]. A mean divides by its window's pixels and the `counted` padding."""
        source, (*sides, channels) = self._as_picture(value), value.places.shape[1:]
        if any(max(ends) >= size for ends, size in zip(pool.padding, pool.size, strict=True)):
            raise NoRuleError("has a window that holds only padding")
        after = _sides_after(sides, pool.size, pool.strides, pool.padding)
        result = self._add(pool, (source,), (*after, channels))
        counts = []
        for axis in (0, 1):
            starts = np.arange(after[axis]) * pool.strides[axis] - pool.padding[axis][0]
            ends = -counted[axis][0], sides[axis] + counted[axis][1]
            counts.append(np.diff(np.clip([starts, starts + pool.size[axis]], *ends), axis=0)[0])
        factor = math.prod(pool.size) / np.outer(*counts)[..., None]
        return result if pool.is_max or (factor == 1).all() else self.scaled(result, factor)

    def reduced(self, value: Value, kind: str, axes: Sequence[int], keeps: bool) -> Value:
        """The `max`, `mean` or `sum` over some axes."""
        shape = value.places.shape
        axes = sorted({axis % len(shape) for axis in axes})
        if 0 in axes and self.batch > 1:
            raise NoRuleError("mixes the images of a batch")
        count = math.prod(shape[axis] for axis in axes)
        line = np.moveaxis(value.places, axes, range(len(axes))).reshape(1, 1, count, -1)
        pool = Pooling(kind == "max", (1, count), (1, count), NO_PADDING)
        result = self.pooled(dataclasses.replace(value, places=line), pool)
        places = result.places.reshape(np.delete(shape, axes).tolist())
        result = Value(result.node, np.expand_dims(places, tuple(axes)) if keeps else places)
        return self.scaled(result, count) if kind == "sum" else result

    def headed(self, value: Value, head: str, axis: int = -1) -> Value:
        """Applies a final `softmax`, `log_softmax` or `sigmoid`, or the `log` of a softmax."""
        if head == "log" and value.head == "softmax":
            return dataclasses.replace(value, head=head)
        is_over_classes = head == "sigmoid" or 1 < value.places.shape[axis] == value.places.size
        if head == "log" or not is_over_classes:
            raise NoRuleError("is not a head over all the classes")
        return dataclasses.replace(self._whole(value), head=head)

    def finished(self, value: Any, window: CentredWindow | None = None) -> program.Program:
        """The program whose scores these are, without the nodes that they do not need."""
        if not isinstance(value, Value):
            raise program.UnsupportedError("its scores do not depend on the pixels")
        scores, clip = Value(value.node, value.places.reshape(1, -1)), -1
        if value.head and not self._is_whole(scores):
            raise program.UnsupportedError("it returns only a part of its softmax or sigmoids")
        if value.places.size == 1:
            scores = self.moved(lambda numbers: np.pad(numbers, [(0, 0), (1, 0)]), scores)
        elif value.head == "sigmoid":
            limit = program.SIGMOID_LIMIT
            scores = self.clipped(self.scaled(scores, offset=limit), 0, 2 * limit)
            scores, clip = self.scaled(scores, program.SIGMOID_SCALE), scores.node
        last = self._laid_out(scores, scores.places[0])
        needed = {0, last}
        for place in range(last, 0, -1):
            needed.update(self._nodes[place].sources if place in needed else ())
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        nodes = [
            node._replace(sources=tuple(renumbered[source] for source in node.sources))
            for node in map(self._nodes.__getitem__, renumbered)
        ]
        return program.Program(nodes, window, value.head, renumbered.get(clip))

    def _add(self, step: Step | None, sources: tuple[int, ...], shape: Shape) -> Value:
        self._nodes.append(Node(step, sources, tuple(map(int, shape))))
        places = np.arange(math.prod(shape), dtype=np.int32).reshape(1, *shape)
        return Value(len(self._nodes) - 1, places)

    def _like(self, value: Value, step: Step, sources: tuple[int, ...]) -> Value:
        """A step whose result lies as `value` does."""
        self._nodes.append(Node(step, sources, self._nodes[value.node].shape))
        return Value(len(self._nodes) - 1, value.places)

    def _floored(self, value: Value, floor: float, sign: float) -> Value:
        """The maximum with `floor`, or for a `sign` of −1 the minimum."""
        if (floor, sign) == (0, 1):
            return self.rectified(value)
        return self.scaled(self.rectified(self.scaled(value, sign, -sign * floor)), sign, floor)

    def _unheaded(self, value: Value) -> Value:
        if value.head:
            raise NoRuleError(f"follows a {value.head}, which may only end a model")
        return value

    def _laid_out(self, value: Value, places: np.ndarray) -> int:
        """A node that holds these entries of the value's node."""
        shape = self._nodes[self._unheaded(value).node].shape
        if places.shape == shape and (places.ravel() == np.arange(places.size)).all():
            return value.node
        return self._add(program.Rearrangement(places), (value.node,), places.shape).node

    def _as_picture(self, value: Value) -> int:
        if value.places.ndim != 4 or len(value.places) != 1:
            raise NoRuleError("works on something other than one picture for each image")
        return self._laid_out(value, value.places[0])

    def _is_whole(self, value: Value) -> bool:
        """Whether it holds each entry of its node once, and nothing else."""
        size = math.prod(self._nodes[value.node].shape)
        met = np.zeros(size + 1, bool)
        met[value.places] = True
        return value.places.size == size and bool(met[:-1].all())

    def _whole(self, value: Value) -> Value:
        if self._is_whole(self._unheaded(value)):
            return value
        places = value.places[0] if value.places.shape[:1] == (1,) else value.places
        node = self._laid_out(value, np.atleast_1d(places))
        return Value(node, np.arange(places.size, dtype=np.int32).reshape(value.places.shape))

    def _broadcast(self, value: Value, *shapes: Shape) -> Value:
        shape = np.broadcast_shapes(self.shape_of(value), *shapes)
        if shape == self.shape_of(value):
            return value
        return self.moved(lambda numbers: np.broadcast_to(numbers, shape), value)

    def _on_node(self, value: Value, constant: np.ndarray) -> np.ndarray:
        """A constant in the layout of a whole value's node: one number, one a channel, or all."""
        if constant.size == 1:
            return constant.reshape(())
        rows = np.broadcast_to(constant, self.shape_of(value)).reshape(self.batch, -1)
        if (rows != rows[0]).any():
            raise NoRuleError("treats the images of a batch differently")
        placed = np.empty(self._nodes[value.node].shape)
        placed.ravel()[value.places.ravel()] = rows[0]
        channels = placed.reshape(-1, placed.shape[-1])
        return channels[0].copy() if (channels == channels[0]).all() else placed


def _sides_after(sides: Any, size: Any, strides: Pair, padding: Padding) -> list[int]:
    room = np.add(sides, np.sum(padding, axis=1)) - size
    if room.min() < 0:
        raise NoRuleError("has a window that is larger than its input")
    return (room // strides + 1).tolist()
