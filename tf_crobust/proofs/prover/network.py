"""Upper bounds on a program's margins, over a set of inputs: by intervals, and by linear bounds."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.proofs import rounding
from tf_crobust.proofs.program import SIGMOID_LIMIT, SIGMOID_SCALE, Dense, Program, Scale
from tf_crobust.proofs.prover import operations
from tf_crobust.proofs.prover.operations import AffineBounds, Interval

# The units of a layer are refined in groups of this size, which bounds the memory.
_UNITS_AT_ONCE = 64


class Region(NamedTuple):
    """The inputs within `bounds`. For noise in ℓ2, they also lie within `radius` of `centres`."""

    bounds: Interval
    centres: Interval | None = None
    radius: tf.Tensor | None = None


class BoundedNetwork:
    """A program's operations. A last dense layer is folded into the margins.

    Attributes:
        features: the node that the margins are linear functions of.
        refined_units: how many units the refined method tightens.
    """

    def __init__(self, program: Program) -> None:
        self.program, nodes, counts = program, program.nodes, rounding.roundings(program)
        self.operations = {
            place: operations.operation_of(step, nodes[sources[0]].shape, counts[place])
            for place, (step, sources, _) in enumerate(nodes[1:], 1)
        }
        self.refinable = program.refinable()
        self.refined_units = sum(math.prod(nodes[place].shape) for place in self.refinable)
        self.features, classes = len(nodes) - 1, program.num_classes
        head = Dense(np.eye(classes), np.zeros(()), np.zeros(()), 0)
        if isinstance(nodes[-1].step, Dense):
            head, (self.features,) = nodes[-1].step, nodes[-1].sources
        self.rows = tf.constant(head.weights.T, tf.float32)
        self.bias = tf.constant(np.broadcast_to(head.offset, classes), tf.float32)
        self.bias_size = tf.constant(np.broadcast_to(head.offset_size, classes), tf.float32)
        # Its own sums run over the weights of two classes.
        own = 2 * (rounding.terms_of(head.weights) + operations.OWN_ROUNDINGS)
        self.head_share = rounding.worst_share(counts[-1] + own)

    def logits(self, inputs: tf.Tensor) -> tf.Tensor:
        """The model's own logits, with no slack and with none of them clipped."""
        values, clip = [inputs], self.program.sigmoid_clip
        for place, operation in self.operations.items():
            operands = [values[source] for source in self.program.nodes[place].sources]
            values.append(operands[0] if place == clip else operation(*operands))
        return values[-1] / SIGMOID_SCALE - SIGMOID_LIMIT if clip else values[-1]


