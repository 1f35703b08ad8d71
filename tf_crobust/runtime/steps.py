"""The parts of a gradient step, shared by training and evaluation."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crobust.runtime import hardware
from tf_crobust.runtime.gpu_gradients import fused_gradients
from tf_crobust.runtime.thin_convolution import tiled_gradients

# Far above float16's underflow, with room to grow 256-fold before it overflows.
_LOSS_SCALE = 256.0


def per_row(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Shapes one value per example so that it broadcasts over `like`."""
    return tf.reshape(values, [-1] + [1] * (like.shape.rank - 1))


def choose(condition: tf.Tensor, chosen: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """For each example, its row of one tensor or of the other."""
    # This older op copies whole rows, where `tf.where` would first broadcast the condition.
    return tf.raw_ops.Select(condition=condition, x=chosen, y=otherwise)


def slope_of(loss_of: Callable[[tf.Tensor], tf.Tensor], logits: tf.Tensor) -> tf.Tensor:
    """A loss's slope in the logits, scaled so that each example's largest entry is the same.

    Steps use only its direction. The scaling prevents underflow in float16 and near zero loss.
    """
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(logits)
        loss = loss_of(logits)
    slope = tape.gradient(loss, logits)
    return tf.math.divide_no_nan(slope, tf.reduce_max(abs(slope), -1, True)) * _LOSS_SCALE


def vjp(
    logits_of: Callable[..., tf.Tensor],
    slope_at: Callable[[tf.Tensor], tf.Tensor],
    inputs: Sequence[tf.Tensor],
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The logits, and their vector-Jacobian product for each input. A missing gradient is zero."""
    if tf.executing_eagerly():
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            logits = logits_of(*inputs)
        gradients = tape.gradient(logits, list(inputs), slope_at(logits))
    else:  # A tape would ignore the faster gradients.
        with fused_gradients() if hardware.wants_xla() else tiled_gradients():
            logits = logits_of(*inputs)
        gradients = tf.gradients(logits, list(inputs), slope_at(logits))
    # A Python callback with no gradient gives a scalar zero.
    return logits, [
        tf.broadcast_to(0.0 if gradient is None else gradient, tf.shape(source))
        for source, gradient in zip(inputs, gradients, strict=True)
    ]


def without_nan(gradient: tf.Tensor) -> tf.Tensor:
    """The gradient with zero for NaN."""
    return tf.where(tf.math.is_nan(gradient), tf.zeros_like(gradient), gradient)


def scaled_gradients(
    logits_of: Callable[..., tf.Tensor],
    loss_of: Callable[[tf.Tensor], tf.Tensor],
    inputs: Sequence[tf.Tensor],
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The logits, and the loss's gradients up to a positive factor per example, with no NaN."""
    logits, gradients = vjp(logits_of, lambda logits: slope_of(loss_of, logits), inputs)
    return logits, list(map(without_nan, gradients))


def in_own_graph(function: Callable[[tf.Tensor], Any], points: tf.Tensor) -> Any:
    """Keeps a pass with max pooling out of the graph of the loop that calls it.

    Within a loop, TensorFlow often gives its gradient a CPU kernel five times slower than oneDNN's.
    """
    if tf.executing_eagerly() or hardware.has_accelerator():
        return function(points)
    traced = tf.function(function, autograph=False).get_concrete_function(points)
    if all(op.type != "MaxPoolGrad" for op in traced.graph.get_operations()):
        return traced(points)  # Inlined, which saves a millisecond a step.
    apart = tf.function(traced, autograph=False, experimental_attributes={"_noinline": True})
    return apart.get_concrete_function(points)(points)
