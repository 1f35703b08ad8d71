"""How bounds pass through each kind of step. Calling one of these classes runs the step itself.

`forward` carries intervals from the inputs to the output. `backward` takes a linear function of
the output, with coefficients [N, S, ...] for S functions a row, and returns one of the inputs and
a float64 constant [N, S] whose sum is at least as great anywhere within the inputs' intervals.

Both leave room for the worst rounding of the model, and for that of their own float32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.proofs import program
from tf_crobust.proofs.program import ADAPTIVE_RAMP, FLAT_RAMP, RAMP_GAIN
from tf_crobust.proofs.rounding import TINY, terms_of, worst_share

Map = Callable[[tf.Tensor], tf.Tensor]
Backward = tuple[list[tf.Tensor], tf.Tensor]
# More than any operation here rounds a term, outside its long sums.
OWN_ROUNDINGS = 8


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
        ends = tf.maximum(coefficients * self.low[:, None], coefficients * self.high[:, None])
        return total(ends + worst_share(OWN_ROUNDINGS) * abs(coefficients) * self.size[:, None])


def total(terms: tf.Tensor) -> tf.Tensor:
    """[N, S, ...] summed to [N, S], in float64 so that the length of the sum does not matter."""
    return tf.reduce_sum(tf.cast(terms, tf.float64), list(range(2, terms.shape.rank)))


def transposed(linear: Map, like: tf.Tensor, coefficients: tf.Tensor) -> tf.Tensor:
    """Coefficients on a linear map's output, as coefficients on its input, shaped `like`."""
    rows, functions, *output_shape = coefficients.shape
    inputs = tf.zeros([rows * functions, *like.shape[1:]])
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        outputs = linear(inputs)
    flat = tape.gradient(outputs, inputs, tf.reshape(coefficients, [-1, *output_shape]))
    return tf.reshape(tf.convert_to_tensor(flat), [rows, functions, *like.shape[1:]])


def operation_of(step: Any, shape: program.Shape, roundings: int) -> Any:
    """The bounds of a step whose input has that shape, and whose terms are rounded so often."""
    if isinstance(step, program.Rearrangement):
        return RearrangementBounds(step.places, math.prod(shape))
    if isinstance(step, program.Sum):
        return SumBounds(roundings)
    if isinstance(step, program.Rectifier):
        return RectifierBounds(step, roundings)
    if isinstance(step, program.Pooling) and step.is_max:
        return MaxPoolBounds(step, shape)
    return AffineBounds(step, roundings)


class AffineBounds:
    """A scale, a dense layer, a convolution or a mean.

    Attributes:
        share: the slack, as a share of the sizes of a sum's terms.
    """

    def __init__(self, step: program.Weighted | program.Pooling, roundings: int) -> None:
        self._step, self._weights = step, None
        self.offset: Any = 0.0
        self.offset_size: Any = TINY
        readers = math.prod(getattr(step, "size", ()))
        if isinstance(step, program.Weighted):
            self._weights = [tf.constant(w, tf.float32) for w in (step.weights, abs(step.weights))]
            self.offset = np.array(step.offset, np.float32)
            self.offset_size = np.array(step.offset_size + TINY, np.float32)
        if isinstance(step, program.Dense | program.Convolution):
            readers = terms_of(step.weights.swapaxes(-1, -2))
        self.share = worst_share(2 * roundings + OWN_ROUNDINGS)
        self._share_back = worst_share(roundings + readers + 2 * OWN_ROUNDINGS)

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        return self.linear(values) + self.offset

    def linear(self, values: tf.Tensor) -> tf.Tensor:
        """The step without its offset."""
        return self._product(values, self._weights and self._weights[0])

    def absolute(self, values: tf.Tensor) -> tf.Tensor:
        """As `linear`, with each weight's size in its place."""
        return self._product(values, self._weights and self._weights[1])

    def squared(self, values: tf.Tensor) -> tf.Tensor:
        """As `linear`, with each weight's square in its place; or more than that, for a mean."""
        return self._product(values, self._weights and tf.square(self._weights[0]))

    def forward(self, bounds: Interval) -> Interval:
        """The centre goes through the map, and the radius through its absolute form."""
        radius = (bounds.high - bounds.low) / 2 + (self.share * bounds.size + TINY)
        centre = self((bounds.low + bounds.high) / 2)
        radius = self.absolute(radius) + (self.share * self.offset_size + TINY)
        return Interval(centre - radius, centre + radius)

    def backward(self, coefficients: tf.Tensor, bounds: Interval) -> Backward:
        """Exact, but for the slack for rounding."""
        error = self._share_back * (self.absolute(bounds.size) + self.offset_size)
        constant = total(coefficients * self.offset + abs(coefficients) * error[:, None])
        return [transposed(self.linear, bounds.low, coefficients)], constant

    def _product(self, values: tf.Tensor, weights: Any) -> tf.Tensor:
        step = self._step
        if isinstance(step, program.Pooling):
            padded = tf.pad(values, [(0, 0), *step.padding, (0, 0)])
            return tf.nn.avg_pool2d(padded, step.size, step.strides, "VALID")
        if isinstance(step, program.Convolution):
            padding = np.array([(0, 0), *step.padding, (0, 0)])
            ends = padding.tolist() if padding.any() else "VALID"
            return tf.nn.conv2d(values, weights, step.strides, ends)
        if isinstance(step, program.Scale):
            return values * weights
        # One input to each unit needs no sum, and a matrix product would be slow at it.
        return values * weights[0] if weights.shape[0] == 1 else tf.matmul(values, weights)


