"""A quicker input gradient for a CPU's first convolution.

oneDNN fills its vector lanes with channels, so the gradient of a picture's one or three costs as
much as that of sixteen. Here a whole tile of pixels fills the lanes.
"""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.runtime import hardware

_LANES, _MOST_CHANNELS = 16, 4  # AVX-512 holds 16 floats, and a tile needs 2 × 2 pixels of them.
_GRADIENT = "CrobustTiledConv2D"


def tiled_gradients() -> contextlib.AbstractContextManager[Any]:
    """Convolutions that are traced inside get the same `tf.gradients`, up to rounding."""
    if tf.executing_eagerly() or hardware.has_accelerator():
        return contextlib.nullcontext()
    return tf.compat.v1.get_default_graph().gradient_override_map({"Conv2D": _GRADIENT})


def mark(node: tf.compat.v1.NodeDef) -> None:
    """Does for a convolution of a stored graph what `tiled_gradients` does for a new one."""
    if node.op == "Conv2D" and not hardware.has_accelerator():
        node.attr["_gradient_op_type"].s = _GRADIENT.encode()


@tf.RegisterGradient(_GRADIENT)
def _gradients(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor]:
    images, kernel = op.inputs
    names = ("strides", "padding", "explicit_paddings", "data_format", "dilations")
    options = {"out_backprop": upstream, **{name: op.get_attr(name) for name in names}}
    of_images = (
        _tiled_gradient(op, upstream)
        if _is_thin(op)
        else tf.raw_ops.Conv2DBackpropInput(input_sizes=tf.shape(images), filter=kernel, **options)
    )
    # The graph drops this where it goes unused.
    sizes = tf.shape(kernel)
    return [of_images, tf.raw_ops.Conv2DBackpropFilter(input=images, filter_sizes=sizes, **options)]


def _is_thin(op: tf.Operation) -> bool:
    images, kernel = (tensor.shape for tensor in op.inputs)
    return (
        images[1:].is_fully_defined()
        and kernel.is_fully_defined()
        and op.get_attr("data_format") == b"NHWC"
        and op.get_attr("padding") != b"EXPLICIT"
        and set(op.get_attr("dilations")) == {1}
        and len(set(op.get_attr("strides")[1:3])) == 1
        and images[3] == kernel[2] <= _MOST_CHANNELS
    )


class _Axis(NamedTuple):
    """`taps[u, r]` is the kernel's entry that links the u-th output near a tile to its pixel r."""

    taps: np.ndarray
    padding: list[int]
    tiles: int

    @classmethod
    def of(cls, pixels: int, kernel: int, stride: int, tile: int, same: bool) -> "_Axis":
        outputs = math.ceil((pixels if same else pixels - kernel + 1) / stride)
        padded = max(0, (outputs - 1) * stride + kernel - pixels) // 2
        near = np.arange(-((kernel - 1 - padded) // stride), (tile - 1 + padded) // stride + 1)
        taps = np.arange(tile) + padded - stride * near[:, None]
        hop, unlinked = tile // stride, (taps < 0) | (taps >= kernel)
        last = max(outputs - 1, (math.ceil(pixels / tile) - 1) * hop + near[-1])
        padding = [-near[0], last + 1 - outputs]
        return cls(np.where(unlinked, kernel, taps), padding, (last - near[-1]) // hop + 1)


def _tiled_gradient(op: Any, upstream: tf.Tensor) -> tf.Tensor:
    images, kernel = op.inputs
    _, height, width, channels = images.shape
    stride, same = op.get_attr("strides")[1], op.get_attr("padding") == b"SAME"
    hop = max(1, math.isqrt(_LANES // channels) // stride)
    tile = hop * stride
    down = _Axis.of(height, kernel.shape[0], stride, tile, same)
    across = _Axis.of(width, kernel.shape[1], stride, tile, same)
    # Gathers by constant places do the reshuffling: transposes would cost more than the product.
    entries = np.arange(1, 1 + math.prod(kernel.shape), dtype=np.int32).reshape(kernel.shape)
    spread = np.pad(entries, [[0, 1], [0, 1], [0, 0], [0, 0]])[down.taps][:, :, across.taps]
    places = spread.transpose(0, 2, 5, 1, 3, 4)
    weights = tf.gather(
        tf.pad(tf.reshape(kernel, [-1]), [[1, 0]]), places.reshape(*places.shape[:3], -1)
    )
    padding = np.array([[0, 0], down.padding, across.padding, [0, 0]]).tolist()
    tiles = tf.nn.conv2d(upstream, weights, hop, padding)
    rows, columns = down.tiles, across.tiles
    order = np.arange(rows * columns * tile, dtype=np.int32).reshape(rows, columns, tile)
    strips = order.swapaxes(1, 2).reshape(rows * tile, columns)[:height]
    lines = tf.gather(tf.reshape(tiles, [-1, order.size, tile * channels]), strips, axis=1)
    return tf.reshape(lines, [-1, height, columns * tile, channels])[:, :, :width]
