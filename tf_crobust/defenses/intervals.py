"""Interval bounds through Keras layers, with gradients. They train a network, and prove nothing."""

from typing import Any

import numpy as np
import tensorflow as tf
from keras import layers

from tf_crobust.defenses import layer_calls
from tf_crobust.defenses.layer_calls import Call, activation_of
from tf_crobust.errors import UserError
from tf_crobust.runtime import hardware

# The centre and the half-width of each value.
Box = tuple[tf.Tensor, tf.Tensor]


def margin_bounds(
    calls: list[Call], low: tf.Tensor, high: tf.Tensor, labels: tf.Tensor, training: bool
) -> tf.Tensor:
    """[N, classes]: how far each logit can exceed the true one, for inputs from `low` to `high`.

    For a network that opens with a `CentredWindow`, the inputs are those of the window.
    """
    boxes = [((high + low) / 2, (high - low) / 2)]
    *body, last = calls
    # A last dense layer is folded into the margins, which keeps what its outputs share.
    is_folded = isinstance(last.layer, layers.Dense) and activation_of(last.layer) in (
        "linear",
        *layer_calls.HEADS,
    )
    for layer, sources in body if is_folded else calls:
        boxes.append(_through(layer, [boxes[source] for source in sources], training))
    centre, radius = (
        tf.cast(side, tf.float32) for side in boxes[last.sources[0] if is_folded else -1]
    )
    kernel = _weight(last.layer.kernel) if is_folded else tf.eye(centre.shape[1])
    logits = centre @ kernel + (_bias(last.layer) if is_folded else 0.0)
    if kernel.shape[1] == 1:  # A single score is that of the second class.
        kernel, logits = (tf.pad(columns, [[0, 0], [1, 0]]) for columns in (kernel, logits))
    rows = tf.transpose(kernel)
    if kernel.shape[1] <= 16:  # One product for every pair of classes is quicker than one an image.
        spread = tf.einsum("nf,abf->nab", radius, abs(rows[:, None] - rows))
        spread = tf.gather(spread, labels, batch_dims=1)
    else:
        spread = tf.linalg.matvec(abs(rows - tf.gather(rows, labels)[:, None]), radius)
    return logits - tf.gather(logits, labels[:, None], batch_dims=1) + spread


def _through(layer: Any, inputs: list[Box], training: bool) -> Box:
    dtype, offset = layer.compute_dtype, tf.zeros([])
    centre, radius = inputs[0]
    if isinstance(layer, layers.Add):
        return layer([box[0] for box in inputs]), layer([box[1] for box in inputs])
    if isinstance(layer, layer_calls.AVERAGING):
        return layer(centre), layer(radius)
    if isinstance(layer, layers.ReLU):
        return hardware.compiled(_at_ends)(layer.call, centre, radius, offset, dtype)
    if isinstance(layer, layer_calls.RISING):
        return _at_ends(layer, centre, radius, offset, dtype)
    if isinstance(layer, layer_calls.SCALING):
        scale, shift = _scale_and_offset(layer, centre, radius, training)
        return hardware.compiled(_scaled)(centre, radius, scale, shift, dtype)
    if isinstance(layer, layers.Dense) and layer.kernel.shape[0] == 1:
        # One input to each unit needs no sum, and a matrix product would be slow at it.
        terms = _weight(layer.kernel)[0], _bias(layer), dtype
        centre, radius = hardware.compiled(_scaled)(centre, radius, *terms)
    elif isinstance(layer, layer_calls.WEIGHTED):
        product = layer.convolution_op if isinstance(layer, layers.Conv2D) else tf.matmul
        kernel, offset = tf.cast(_weight(layer.kernel), dtype), _bias(layer)
        centre = product(tf.cast(centre, dtype), kernel)
        radius = product(tf.cast(radius, dtype), abs(kernel))
    if (activation := activation_of(layer)) != "linear":
        rectify = getattr(tf.nn, activation)
        return hardware.compiled(_at_ends)(rectify, centre, radius, offset, dtype)
    return (centre + tf.cast(offset, centre.dtype) if offset.shape.rank else centre), radius


def _at_ends(rising: Any, centre: tf.Tensor, radius: tf.Tensor, offset: Any, dtype: str) -> Box:
    centre, radius = tf.cast(centre, tf.float32) + offset, tf.cast(radius, tf.float32)
    low, high = rising(centre - radius), rising(centre + radius)
    return tf.cast((high + low) / 2, dtype), tf.cast((high - low) / 2, dtype)


def _scaled(centre: tf.Tensor, radius: tf.Tensor, scale: Any, offset: Any, dtype: str) -> Box:
    centre, radius = tf.cast(centre, tf.float32), tf.cast(radius, tf.float32)
    return tf.cast(centre * scale + offset, dtype), tf.cast(radius * abs(scale), dtype)


def _scale_and_offset(
    layer: Any, centre: tf.Tensor, radius: tf.Tensor, training: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    if isinstance(layer, layers.Rescaling):
        return _weight(layer.scale), _weight(layer.offset)
    if isinstance(layer, layers.Normalization):
        scale = 1 / tf.maximum(tf.sqrt(_weight(layer.variance)), 1e-7)
        return scale, -_weight(layer.mean) * scale
    if np.ravel(layer.axis).tolist() not in ([-1], [centre.shape.rank - 1]):
        raise UserError(f"The certified defence needs {layer.name} to normalise the last axis.")
    mean, variance = _weight(layer.moving_mean), _weight(layer.moving_variance)
    if training and layer.trainable:
        # Both ends count, or a batch of one would have no variance, and its bounds would explode.
        ends = tf.cast(tf.stack([centre - radius, centre + radius]), tf.float32)
        mean, variance = tf.nn.moments(ends, list(range(ends.shape.rank - 1)))
        for average, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            average.assign(layer.momentum * _weight(average) + (1 - layer.momentum) * value)
    scale = tf.math.rsqrt(variance + layer.epsilon) * (_weight(layer.gamma) if layer.scale else 1.0)
    return scale, (_weight(layer.beta) if layer.center else 0.0) - mean * scale


def _weight(variable: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(variable), tf.float32)


def _bias(layer: Any) -> tf.Tensor:
    return _weight(layer.bias) if layer.use_bias else tf.zeros([])