class RearrangementBounds:
    """Moves values, and so rounds nothing.

    Attributes:
        copies: the most places that one value goes to.
    """

    def __init__(self, places: np.ndarray, inputs: int) -> None:
        self._places, self._inputs = np.where(places < 0, inputs, places), inputs
        self._is_reshape = np.array_equal(places.ravel(), np.arange(inputs))
        self.copies = int(np.bincount(places[places >= 0]).max(initial=1))

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        if self._is_reshape:
            return tf.reshape(values, [-1, *self._places.shape])
        flat = tf.pad(tf.reshape(values, [-1, self._inputs]), [(0, 0), (0, 1)])
        return tf.gather(flat, self._places, axis=1)

    def forward(self, bounds: Interval) -> Interval:
        """Both ends move alike."""
        return Interval(*map(self, bounds))

    def backward(self, coefficients: tf.Tensor, bounds: Interval) -> Backward:
        """The coefficients move back."""
        error = worst_share(self.copies + OWN_ROUNDINGS) * self(bounds.size)
        constant = total(abs(coefficients) * error[:, None])
        return [transposed(self, bounds.low, coefficients)], constant


class SumBounds:
    """Adds tensors of one shape."""

    def __init__(self, roundings: int) -> None:
        self._share = worst_share(2 * roundings + OWN_ROUNDINGS)

    def __call__(self, *terms: tf.Tensor) -> tf.Tensor:
        return tf.add_n(terms)

    def forward(self, *terms: Interval) -> Interval:
        """The ends add up."""
        low, high = (tf.add_n(side) for side in zip(*terms, strict=True))
        return Interval(low - self._error(terms), high + self._error(terms))

    def backward(self, coefficients: tf.Tensor, *terms: Interval) -> Backward:
        """Each term gets the same coefficients."""
        return [coefficients] * len(terms), total(abs(coefficients) * self._error(terms)[:, None])

    def _error(self, terms: tuple[Interval, ...]) -> tf.Tensor:
        return self._share * tf.add_n([term.size for term in terms]) + TINY


