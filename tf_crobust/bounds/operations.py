"""The kinds of operation that layers are made of, and how bounds pass through each.

`forward` carries intervals from the inputs to the output. `backward` takes a linear function of
the output, with coefficients [N, S, ...] for S functions a row, and returns one of the inputs and
a constant [N, S] whose sum is at least as great anywhere within the inputs' intervals.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

Map = Callable[[tf.Tensor], tf.Tensor]
Backward = tuple[list[tf.Tensor], tf.Tensor]
# The share of its terms' summed sizes by which float32 may misplace a sum: 32 roundings' worth.
ROUNDING = 2.0**-19


class Interval(NamedTuple):
    """Elementwise bounds on a tensor."""

    low: tf.Tensor
    high: tf.Tensor

    @property
    def size(self) -> tf.Tensor:
        """The largest absolute value within the bounds."""
        return tf.maximum(-self.low, self.high)

    def greatest(self, coefficients: tf.Tensor) -> tf.Tensor:
        """The most that each linear function reaches within the bounds."""
        return total(
            tf.maximum(coefficients * self.low[:, None], coefficients * self.high[:, None])
        )


class Mode(NamedTuple):
    """How a pass is made.

    Args:
        rounding: the slack for float32, as a share of each sum's terms.
        training: batch norm follows the batch, and updates its averages.
        adaptive: a ReLU's lower line leans the way of its interval, and is otherwise flat.
    """

    rounding: float = ROUNDING
    training: bool = False
    adaptive: bool = False


def total(terms: tf.Tensor) -> tf.Tensor:
    """[N, S, ...] summed to [N, S]."""
    return tf.reduce_sum(terms, list(range(2, terms.shape.rank)))


def transposed(linear: Map, like: tf.Tensor, coefficients: tf.Tensor) -> tf.Tensor:
    """Coefficients on a linear map's output, as coefficients on its input, shaped `like`."""
    rows, functions, *output_shape = coefficients.shape
    inputs = tf.zeros([rows * functions, *like.shape[1:]])
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        outputs = linear(inputs)
    flat = tape.gradient(outputs, inputs, tf.reshape(coefficients, [-1, *output_shape]))
    return tf.reshape(tf.convert_to_tensor(flat), [rows, functions, *like.shape[1:]])


@dataclasses.dataclass(frozen=True)
class Affine:
    """x ↦ linear(x) + offset. `absolute` is `linear` with each weight's size in its place."""

    linear: Map
    absolute: Map
    offset: tf.Tensor | float = 0.0

    def forward(self, mode: Mode, bounds: Interval) -> Interval:
        """The centre goes through the map, and the radius through its absolute form."""
        low, high = bounds
        offset = tf.cast(self.offset, low.dtype)
        radius = (high - low) / 2
        if mode.rounding:
            radius += mode.rounding * bounds.size
        centre, radius = self.linear((low + high) / 2) + offset, self.absolute(radius)
        if mode.rounding:
            radius += mode.rounding * abs(offset)
        return Interval(centre - radius, centre + radius)

    def backward(self, mode: Mode, coefficients: tf.Tensor, bounds: Interval) -> Backward:
        """Exact, but for the slack for rounding."""
        error = mode.rounding * (self.absolute(bounds.size) + abs(self.offset))
        constant = total(coefficients * self.offset + abs(coefficients) * error[:, None])
        return [transposed(self.linear, bounds.low, coefficients)], constant


@dataclasses.dataclass(frozen=True)
class Rearrangement:
    """Moves, pads or crops values, and so rounds nothing."""

    move: Map

    def forward(self, mode: Mode, bounds: Interval) -> Interval:
        """Both ends move alike."""
        return Interval(*map(self.move, bounds))

    def backward(self, mode: Mode, coefficients: tf.Tensor, bounds: Interval) -> Backward:
        """The coefficients move back."""
        moved = transposed(self.move, bounds.low, coefficients)
        return [moved], tf.zeros(coefficients.shape[:2])


