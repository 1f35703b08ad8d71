"""The parts of a signed-gradient step, shared by training and evaluation."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_crobust.thin_convolution import tiled_gradients

# Far above float16's underflow, with room to grow 256-fold before it overflows.
_LOSS_SCALE = 256.0


def per_row(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Shapes one value per example so that it broadcasts over `like`."""
    return tf.reshape(values, [-1] + [1] * (like.shape.rank - 1))


def choose(condition: tf.Tensor, chosen: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    return tf.where(per_row(condition, chosen), chosen, otherwise)


def project(points: tf.Tensor, centres: tf.Tensor, epsilon: float | tf.Tensor) -> tf.Tensor:
    """Clips to the ε-box around the centres, then to [0, 1]."""
    boxed = tf.minimum(tf.maximum(points, centres - epsilon), centres + epsilon)
    return tf.clip_by_value(boxed, 0.0, 1.0)


def ascent_signs(
    logits_of: Callable[..., tf.Tensor],
    loss_of: Callable[[tf.Tensor], tf.Tensor],
    inputs: Sequence[tf.Tensor],
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The logits at `inputs`, and the sign of the loss's gradient for each input."""
    logits, gradients = scaled_gradients(logits_of, loss_of, inputs)
    return logits, [tf.sign(gradient) for gradient in gradients]


def scaled_gradients(
    logits_of: Callable[..., tf.Tensor],
    loss_of: Callable[[tf.Tensor], tf.Tensor],
    inputs: Sequence[tf.Tensor],
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The logits, and the loss's gradients up to a positive factor per example.

    Each example's loss is scaled so that its largest slope in the logits is the same. A sign is
    blind to that, and no gradient underflows, in float16 or at a loss near zero. A gradient that
    is missing or NaN comes back as zero.
    """
    with tiled_gradients():  # A traced model's gradient is built as the model is called.
        with tf.GradientTape(watch_accessed_variables=False) as network_tape:
            network_tape.watch(inputs)
            logits = logits_of(*inputs)
        with tf.GradientTape(watch_accessed_variables=False) as loss_tape:
            loss_tape.watch(logits)
            loss = loss_of(logits)
        slope = loss_tape.gradient(loss, logits)
        largest = tf.reduce_max(tf.abs(slope), axis=-1, keepdims=True)
        slope = tf.math.divide_no_nan(slope, largest) * _LOSS_SCALE
        gradients = network_tape.gradient(logits, list(inputs), slope)
    # A Python callback with no gradient gives a scalar zero.
    dense = [
        tf.broadcast_to(0.0 if gradient is None else gradient, tf.shape(source))
        for source, gradient in zip(inputs, gradients, strict=True)
    ]
    return logits, [tf.where(tf.math.is_nan(part), tf.zeros_like(part), part) for part in dense]
