"""Quicker passes through a Keras network within a training step, the same up to rounding."""

import contextlib
import functools
from typing import Any

import keras
import tensorflow as tf

from tf_crobust.runtime import compat, winograd


class QuickPasses:
    """Passes that share the weights as they are when it is made.

    Args:
        folds: fold each batch norm into the convolution before it. That is for inference only.
    """

    def __init__(self, network: keras.Model, folds: bool) -> None:
        layers = [] if tf.executing_eagerly() else compat.all_layers(network)
        # A subclass, or a layer that is quantised or has LoRA, may compute anything.
        self._convolutions = [one for one in layers if _is_plain_convolution(one)]
        self._batch_norms = [one for one in layers if folds and _is_plain_batch_norm(one)]
        # Within a layer's call, mixed precision would round them before they are folded.
        self._weights = {
            id(layer): [tf.convert_to_tensor(weight) for weight in layer.weights]
            for layer in self._convolutions
        } | {id(layer): _gain_and_shift(layer) for layer in self._batch_norms}
        self._graph = tf.compat.v1.get_default_graph()
        self._kernels: dict[tuple[Any, ...], tuple[tf.Tensor, ...]] = {}
        # The convolution and the input behind each output, which is kept so that its id is too.
        self._sources: dict[int, tuple[Any, tf.Tensor, tf.Tensor]] = {}

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Calls of the network that are traced inside are the quicker ones."""
        calls = [(one, functools.partial(self._convolution, one)) for one in self._convolutions]
        calls += [(n, functools.partial(self._batch_norm, n, n.call)) for n in self._batch_norms]
        return compat.replaced_calls(calls)

    def _convolution(self, layer: Any, images: tf.Tensor) -> tf.Tensor:
        result = self._convolved(layer, None, images)
        self._sources[id(result)] = layer, images, result
        return layer.activation(result)

    def _batch_norm(self, layer: Any, usual: Any, values: tf.Tensor, **options: Any) -> tf.Tensor:
        if id(values) not in self._sources or options.get("training"):
            return usual(values, **options)
        # The graph drops the first convolution, unless something else reads it.
        convolution, images, _ = self._sources[id(values)]
        return self._convolved(convolution, layer, images)

    def _convolved(self, layer: Any, batch_norm: Any, images: tf.Tensor) -> tf.Tensor:
        same = layer.padding == "same"
        is_tiled = {*layer.strides, *layer.dilation_rate} == {1} and winograd.is_quicker(
            images, tf.TensorShape(layer.kernel.shape), same
        )
        if (key := (id(layer), id(batch_norm), is_tiled)) not in self._kernels:
            # Made outside the search's loops, they cost once a step.
            with self._graph.as_default():
                kernel, *bias = self._weights[id(layer)]
                if batch_norm is not None:
                    gain, shift = self._weights[id(batch_norm)]
                    kernel, bias = kernel * gain, [sum(bias) * gain + shift]
                parts = winograd.transformed(kernel) if is_tiled else kernel, *bias
                self._kernels[key] = tuple(tf.cast(part, images.dtype) for part in parts)
        kernel, *bias = self._kernels[key]
        if is_tiled:
            result = winograd.convolve(images, kernel, same)
        else:
            result = layer.convolution_op(images, kernel)
        return tf.nn.bias_add(result, *bias) if bias else result


def _is_plain_convolution(layer: Any) -> bool:
    is_stock = type(layer) is keras.layers.Conv2D and layer.data_format == "channels_last"
    return is_stock and layer.groups == 1 and len(layer.weights) == 1 + layer.use_bias


def _is_plain_batch_norm(layer: Any) -> bool:
    is_stock = type(layer) is keras.layers.BatchNormalization and layer.built
    return is_stock and tf.nest.flatten(layer.axis) in ([-1], [3])


def _gain_and_shift(layer: Any) -> list[tf.Tensor]:
    """What a batch norm multiplies each channel by in inference, and then adds."""
    gain = tf.math.rsqrt(tf.convert_to_tensor(layer.moving_variance) + layer.epsilon)
    gain *= tf.convert_to_tensor(layer.gamma) if layer.scale else 1.0
    shift = tf.convert_to_tensor(layer.beta) if layer.center else 0.0
    return [gain, shift - gain * tf.convert_to_tensor(layer.moving_mean)]