class Propagation:
    """The intervals at every node of a network, for a batch of boxes [N, ...].

    Margins are each wrong score less the true one, so a bound below zero is a proof.

    Args:
        inputs: if they lie in a ball, the first weights act on it by their dual norm.
        refined: tighten the intervals before each ReLU and maximum by linear bounds, which is
            CROWN in full (Zhang et al., 2018).
    """

    def __init__(self, network: BoundedNetwork, inputs: Region, refined: bool = False) -> None:
        self._network, self._inputs, self._refined = network, inputs, refined
        self.bounds, centres = [inputs.bounds], inputs.centres
        # For a node that is still pixelwise: its bounds without the noise, and each squared gain.
        self._noiseless = {0: (centres, tf.ones_like(centres.low[:1]))} if centres else {}
        for place in range(1, network.features + 1):
            operation, sources = network.operations[place], network.program.nodes[place].sources
            self.bounds.append(operation.forward(*(self.bounds[source] for source in sources)))
            if sources[0] in self._noiseless:
                self._tighten_by_norm(place)
            if refined and place in network.refinable:
                self._refine(place)

    def interval_margins(self, label: tf.Tensor) -> tf.Tensor:
        """[N, classes]. The entry at the label means nothing."""
        network, (low, high) = self._network, self.bounds[self._network.features]
        rows = network.rows - tf.gather(network.rows, label)
        centres = tf.matmul((low + high) / 2, rows, transpose_b=True)
        radii = tf.matmul((high - low) / 2, abs(rows), transpose_b=True)
        errors = self._errors()
        errors += tf.gather(errors, label, axis=1)[:, None]
        return centres + radii + (network.bias - tf.gather(network.bias, label)) + errors

    def linear_margins(self, label: tf.Tensor, rivals: tf.Tensor) -> tf.Tensor:
        """[N, S], for the S `rivals` of each row."""
        network, errors = self._network, self._errors()
        rows = tf.gather(network.rows, rivals) - tf.gather(network.rows, label)
        constant = tf.gather(network.bias, rivals) - tf.gather(network.bias, label)
        errors += tf.gather(errors, label, axis=1)[:, None]
        constant += tf.gather(errors, rivals, batch_dims=1)
        return self._back_substitute(network.features, rows) + constant

    def _errors(self) -> tf.Tensor:
        """[N, classes]: the slack of each score."""
        network = self._network
        terms = tf.matmul(self.bounds[network.features].size, abs(network.rows), transpose_b=True)
        return network.head_share * (terms + network.bias_size)

    def _back_substitute(self, place: int, coefficients: tf.Tensor) -> tf.Tensor:
        """Carries linear functions of a node back to the input, and keeps the best bound met."""
        pending, constant = {place: coefficients}, tf.zeros([], tf.float64)
        best = self.bounds[place].greatest(coefficients)
        while (place := max(pending)) > 0:
            operation = self._network.operations[place]
            sources = self._network.program.nodes[place].sources
            adaptive = [self._refined] * isinstance(operation, operations.RectifierBounds)
            inputs = [self.bounds[source] for source in sources]
            parts, more = operation.backward(pending.pop(place), *inputs, *adaptive)
            constant += more
            for source, part in zip(sources, parts, strict=True):
                pending[source] = pending[source] + part if source in pending else part
            if isinstance(operation, AffineBounds) or max(pending) == 0:
                reached = [self.bounds[i].greatest(part) for i, part in pending.items()]
                best = tf.minimum(best, constant + tf.add_n(reached))
        if centres := self._inputs.centres:
            length = tf.sqrt(operations.total(tf.square(tf.cast(pending[0], tf.float64))))
            noise = tf.cast(self._inputs.radius, tf.float64) * length
            best = tf.minimum(best, constant + centres.greatest(pending[0]) + noise)
        return tf.cast(best + 2 * rounding.UNIT * abs(best), tf.float32)

    def _tighten_by_norm(self, place: int) -> None:
        step, (source, *_), _ = self._network.program.nodes[place]
        operation, (centres, gains) = self._network.operations[place], self._noiseless[source]
        if isinstance(operation, operations.RearrangementBounds) and operation.copies == 1:
            self._noiseless[place] = operation.forward(centres), operation(gains)
        if not isinstance(operation, AffineBounds):
            return
        # The model rounds the noisy values, which are larger than the noiseless ones.
        error = operation.share * operation.absolute(self.bounds[source].size)
        low, high = operation.forward(centres)
        centres, gains = Interval(low - error, high + error), operation.squared(gains)
        if isinstance(step, Scale):
            self._noiseless[place] = centres, gains * (1 + operation.share)
            return
        noise = self._inputs.radius * tf.sqrt(gains + rounding.TINY) * (1 + operation.share)
        low, high = self.bounds[place]
        low, high = tf.maximum(low, centres.low - noise), tf.minimum(high, centres.high + noise)
        self.bounds[place] = Interval(low, high)

    def _refine(self, place: int) -> None:
        rows, *shape = self.bounds[place].low.shape
        units = math.prod(shape)

        def both_ends(chosen: tf.Tensor) -> tf.Tensor:
            picks = tf.reshape(tf.one_hot(chosen, units), [1, -1, *shape])
            signed = tf.repeat(tf.concat([-picks, picks], axis=1), rows, axis=0)
            signed = tf.ensure_shape(signed, [rows, 2 * _UNITS_AT_ONCE, *shape])
            return tf.reshape(self._back_substitute(place, signed), [rows, 2, _UNITS_AT_ONCE])

        padded = tf.range(math.ceil(units / _UNITS_AT_ONCE) * _UNITS_AT_ONCE)
        chunks = tf.reshape(padded, [-1, _UNITS_AT_ONCE])
        ends = tf.map_fn(both_ends, chunks, fn_output_signature=tf.float32, parallel_iterations=1)
        ends = tf.reshape(tf.transpose(ends, [2, 1, 0, 3]), [2, rows, -1])[..., :units]
        below, above = tf.unstack(tf.reshape(ends, [2, rows, *shape]))
        self.bounds[place] = Interval(-below, tf.maximum(above, -below))
