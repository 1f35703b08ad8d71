"""3 × 3 convolutions by Winograd's F(4 × 4, 3 × 3), as in Lavin and Gray, 2016.

A tile of 16 outputs takes 36 products for each pair of channels, in place of 144. On small, wide
maps that makes a CPU's float32 passes two to three times as fast. oneDNN has no such kernel.
"""

import math

import numpy as np
import tensorflow as tf

from tf_crobust.runtime import hardware

_TILE, _POINTS = 4, 6
_NODES = np.array([0.0, 1, -1, 2, -2])  # Where the polynomials are compared, besides infinity.
# Below this many channels, moving the values costs more than the products that it saves.
_FEWEST_CHANNELS = 32


def _evaluation(coefficients: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the nodes and at infinity."""
    return np.vstack([np.vander(_NODES, coefficients, increasing=True), np.eye(coefficients)[-1]])


# A correlation is the transpose of a product of polynomials, which is one of their values.
_OF_KERNEL, _OF_OUTPUTS = _evaluation(3), _evaluation(_TILE).T
_OF_INPUTS = np.linalg.inv(_evaluation(_POINTS)).T


def is_quicker(images: tf.Tensor, kernel_shape: tf.TensorShape, same: bool) -> bool:
    """Whether it takes half of the direct method's products or fewer, on a CPU in float32."""
    image_shape = images.shape
    if images.dtype != tf.float32 or hardware.has_accelerator():
        return False
    if not image_shape[1:].is_fully_defined() or kernel_shape[:2] != (3, 3):
        return False
    height, width = (side if same else side - 2 for side in image_shape[1:3])
    before, after = kernel_shape[2:]
    rows, columns = (_POINTS * math.ceil(side / _TILE) for side in (height, width))
    products = rows * (columns * before * after + width * (height + columns) * (before + after))
    is_wide = min(before, after) >= _FEWEST_CHANNELS and before == image_shape[3]
    return is_wide and products < 9 * height * width * before * after / 2


def transformed(kernel: tf.Tensor) -> tf.Tensor:
    """A kernel [3, 3, C, D] in the form that `convolve` takes."""
    both_axes = np.kron(_OF_KERNEL, _OF_KERNEL).astype(np.float32)
    values = tf.matmul(both_axes, tf.reshape(kernel, [9, -1]))
    return tf.reshape(values, [_POINTS, 1, _POINTS, *kernel.shape[2:]])


def convolve(images: tf.Tensor, kernel: tf.Tensor, same: bool) -> tf.Tensor:
    """`tf.nn.conv2d` at a stride of 1, padded or not, by a `transformed` kernel."""
    _, height, width, channels = images.shape
    (spread_rows, join_rows), (spread_columns, join_columns) = (
        _along(side, same) for side in (height, width)
    )
    rows, columns = len(spread_rows), len(spread_columns)
    # With the pixels as the slowest axes, each stage is one product of large matrices.
    values = tf.matmul(spread_rows, tf.reshape(tf.transpose(images, [1, 2, 0, 3]), [height, -1]))
    values = tf.matmul(spread_columns, tf.reshape(values, [rows, width, -1]))
    values = tf.matmul(
        tf.reshape(values, [_POINTS, rows // _POINTS, _POINTS, -1, channels]), kernel
    )
    values = tf.matmul(join_columns, tf.reshape(values, [rows, columns, -1]))
    values = tf.matmul(join_rows, tf.reshape(values, [rows, -1]))
    shape = [len(join_rows), len(join_columns), images.shape[0] or -1, kernel.shape[-1]]
    return tf.transpose(tf.reshape(values, shape), [2, 0, 1, 3])


def _along(side: int, same: bool) -> tuple[np.ndarray, np.ndarray]:
    """The matrices from one axis's pixels to its tiles' points, and from those to its outputs."""
    outputs = side if same else side - 2
    tiles = math.ceil(outputs / _TILE)
    spread, join = (
        np.zeros((_POINTS, tiles, _TILE * tiles + 2)),
        np.zeros((_TILE * tiles, _POINTS, tiles)),
    )
    for tile in range(tiles):
        spread[:, tile, _TILE * tile :][:, :_POINTS] = _OF_INPUTS
        join[_TILE * tile :][:_TILE, :, tile] = _OF_OUTPUTS
    spread, join = spread[..., int(same) :][..., :side], join[:outputs]
    return spread.reshape(-1, side).astype(np.float32), join.reshape(outputs, -1).astype(np.float32)
