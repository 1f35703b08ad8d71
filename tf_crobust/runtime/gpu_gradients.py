"""Quicker input gradients for small networks under XLA on a GPU.

XLA turns max pooling's gradient into a scatter, and cuDNN is slow to find that of a grey picture.
Here both become ops that XLA fuses with their neighbours.
"""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

_GRADIENTS = {"Conv2D": "CrobustFusedConv2D", "MaxPool": "CrobustFusedMaxPool"}
# The taps of a kernel are padded to this many, which tensor cores take whole.
_TAPS = 16


def fused_gradients() -> contextlib.AbstractContextManager[Any]:
    """Ops that are traced inside get the same `tf.gradients`, up to rounding."""
    return tf.compat.v1.get_default_graph().gradient_override_map(_GRADIENTS)


def _is_plain(op: tf.Operation) -> bool:
    is_known = op.inputs[0].shape[1:].is_fully_defined()
    return is_known and (op.get_attr("data_format"), op.get_attr("padding")) == (b"NHWC", b"VALID")


def _options(op: tf.Operation, *more: str) -> dict[str, Any]:
    names = ("strides", "padding", "explicit_paddings", "data_format", *more)
    return {name: op.get_attr(name) for name in names}


@tf.RegisterGradient(_GRADIENTS["MaxPool"])
def _of_max_pooling(op: tf.Operation, upstream: tf.Tensor) -> tf.Tensor:
    [values], [maxima], options = op.inputs, op.outputs, _options(op, "ksize")
    halves = _is_plain(op) and options["ksize"] == options["strides"] == [1, 2, 2, 1]
    if not halves or values.shape[1] % 2 or values.shape[2] % 2:
        return tf.raw_ops.MaxPoolGrad(
            orig_input=values, orig_output=maxima, grad=upstream, **options
        )
    _, height, width, channels = maxima.shape
    windows = tf.reshape(values, [-1, 2, width, 2, channels])
    maxima, upstream = (tf.reshape(part, [-1, width, channels]) for part in (maxima, upstream))
    # Among equal values the first takes the whole gradient, as in TensorFlow's own op.
    first = tf.constant(3)
    for place in (2, 1, 0):
        first = tf.where(tf.equal(windows[:, place // 2, :, place % 2], maxima), place, first)
    is_first = tf.equal(first[:, None, :, None], np.arange(4, dtype=np.int32).reshape(2, 1, 2, 1))
    slopes = tf.where(is_first, upstream[:, None, :, None], tf.zeros((), upstream.dtype))
    return tf.reshape(slopes, [-1, 2 * height, 2 * width, channels])


@tf.RegisterGradient(_GRADIENTS["Conv2D"])
def _of_convolution(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor]:
    (images, kernel), options = op.inputs, {"out_backprop": upstream, **_options(op, "dilations")}
    is_grey = _is_plain(op) and images.shape[3] == 1 and kernel.shape.is_fully_defined()
    is_dense = {*options["strides"], *options["dilations"]} == {1}
    if is_grey and is_dense and kernel.shape[0] * kernel.shape[1] <= _TAPS:
        of_images = _sum_over_taps(kernel, upstream, *op.outputs[0].shape[1:3])
    else:
        sizes = tf.shape(images)
        of_images = tf.raw_ops.Conv2DBackpropInput(input_sizes=sizes, filter=kernel, **options)
    # The graph drops this where it goes unused.
    sizes = tf.shape(kernel)
    return [of_images, tf.raw_ops.Conv2DBackpropFilter(input=images, filter_sizes=sizes, **options)]


def _sum_over_taps(kernel: tf.Tensor, upstream: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """One product gives each tap's part of the gradient. The parts are then shifted and added."""
    rows, columns, _, filters = kernel.shape
    taps = tf.pad(tf.reshape(kernel, [-1, filters]), [[0, _TAPS - rows * columns], [0, 0]])
    parts = tf.matmul(taps, tf.reshape(upstream, [-1, filters]), transpose_b=True)
    wide = tf.float32 if parts.dtype.size < 4 else parts.dtype
    parts = tf.reshape(tf.cast(parts, wide), [_TAPS, -1, height, width, 1])
    shifted = [
        tf.pad(part, [[0, 0], [row, rows - 1 - row], [column, columns - 1 - column], [0, 0]])
        for part, (row, column) in zip(tf.unstack(parts), np.ndindex(rows, columns), strict=False)
    ]
    return tf.cast(tf.add_n(shifted), upstream.dtype)