class RectifierBounds:
    """ReLU, with a slope of `leak` below zero, and flat above `ceiling`."""

    def __init__(self, step: program.Rectifier, roundings: int) -> None:
        (self._leak, self._ceiling), self._roundings = step, roundings

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        result = tf.nn.relu(values)
        if self._leak:
            result += self._leak * tf.minimum(values, 0)
        return result if self._ceiling == np.inf else tf.minimum(result, self._ceiling)

    def forward(self, bounds: Interval) -> Interval:
        """The step is monotone, so it maps each end of the interval."""
        low, high = map(self, bounds)
        if not self._leak:
            return Interval(low, high)
        error = self._error(bounds)
        return Interval(low - error, high + error)

    def backward(
        self, coefficients: tf.Tensor, bounds: Interval, adaptive: bool = False
    ) -> Backward:
        """Any slope is sound, as each line is then moved until it clears the ends and the kinks.

        If `adaptive`, the lower line leans the way of the interval. Otherwise it is mostly flat.
        """
        low, high = bounds
        upper = lower = tf.math.divide_no_nan(self(high) - self(low), high - low)
        if self._ceiling == np.inf:
            above = tf.clip_by_value(tf.math.divide_no_nan(high, high - low), 0.0, 1.0)
            lean = RAMP_GAIN * above - (ADAPTIVE_RAMP if adaptive else FLAT_RAMP)
            lower = self._leak + (1 - self._leak) * tf.clip_by_value(lean, 0.0, 1.0)
        kinks = [0.0] if self._ceiling == np.inf else [0.0, self._ceiling]
        points = [low, high, *(tf.minimum(tf.maximum(kink, low), high) for kink in kinks)]
        lift = functools.reduce(tf.maximum, [self(point) - upper * point for point in points])
        drop = functools.reduce(tf.minimum, [self(point) - lower * point for point in points])
        rising, falling = tf.maximum(coefficients, 0.0), tf.minimum(coefficients, 0.0)
        error = self._error(bounds) if self._leak else tf.where(high > 0, self._error(bounds), 0.0)
        constant = total(rising * (lift + error)[:, None] + falling * (drop - error)[:, None])
        return [rising * upper[:, None] + falling * lower[:, None]], constant

    def _error(self, bounds: Interval) -> tf.Tensor:
        share = worst_share(self._roundings + 2 * OWN_ROUNDINGS) * max(1, self._leak)
        return share * bounds.size + TINY


class MaxPoolBounds:
    """Max pooling."""

    def __init__(self, step: program.Pooling, shape: program.Shape) -> None:
        def along(axis: int) -> np.ndarray:
            size, (before, after) = step.size[axis], step.padding[axis]
            starts = np.arange(-before, shape[axis] + after - size + 1, step.strides[axis])
            # Where a window overhangs, it lists a pixel twice, which changes no maximum.
            return (starts[:, None] + np.arange(size)).clip(0, shape[axis] - 1)

        windows = along(0)[:, None, :, None] * shape[1] + along(1)[:, None]
        self._step, self._windows = step, windows.reshape(*windows.shape[:2], -1)

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        _, size, strides, padding = self._step
        if np.any(padding):
            values = tf.pad(values, [(0, 0), *padding, (0, 0)], constant_values=-np.inf)
        return tf.nn.max_pool2d(values, size, strides, "VALID")

    def forward(self, bounds: Interval) -> Interval:
        """The step is monotone, so it maps each end of the interval."""
        return Interval(*map(self, bounds))

    def backward(self, coefficients: tf.Tensor, bounds: Interval) -> Backward:
        """The maximum is at least a blend of its window, and exceeds that by at most a gap."""
        _, height, width, channels = bounds.low.shape

        def gathered(values: tf.Tensor) -> tf.Tensor:
            pixels = tf.reshape(values, [-1, height * width, channels])
            return tf.gather(pixels, self._windows, axis=1)

        low, high = map(gathered, bounds)
        floor = tf.reduce_max(low, axis=-2, keepdims=True)
        shares = tf.where(high >= floor, high - floor + 1e-20, 0.0)
        shares /= tf.reduce_sum(shares, axis=-2, keepdims=True)
        gap = tf.reduce_max(high - shares * (high - low), -2) - tf.reduce_sum(shares * low, -2)
        share = worst_share(4 * self._windows.shape[-1] + 2 * OWN_ROUNDINGS)
        error = share * tf.reduce_max(Interval(low, high).size, axis=-2)
        spread = coefficients[..., None, :] * shares[:, None]
        terms = tf.maximum(coefficients, 0.0) * gap[:, None] + abs(coefficients) * error[:, None]
        return [transposed(gathered, bounds.low, spread)], total(terms)