@dataclasses.dataclass(frozen=True)
class Sum:
    """Adds tensors of one shape."""

    def forward(self, mode: Mode, *terms: Interval) -> Interval:
        """The ends add up."""
        low, high = (tf.add_n(side) for side in zip(*terms, strict=True))
        if not mode.rounding:
            return Interval(low, high)
        error = mode.rounding * tf.add_n([term.size for term in terms])
        return Interval(low - error, high + error)

    def backward(self, mode: Mode, coefficients: tf.Tensor, *terms: Interval) -> Backward:
        """Each term gets the same coefficients."""
        error = mode.rounding * tf.add_n([term.size for term in terms])
        return [coefficients] * len(terms), total(abs(coefficients) * error[:, None])


@dataclasses.dataclass(frozen=True)
class Rectifier:
    """ReLU, with a slope of `leak` below zero, and flat above `ceiling`."""

    leak: float = 0.0
    ceiling: float | None = None

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        result = tf.nn.relu(values)
        if self.leak:
            result += self.leak * tf.minimum(values, 0)
        return result if self.ceiling is None else tf.minimum(result, self.ceiling)

    def forward(self, mode: Mode, bounds: Interval) -> Interval:
        """It never falls, so the ends stay the ends."""
        return Interval(*map(self, bounds))

    def backward(self, mode: Mode, coefficients: tf.Tensor, bounds: Interval) -> Backward:
        """Any slope is sound, as each line is then moved until it clears the ends and the kinks."""
        low, high = bounds
        upper = lower = tf.math.divide_no_nan(self(high) - self(low), high - low)
        if self.ceiling is None:
            # The slopes vary continuously with the bounds, so that float64 finds the same ones.
            above = tf.clip_by_value(tf.math.divide_no_nan(high, high - low), 0.0, 1.0)
            lean = 8 * above - 3.5 if mode.adaptive else 8 * above - 7
            lower = self.leak + (1 - self.leak) * tf.clip_by_value(lean, 0.0, 1.0)
        kinks = [0.0] if self.ceiling is None else [0.0, self.ceiling]
        points = [low, high, *(tf.minimum(tf.maximum(kink, low), high) for kink in kinks)]
        lift = tf.reduce_max([self(point) - upper * point for point in points], axis=0)
        drop = tf.reduce_min([self(point) - lower * point for point in points], axis=0)
        rising, falling = tf.maximum(coefficients, 0.0), tf.minimum(coefficients, 0.0)
        constant = total(rising * lift[:, None] + falling * drop[:, None])
        return [rising * upper[:, None] + falling * lower[:, None]], constant


@dataclasses.dataclass(frozen=True)
class Maximum:
    """Max pooling. `windows` [..., size] lists the pixels of each window, counted row by row."""

    pool: Map
    windows: np.ndarray

    def forward(self, mode: Mode, bounds: Interval) -> Interval:
        """It never falls, so the ends stay the ends."""
        return Interval(*map(self.pool, bounds))

    def backward(self, mode: Mode, coefficients: tf.Tensor, bounds: Interval) -> Backward:
        """The maximum is at least a blend of its window, and exceeds that by at most a gap."""
        _, height, width, channels = bounds.low.shape

        def gathered(values: tf.Tensor) -> tf.Tensor:
            pixels = tf.reshape(values, [-1, height * width, channels])
            return tf.gather(pixels, self.windows, axis=1)

        low, high = map(gathered, bounds)
        floor = tf.reduce_max(low, axis=-2, keepdims=True)
        shares = tf.where(high >= floor, high - floor + 1e-20, 0.0)
        shares /= tf.reduce_sum(shares, axis=-2, keepdims=True)
        gap = tf.reduce_max(high - shares * (high - low), -2) - tf.reduce_sum(shares * low, -2)
        coefficients = tf.reshape(coefficients, [*coefficients.shape[:2], *gap.shape[1:]])
        spread = coefficients[..., None, :] * shares[:, None]
        constant = total(tf.maximum(coefficients, 0.0) * gap[:, None])
        return [transposed(gathered, bounds.low, spread)], constant
