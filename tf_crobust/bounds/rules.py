"""One rule for each kind of Keras layer, which spells it as operations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.bounds.layers import UnsupportedError, activation_of
from tf_crobust.bounds.operations import (
    Affine,
    Interval,
    Maximum,
    Rearrangement,
    Rectifier,
    Sum,
)

Operation = Affine | Rearrangement | Sum | Rectifier | Maximum
_ACTIVATIONS = {"linear": [], "relu": [Rectifier()], "relu6": [Rectifier(ceiling=6.0)]}


def operations_of(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    """What a layer does before its activation, to one example of that shape."""
    return RULES[type(layer).__name__](layer, shape)


def activation_operations(layer: Any) -> list[Rectifier]:
    """What a layer's activation does. One without a rule is refused."""
    name = activation_of(layer)
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation of its layer {layer.name} ({name}) has no rule")
    return _ACTIVATIONS[name]


def batch_norm_in_training(layer: Any, bounds: Interval) -> Affine:
    """Normalises by the statistics of the intervals' ends, and keeps their averages."""
    # Both ends count, or a batch of one would have no variance, and its intervals would explode.
    ends = tf.cast(tf.stack(bounds), tf.float32)
    mean, variance = tf.nn.moments(ends, list(range(ends.shape.rank - 1)))
    for average, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        average.assign(layer.momentum * weight(average) + (1 - layer.momentum) * value)
    return _normalising(layer, mean, variance)


def weight(variable: Any) -> tf.Tensor:
    """A layer's variable as a float32 tensor."""
    return tf.cast(tf.convert_to_tensor(variable), tf.float32)


def _weighted(product: Callable[..., tf.Tensor], kernel: tf.Tensor, offset: Any) -> Affine:
    return Affine(
        lambda values: product(values, tf.cast(kernel, values.dtype)),
        lambda values: product(values, tf.cast(abs(kernel), values.dtype)),
        offset,
    )


def _bias(layer: Any) -> tf.Tensor | float:
    return weight(layer.bias) if layer.use_bias else 0.0


def _dense(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    kernel = weight(layer.kernel)
    # One input to each unit needs no sum, and a matrix product would be slow at it.
    return [_weighted(tf.multiply if kernel.shape[0] == 1 else tf.matmul, kernel, _bias(layer))]


def _convolution(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    if layer.groups != 1:
        raise UnsupportedError(f"its layer {layer.name} is a grouped convolution")

    def product(values: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        strides, dilations = list(layer.strides), list(layer.dilation_rate)
        return tf.nn.conv2d(values, kernel, strides, layer.padding.upper(), dilations=dilations)

    return [_weighted(product, weight(layer.kernel), _bias(layer))]


def _normalising(layer: Any, mean: tf.Tensor, variance: tf.Tensor) -> Affine:
    scale = tf.math.rsqrt(variance + layer.epsilon) * (weight(layer.gamma) if layer.scale else 1.0)
    offset = (weight(layer.beta) if layer.center else 0.0) - mean * scale
    return _weighted(tf.multiply, scale, offset)


def _batch_norm(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    if np.ravel(layer.axis).tolist() not in ([-1], [len(shape)]):
        raise UnsupportedError(f"its layer {layer.name} does not normalise the last axis")
    return [_normalising(layer, weight(layer.moving_mean), weight(layer.moving_variance))]


def _rescaling(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    return [_weighted(tf.multiply, weight(layer.scale), weight(layer.offset))]


def _normalization(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    if layer.invert:
        raise UnsupportedError(f"its layer {layer.name} is an inverted normalization")
    scale = 1 / tf.maximum(tf.sqrt(weight(layer.variance)), 1e-7)
    return [_weighted(tf.multiply, scale, -weight(layer.mean) * scale)]


def _relu(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    if layer.threshold:
        raise UnsupportedError(f"its layer {layer.name} is a ReLU with a threshold")
    ceiling = None if layer.max_value is None else float(layer.max_value)
    return [Rectifier(float(layer.negative_slope), ceiling)]


def _leaky_relu(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    leak = float(layer.negative_slope if hasattr(layer, "negative_slope") else layer.alpha)
    if leak < 0:
        raise UnsupportedError(f"its layer {layer.name} has a negative slope")
    return [Rectifier(leak)]


def _pooling(pool: Callable[..., tf.Tensor], layer: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda values: pool(values, layer.pool_size, layer.strides, layer.padding.upper())


def _average_pooling(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    pool = _pooling(tf.nn.avg_pool2d, layer)
    return [Affine(pool, pool)]


def _max_pooling(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    def along(axis: int) -> np.ndarray:
        length, size, stride = shape[axis], layer.pool_size[axis], layer.strides[axis]
        count = -(-(length if layer.padding == "same" else length - size + 1) // stride)
        padding = max(0, (count - 1) * stride + size - length) // 2
        # Where a window overhangs, it lists a pixel twice, which changes no maximum.
        return (stride * np.arange(count)[:, None] - padding + np.arange(size)).clip(0, length - 1)

    windows = along(0)[:, None, :, None] * shape[1] + along(1)[:, None]
    return [Maximum(_pooling(tf.nn.max_pool2d, layer), windows.reshape(*windows.shape[:2], -1))]


def _global_average_pooling(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    def pool(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(values, [1, 2], layer.keepdims)

    return [Affine(pool, pool)]


def _global_max_pooling(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    everywhere = np.arange(shape[0] * shape[1])
    return [Maximum(lambda values: tf.reduce_max(values, [1, 2], layer.keepdims), everywhere)]


def _reshaping(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    target = np.empty(shape, bool).reshape(getattr(layer, "target_shape", -1)).shape
    return [Rearrangement(lambda values: tf.reshape(values, [-1, *target]))]


def _permuting(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    return [Rearrangement(lambda values: tf.transpose(values, [0, *layer.dims]))]


def _padding(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    return [Rearrangement(lambda values: tf.pad(values, [(0, 0), *layer.padding, (0, 0)]))]


def _cropping(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    (top, bottom), (left, right) = layer.cropping
    rows, columns = slice(top, shape[0] - bottom), slice(left, shape[1] - right)
    return [Rearrangement(lambda values: values[:, rows, columns])]


def _nothing(layer: Any, shape: tuple[int, ...]) -> list[Operation]:
    return []


RULES: dict[str, Callable[[Any, tuple[int, ...]], list[Operation]]] = {
    "Dense": _dense,
    "Conv2D": _convolution,
    "BatchNormalization": _batch_norm,
    "Rescaling": _rescaling,
    "Normalization": _normalization,
    "ReLU": _relu,
    "LeakyReLU": _leaky_relu,
    "AveragePooling2D": _average_pooling,
    "MaxPooling2D": _max_pooling,
    "GlobalAveragePooling2D": _global_average_pooling,
    "GlobalMaxPooling2D": _global_max_pooling,
    "Flatten": _reshaping,
    "Reshape": _reshaping,
    "Permute": _permuting,
    "ZeroPadding2D": _padding,
    "Cropping2D": _cropping,
    "Add": lambda layer, shape: [Sum()],
    # These are only their activation, or act only in training.
    **dict.fromkeys(("Activation", "Softmax", "Identity", "Dropout", "SpatialDropout2D"), _nothing),
}
