"""Upper bounds on a network's margins, over a box of inputs: by intervals, and by linear bounds."""

import math
from typing import NamedTuple

import keras
import tensorflow as tf

from tf_crobust.bounds import rules
from tf_crobust.bounds.layers import Call, UnsupportedError, activation_of, calls_of
from tf_crobust.bounds.operations import Affine, Interval, Maximum, Mode, Rectifier

# Each unit of a refined layer costs two passes back through the network.
MOST_REFINED_UNITS = 4096
_UNITS_AT_ONCE = 64
# What may end a network.
HEADS = ("softmax", "log_softmax", "sigmoid")
# In float32 two sigmoids can tie while their logits differ, but not if the logits differ by 0.005
# within ±8. So they are proved as logits that are clipped to that reach, and scaled down until the
# slack on a margin stands for that difference.
SIGMOID_REACH, SIGMOID_SCALE = 8.0, 1e-3


class _Node(NamedTuple):
    operation: rules.Operation | None
    sources: tuple[int, ...]
    bounds: Interval


class Propagation:
    """The intervals at every point of a network, for a batch of boxes [N, ...].

    Margins are each wrong logit less the true one, so a bound below zero is a proof.

    Args:
        refined: tighten the intervals before each ReLU and maximum by linear bounds, which is
            CROWN in full (Zhang et al., 2018).
    """

    def __init__(
        self, calls: list[Call], inputs: Interval, mode: Mode, refined: bool = False
    ) -> None:
        self._mode, self._refined = mode, refined
        self.nodes = [_Node(None, (), inputs)]
        self.refined_units = 0
        places = [0]
        for call in calls[:-1]:
            places.append(self._add_call(call, tuple(places[source] for source in call.sources)))
        self._add_head(calls[-1], tuple(places[source] for source in calls[-1].sources))

    def interval_margins(self, labels: tf.Tensor) -> tf.Tensor:
        """[N, classes]. The entry at the label means nothing, and is 0 but for rounding."""
        classes = tf.range(self.num_classes) + tf.zeros_like(labels)[:, None]
        coefficients, constant = self._margin_functions(labels, classes)
        low, high = self._features
        centres, radii = (low + high)[..., None] / 2, (high - low)[..., None] / 2
        return (coefficients @ centres + abs(coefficients) @ radii)[..., 0] + constant

    def linear_margins(self, labels: tf.Tensor, rivals: tf.Tensor) -> tf.Tensor:
        """[N, S], for the S `rivals` of each row. It is never above the interval bound."""
        coefficients, constant = self._margin_functions(labels, rivals)
        return self._greatest(self._feature_place, coefficients) + constant

    def _add_call(self, call: Call, sources: tuple[int, ...], activated: bool = True) -> int:
        layer, inputs = call.layer, self.nodes[sources[0]].bounds
        if any(self.nodes[other].bounds.low.shape[1:] != inputs.low.shape[1:] for other in sources):
            raise UnsupportedError(f"its layer {layer.name} adds tensors of different shapes")
        operations = rules.operations_of(layer, tuple(inputs.low.shape[1:]))
        follows_batch = isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        if self._mode.training and follows_batch:
            operations = [rules.batch_norm_in_training(layer, inputs)]
        activation = rules.activation_operations(layer) if activated else ()
        return self._add_operations([*operations, *activation], sources)

    def _add_operations(self, operations: list[rules.Operation], sources: tuple[int, ...]) -> int:
        for operation in operations:
            if isinstance(operation, Rectifier | Maximum):
                self._refine(sources[0])
            bounds = operation.forward(self._mode, *(self.nodes[i].bounds for i in sources))
            self.nodes.append(_Node(operation, sources, bounds))
            sources = (len(self.nodes) - 1,)
        return sources[0]

    def _add_head(self, call: Call, sources: tuple[int, ...]) -> None:
        """A last dense layer is folded into the margins, which keeps what its outputs share."""
        layer, activated = call.layer, activation_of(call.layer) not in ("linear", *HEADS)
        is_dense, is_sigmoid = (
            isinstance(layer, keras.layers.Dense),
            activation_of(layer) == "sigmoid",
        )
        if is_dense and not activated and not (is_sigmoid and layer.units > 1):
            place, kernel = sources[0], rules.weight(layer.kernel)
            bias = rules.weight(layer.bias) if layer.use_bias else tf.zeros(kernel.shape[1])
        else:
            place = self._add_call(call, sources, activated)
            outputs = self.nodes[place].bounds.low.shape[-1]
            kernel, bias = tf.eye(outputs), tf.zeros(outputs)
            if is_sigmoid and outputs > 1:
                lift = Affine(tf.identity, tf.identity, SIGMOID_REACH)
                place = self._add_operations([lift, Rectifier(0.0, 2 * SIGMOID_REACH)], (place,))
                kernel *= SIGMOID_SCALE
        if self.nodes[place].bounds.low.shape.rank != 2:
            raise UnsupportedError("it does not end in a score per class")
        if kernel.shape[1] == 1:
            kernel, bias = tf.pad(kernel, [[0, 0], [1, 0]]), tf.pad(bias, [[1, 0]])
        self.num_classes, self._feature_place = kernel.shape[1], place
        self._rows, self._bias = tf.transpose(kernel), bias
        self._features = Interval(*(tf.cast(side, tf.float32) for side in self.nodes[place].bounds))

    def _margin_functions(self, labels: tf.Tensor, rivals: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def against_label(values: tf.Tensor) -> tf.Tensor:
            return tf.gather(values, rivals) - tf.gather(values, labels)[:, None]

        constant = against_label(self._bias)
        if self._mode.rounding:
            terms = tf.matmul(self._features.size, abs(self._rows), transpose_b=True)
            error = self._mode.rounding * (terms + abs(self._bias))
            constant += tf.gather(error, rivals, batch_dims=1)
            constant += tf.gather(error, labels[:, None], batch_dims=1)
        return against_label(self._rows), constant

    def _greatest(self, place: int, coefficients: tf.Tensor) -> tf.Tensor:
        """Carries linear functions of a node back to the input, and keeps the best bound met."""
        pending, constant = {place: coefficients}, 0.0
        best = self.nodes[place].bounds.greatest(coefficients)
        while (place := max(pending)) > 0:
            operation, sources, _ = self.nodes[place]
            assert operation is not None
            inputs = [self.nodes[source].bounds for source in sources]
            parts, more = operation.backward(self._mode, pending.pop(place), *inputs)
            constant += more
            for source, part in zip(sources, parts, strict=True):
                pending[source] = pending[source] + part if source in pending else part
            if isinstance(operation, Affine) or max(pending) == 0:
                reached = [self.nodes[i].bounds.greatest(part) for i, part in pending.items()]
                best = tf.minimum(best, constant + tf.add_n(reached))
        return best

    def _refine(self, place: int) -> None:
        node = self.nodes[place]
        rows, *shape = node.bounds.low.shape
        units = math.prod(shape)
        if not isinstance(node.operation, Affine | rules.Sum) or node.sources == (0,):
            return
        if units > MOST_REFINED_UNITS:
            return
        self.refined_units += units
        if not self._refined:
            return

        def both_ends(chosen: tf.Tensor) -> tf.Tensor:
            picks = tf.reshape(tf.one_hot(chosen, units), [1, -1, *shape])
            signed = tf.repeat(tf.concat([-picks, picks], axis=1), rows, axis=0)
            signed = tf.ensure_shape(signed, [rows, 2 * _UNITS_AT_ONCE, *shape])
            return tf.reshape(self._greatest(place, signed), [rows, 2, _UNITS_AT_ONCE])

        padded = tf.range(math.ceil(units / _UNITS_AT_ONCE) * _UNITS_AT_ONCE)
        chunks = tf.reshape(padded, [-1, _UNITS_AT_ONCE])
        ends = tf.map_fn(both_ends, chunks, fn_output_signature=tf.float32, parallel_iterations=1)
        ends = tf.reshape(tf.transpose(ends, [2, 1, 0, 3]), [2, rows, -1])[..., :units]
        below, above = tf.unstack(tf.reshape(ends, [2, rows, *shape]))
        self.nodes[place] = node._replace(bounds=Interval(-below, tf.maximum(above, -below)))


def read_network(network: keras.Model) -> list[Call]:
    """The network's layer calls, less a last one that only turns logits into probabilities.

    Several sigmoids do more than that, as they can tie, and so they stay.
    """
    calls = calls_of(network, rules.RULES)
    if calls and activation_of(calls[-1].layer) in HEADS and not _ends_in_sigmoids(calls):
        last = calls[-1]
        if isinstance(last.layer, keras.layers.Softmax | keras.layers.Activation):
            calls = calls[: last.sources[0]]
            if calls and activation_of(calls[-1].layer) in HEADS:
                raise UnsupportedError("it ends in two softmaxes or sigmoids")
    if not calls:
        raise UnsupportedError("it has no layers")
    for call in calls[: -1 if activation_of(calls[-1].layer) in HEADS else None]:
        rules.activation_operations(call.layer)
    return calls


def _ends_in_sigmoids(calls: list[Call]) -> bool:
    """Whether the last call is a sigmoid, and may have more outputs than one."""
    before = calls[calls[-1].sources[0] - 1].layer
    is_single = isinstance(before, keras.layers.Dense) and before.units == 1
    return activation_of(calls[-1].layer) == "sigmoid" and not is_single
