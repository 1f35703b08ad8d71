"""The checker's own reading of a network: flat float64 vectors, and three kinds of step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from scipy import sparse

from tf_crobust.bounds.layers import activation_of
from tf_crobust.bounds.network import (
    HEADS,
    MOST_REFINED_UNITS,
    SIGMOID_REACH,
    SIGMOID_SCALE,
    read_network,
)

Box = tuple[np.ndarray, np.ndarray]
_FUNCTIONS_AT_ONCE = 256


class Linear(NamedTuple):
    """x ↦ Mx + offset, on the joined values of its sources. A rearrangement rounds nothing."""

    times: Callable[[np.ndarray], np.ndarray]
    times_sizes: Callable[[np.ndarray], np.ndarray]
    times_transpose: Callable[[np.ndarray], np.ndarray]
    offset: Any = 0.0
    rounds: bool = True


class Kinked(NamedTuple):
    """A function of one value that is straight between its kinks, such as ReLU."""

    leak: float = 0.0
    ceiling: float = np.inf

    def __call__(self, values: np.ndarray) -> np.ndarray:
        plain = np.clip(values, 0, self.ceiling)
        return plain + self.leak * np.minimum(values, 0) if self.leak else plain


class Greatest(NamedTuple):
    """`windows` [size, outputs] holds the places of each maximum's inputs."""

    windows: np.ndarray


Step = Linear | Kinked | Greatest


class CheckedNetwork:
    """Upper bounds on margins. `rounding` is the slack for float32, as a share of a sum's terms."""

    def __init__(self, network: keras.Model, input_shape: tuple[int, ...], rounding: float) -> None:
        self._rounding, self._steps = rounding, list[tuple[Step, list[int]]]()
        places, shapes = [0], [tuple(input_shape)]
        for layer, sources in read_network(network):
            inputs, shape = [places[source] for source in sources], shapes[sources[0]]
            for step in [*_steps_of(layer, shape, len(inputs)), *_activation(layer)]:
                self._steps.append((step, inputs))
                inputs = [len(self._steps)]
            places.append(inputs[0])
            is_sum = isinstance(layer, keras.layers.Add)
            shapes.append(shape if is_sum else tuple(layer.compute_output_shape((1, *shape)))[1:])
        self._output, self._outputs, self._scale = places[-1], math.prod(shapes[-1]), 1.0
        if activation_of(layer) == "sigmoid" and self._outputs > 1:
            lift = Linear(np.asarray, np.asarray, np.asarray, SIGMOID_REACH)
            self._steps.append((lift, [self._output]))
            self._steps.append((Kinked(ceiling=2 * SIGMOID_REACH), [len(self._steps)]))
            self._output, self._scale = len(self._steps), SIGMOID_SCALE

    def margins(
        self, low: np.ndarray, high: np.ndarray, label: int, refined: bool, enough: float
    ) -> np.ndarray:
        """[N, wrong classes]. A bound is tightened only until it is below `enough`."""
        logits = np.eye(self._outputs) if self._outputs > 1 else np.array([[0.0], [1.0]])
        functions = self._scale * np.delete(logits - logits[label], label, axis=0)
        flat = low.reshape(len(low), -1), high.reshape(len(low), -1)
        if refined:
            rows = [self._boxes((a[None], b[None]), True) for a, b in zip(*flat, strict=True)]
            return np.array(
                [self._greatest(boxes, self._output, functions, True) for boxes in rows]
            )
        boxes = self._boxes(flat, False)
        bounds = np.stack(
            [self._greatest(boxes, self._output, f[None], False, 1) for f in functions], 1
        )
        cells, rivals = np.nonzero(~(bounds < enough))
        if len(cells):
            chosen = [(low[cells], high[cells]) for low, high in boxes]
            bounds[cells, rivals] = self._greatest(chosen, self._output, functions[rivals], False)
        return bounds

    def _boxes(self, inputs: Box, refined: bool) -> list[Box]:
        boxes = [inputs]
        for step, sources in self._steps:
            if refined and not isinstance(step, Linear):
                self._refine(boxes, sources[0])
            low, high = _joined(boxes, sources)
            if isinstance(step, Kinked):
                boxes.append((step(low), step(high)))
            elif isinstance(step, Greatest):
                boxes.append((low[:, step.windows].max(1), high[:, step.windows].max(1)))
            else:
                slack = self._rounding * step.rounds
                centre = step.times((low + high) / 2) + step.offset
                radius = step.times_sizes((high - low) / 2 + slack * np.maximum(-low, high))
                radius += slack * abs(step.offset)
                boxes.append((centre - radius, centre + radius))
        return boxes

    def _refine(self, boxes: list[Box], place: int) -> None:
        units, (step, sources) = boxes[place][0].size, self._steps[place - 1]
        if (
            place
            and isinstance(step, Linear)
            and step.rounds
            and sources != [0]
            and units <= MOST_REFINED_UNITS
        ):
            ends = [
                [self._greatest(boxes, place, sign * picks, True) for sign in (-1, 1)]
                for start in range(0, units, _FUNCTIONS_AT_ONCE)
                for picks in [np.eye(min(_FUNCTIONS_AT_ONCE, units - start), units, start)]
            ]
            below, above = np.concatenate(ends, axis=1)
            boxes[place] = -below[None], above[None]

    def _greatest(
        self,
        boxes: list[Box],
        place: int,
        functions: np.ndarray,
        adaptive: bool,
        steps: float = np.inf,
    ) -> np.ndarray:
        """The most that linear functions of a node reach, by the best of so many steps back."""
        pending, constant, best = {place: functions}, 0.0, np.inf
        while True:
            reached = [
                np.maximum(a * boxes[i][0], a * boxes[i][1]).sum(1) for i, a in pending.items()
            ]
            best = np.minimum(best, constant + sum(reached))
            if not (place := max(pending)) or (steps := steps - 1) < 0:
                return np.asarray(best)
            step, sources = self._steps[place - 1]
            carried, more = self._back(step, pending.pop(place), *_joined(boxes, sources), adaptive)
            constant = constant + more.sum(1)
            for source, part in zip(sources, np.split(carried, len(sources), 1), strict=True):
                pending[source] = pending.get(source, 0) + part

    def _back(
        self, step: Step, a: np.ndarray, low: np.ndarray, high: np.ndarray, adaptive: bool
    ) -> Box:
        """Coefficients on a step's input, and a constant's terms, to bound `a` on its output."""
        rising, falling = np.maximum(a, 0), np.minimum(a, 0)
        if isinstance(step, Linear):
            terms = step.times_sizes(np.maximum(-low, high)) + abs(step.offset)
            return step.times_transpose(a), a * step.offset + abs(
                a
            ) * terms * self._rounding * step.rounds
        if isinstance(step, Greatest):
            scatter = _picker(step.windows.ravel(), low.shape[1])
            low, high = low[:, step.windows], high[:, step.windows]
            floor = low.max(1, keepdims=True)
            shares = (high - floor + 1e-20) * (high >= floor)
            shares /= shares.sum(1, keepdims=True)
            gap = (high - shares * (high - low)).max(1) - (shares * low).sum(1)
            return (a[:, None] * shares).reshape(len(a), -1) @ scatter, rising * gap
        width = np.maximum(high - low, 1e-300)
        upper = lower = (step(high) - step(low)) / width
        if step.ceiling == np.inf:
            above = np.clip(high, 0, width) / width
            lower = step.leak + (1 - step.leak) * np.clip(
                8 * above - (3.5 if adaptive else 7), 0, 1
            )
        points = np.array([low, high, np.clip(0, low, high), np.clip(step.ceiling, low, high)])
        lift, drop = (step(points) - upper * points).max(0), (step(points) - lower * points).min(0)
        return rising * upper + falling * lower, rising * lift + falling * drop


