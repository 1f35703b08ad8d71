"""Bound a model's worst margin over cells of transforms, in compiled batches of one shape."""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_crobust.bounds import pixels
from tf_crobust.bounds.layers import UnsupportedError
from tf_crobust.bounds.network import Propagation, read_network
from tf_crobust.bounds.operations import Interval, Mode
from tf_crobust.bounds.pixels import PIXEL_SLACK
from tf_crobust.runtime import hardware
from tf_crobust.threat import TransformSpace

# What is left for float32's rounding in a softmax after the logits.
MARGIN_SLACK = 1e-5
BATCH = 64
_LINEAR_BATCH = 32
# A linear bound repeats the intervals, then goes back through the network for each close rival.
_LINEAR_COST = 3


class Method(enum.IntEnum):
    """The ways to bound a cell, from the cheapest to the tightest."""

    INTERVALS = 0
    LINEAR = 1
    REFINED = 2


class Claim(NamedTuple):
    """That the model gives `label` for `image` [H, W, C], within these budgets."""

    image: np.ndarray
    label: int
    space: TransformSpace
    epsilon: float
    fill: float


class Prover:
    """Bounds for one Keras network.

    Args:
        prepare: from pixels in [0, 1] to the network's input. It must rise with each pixel.
    """

    def __init__(
        self,
        network: keras.Model,
        image_shape: tuple[int, ...],
        prepare: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
    ) -> None:
        self._calls, self._prepare, self._shape = read_network(network), prepare, image_shape
        # If the bounds over all images are finite, no narrower bound can overflow.
        widest = self._propagate(tf.zeros([1, *image_shape]), tf.ones([1, *image_shape]), Mode())
        if not all((node.bounds.size.numpy() < 1e30).all() for node in widest.nodes):
            raise UnsupportedError("its weights are not finite, or its intervals overflow")
        self._ranges = tf.function(pixels.pixel_ranges, autograph=False)
        self.num_classes = widest.num_classes
        self._costs = (1, _LINEAR_COST, widest.refined_units + self.num_classes)

    def cost(self, method: Method) -> int:
        """What one cell costs, in cells bounded by intervals."""
        return self._costs[method]

    def margins_at(self, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """[N, classes] at single points, by which the reading of a network can be checked."""
        points = tf.constant(images)
        return self._propagate(points, points, Mode(0)).interval_margins(labels).numpy()

    def pixel_ranges(
        self, claim: Claim, centres: np.ndarray, radii: np.ndarray
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """For up to `BATCH` cells, which are repeated to fill a batch."""
        window = pixels.window_for(radii.max(axis=0), self._shape, claim.space)
        padded = (np.resize(rows, (BATCH, rows.shape[1])) for rows in (centres, radii))
        boxes = (tf.constant(part, tf.float32) for part in (claim.image[None], *padded))
        return self._ranges(*boxes, claim.fill, window, claim.space.families)

    def bound(
        self, method: Method, claim: Claim, centres: np.ndarray, radii: np.ndarray
    ) -> np.ndarray:
        """For up to `BATCH` cells of one size, a bound that proves the claim if it is below 0."""
        count, ranges = len(centres), self.pixel_ranges(claim, centres, radii[None])
        terms = tf.constant(claim.epsilon, tf.float32), tf.constant(claim.label, tf.int32)
        margins = self._by_intervals(*ranges, *terms).numpy()[:count] + MARGIN_SLACK
        margins[:, claim.label] = -np.inf
        if method == Method.LINEAR:
            cells, rivals = np.nonzero(~(margins < 0))
            for start in range(0, len(cells), _LINEAR_BATCH):
                pairs = cells[start : start + _LINEAR_BATCH], rivals[start : start + _LINEAR_BATCH]
                filled = (np.resize(part, _LINEAR_BATCH).astype(np.int32) for part in pairs)
                bounds = self._by_lines(*ranges, *terms, *map(tf.constant, filled)).numpy()
                margins[pairs] = bounds[: len(pairs[0])] + MARGIN_SLACK
        if method == Method.REFINED:
            for cell in range(count):
                margins[cell] = self._refined(*ranges, *terms, tf.constant(cell)) + MARGIN_SLACK
            margins[:, claim.label] = -np.inf
        return np.nan_to_num(margins.max(axis=1), nan=np.inf)

    def _propagate(
        self, low: tf.Tensor, high: tf.Tensor, mode: Mode, refined: bool = False
    ) -> Propagation:
        inputs = Interval(self._prepare(low), self._prepare(high))
        return Propagation(self._calls, inputs, mode, refined)

    @functools.cached_property
    def _by_intervals(self) -> Callable[..., tf.Tensor]:
        def margins(
            low: tf.Tensor, high: tf.Tensor, epsilon: tf.Tensor, label: tf.Tensor
        ) -> tf.Tensor:
            propagation = self._propagate(*_with_noise(low, high, epsilon), Mode())
            return propagation.interval_margins(tf.fill([BATCH], label))

        return tf.function(margins, jit_compile=hardware.wants_xla(), autograph=False)

    @functools.cached_property
    def _by_lines(self) -> Callable[..., tf.Tensor]:
        def margins(*inputs: tf.Tensor) -> tf.Tensor:
            low, high, epsilon, label, cells, rivals = inputs
            box = _with_noise(tf.gather(low, cells), tf.gather(high, cells), epsilon)
            labels = tf.fill([_LINEAR_BATCH], label)
            return self._propagate(*box, Mode()).linear_margins(labels, rivals[:, None])[:, 0]

        return tf.function(margins, jit_compile=hardware.wants_xla(), autograph=False)

    @functools.cached_property
    def _refined(self) -> Callable[..., tf.Tensor]:
        def margins(*inputs: tf.Tensor) -> tf.Tensor:
            low, high, epsilon, label, cell = inputs
            box = _with_noise(low[cell][None], high[cell][None], epsilon)
            propagation = self._propagate(*box, Mode(adaptive=True), refined=True)
            return propagation.linear_margins(label[None], tf.range(self.num_classes)[None])[0]

        return tf.function(margins, jit_compile=hardware.wants_xla(), autograph=False)


def _with_noise(low: tf.Tensor, high: tf.Tensor, epsilon: tf.Tensor) -> Interval:
    reach = epsilon + PIXEL_SLACK
    return Interval(
        tf.maximum(low - reach, -PIXEL_SLACK), tf.minimum(high + reach, 1 + PIXEL_SLACK)
    )