def _joined(boxes: list[Box], sources: list[int]) -> Box:
    if len(sources) == 1:
        return boxes[sources[0]]
    low, high = (np.hstack([boxes[source][end] for source in sources]) for end in (0, 1))
    return low, high


def _activation(layer: Any) -> list[Step]:
    name = activation_of(layer)
    return (
        [] if name in ("linear", *HEADS) else [Kinked(ceiling={"relu": np.inf, "relu6": 6}[name])]
    )


def _steps_of(layer: Any, shape: tuple[int, ...], inputs: int) -> list[Step]:
    kind, size = type(layer).__name__, math.prod(shape)

    def value(name: str, otherwise: float = 0.0) -> np.ndarray:
        found = getattr(layer, name, None)
        return np.asarray(otherwise if found is None else found).astype(np.float64)

    if kind in ("Dense", "Conv2D"):
        spots = np.arange(size // shape[-1])[:, None] if kind == "Dense" else _windows(layer, shape)
        return [_convolution(spots, shape, value("kernel"), value("bias"))]
    if kind in ("BatchNormalization", "Normalization", "Rescaling"):
        if kind == "BatchNormalization":
            scale = value("gamma", 1) / np.sqrt(value("moving_variance") + layer.epsilon)
            offset = value("beta") - scale * value("moving_mean")
        elif kind == "Normalization":
            scale = 1 / np.maximum(np.sqrt(value("variance")), 1e-7)
            offset = -scale * value("mean")
        else:
            scale, offset = value("scale"), value("offset")
        scale, offset = (np.broadcast_to(part, (1, *shape)).ravel() for part in (scale, offset))
        return [Linear(scale.__mul__, abs(scale).__mul__, scale.__mul__, offset)]
    if kind in ("ReLU", "LeakyReLU"):
        leak = value("negative_slope", getattr(layer, "alpha", 0.0))
        return [Kinked(float(leak), float(value("max_value", np.inf)))]
    if "Pooling" in kind:
        spots = np.arange(size // shape[-1])[None] if "Global" in kind else _windows(layer, shape)
        if "Max" in kind:
            # An overhanging window lists its nearest pixel again, as the prover's does.
            windows = _without_overhang(spots, layer)[..., None] * shape[-1] + np.arange(shape[-1])
            return [Greatest(windows.transpose(1, 0, 2).reshape(spots.shape[1], -1))]
        shares = sparse.kron(sparse.diags(1 / (spots >= 0).sum(1)), np.ones(spots.shape[1]))
        mean = shares @ _picker(spots.ravel(), size // shape[-1])
        return [_by_matrix(sparse.kron(mean, sparse.eye(shape[-1])))]
    if kind == "Add":
        return [_by_matrix(sparse.hstack([sparse.eye(size)] * inputs))]
    if kind in ("Permute", "ZeroPadding2D", "Cropping2D"):
        moved = layer.call(tf.reshape(tf.range(1, size + 1), (1, *shape)))
        return [_by_matrix(_picker(np.ravel(moved) - 1, size))._replace(rounds=False)]
    if kind in ("Flatten", "Reshape", "Activation", "Identity", "Dropout", "SpatialDropout2D"):
        return []
    raise NotImplementedError(kind)


def _windows(layer: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The pixels [outputs, size] that TensorFlow gives each window; −1 is padding."""
    size = getattr(layer, "kernel_size", None) or layer.pool_size
    numbered = np.arange(1, shape[0] * shape[1] + 1).reshape(1, *shape[:2], 1)
    settings = size, layer.strides, getattr(layer, "dilation_rate", (1, 1))
    patches = tf.image.extract_patches(
        numbered, *([1, *pair, 1] for pair in settings), layer.padding.upper()
    )
    return patches.numpy().reshape(-1, math.prod(size)) - 1


def _without_overhang(spots: np.ndarray, layer: Any) -> np.ndarray:
    if (spots >= 0).all():
        return spots
    grids = spots.reshape(-1, *layer.pool_size)
    inside = [grid[(grid >= 0).any(1)][:, (grid >= 0).any(0)] for grid in grids]
    starts = [np.argwhere(grid >= 0)[0] for grid in grids]
    return np.array(
        [
            np.pad(
                part, np.stack([start, np.subtract(layer.pool_size, start + part.shape)], 1), "edge"
            ).ravel()
            for part, start in zip(inside, starts, strict=True)
        ]
    )


def _picker(places: np.ndarray, size: int) -> sparse.csr_array:
    """The matrix whose rows each pick one place; a row of −1 picks nothing."""
    rows = np.flatnonzero(places >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, places[rows])), (len(places), size))


def _by_matrix(matrix: Any) -> Linear:
    """For a sparse matrix with no entry below zero."""
    matrix = sparse.csr_array(matrix)
    return Linear(lambda x: x @ matrix.T, lambda x: x @ matrix.T, lambda a: a @ matrix)


def _convolution(
    spots: np.ndarray, shape: tuple[int, ...], kernel: np.ndarray, bias: np.ndarray
) -> Linear:
    channels, filters = shape[-1], kernel.shape[-1]
    matrix, scatter = kernel.reshape(-1, filters), _picker(spots.ravel(), math.prod(shape[:-1])).T

    def times(weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        def product(x: np.ndarray) -> np.ndarray:
            pixels = np.hstack([x, np.zeros((len(x), channels))]).reshape(len(x), -1, channels)
            return (pixels.take(spots, axis=1).reshape(-1, len(weights)) @ weights).reshape(
                len(x), -1
            )

        return product

    def times_transpose(a: np.ndarray) -> np.ndarray:
        patches = (a.reshape(-1, filters) @ matrix.T).reshape(len(a), -1, channels)
        pixels = scatter @ patches.swapaxes(0, 1).reshape(spots.size, -1)
        return pixels.reshape(-1, len(a), channels).swapaxes(0, 1).reshape(len(a), -1)

    offset = np.broadcast_to(bias, (len(spots), filters)).ravel()
    return Linear(times(matrix), times(abs(matrix)), times_transpose, offset)
