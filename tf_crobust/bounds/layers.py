"""Read a Keras network as a list of layer calls, or refuse it by name."""

from collections.abc import Collection
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_crobust.errors import UserError
from tf_crobust.runtime import compat

_FLOAT32_POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")


class Call(NamedTuple):
    """A layer and where its inputs come from: 0 is the network's input, and i the i-th call."""

    layer: Any
    sources: tuple[int, ...]


class UnsupportedError(UserError):
    """A network that cannot be bounded."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Cannot prove anything of this model: {cause}. Proofs need a Sequential or functional "
            "Keras network of dense, convolution, batch norm, ReLU, pooling, rescaling, reshaping "
            "and add layers, such as interval_cnn. Attacks take any model: leave out --certify."
        )


def calls_of(network: keras.Model, kinds: Collection[str]) -> list[Call]:
    """The calls of a network and of those nested in it. The last one gives the output.

    Args:
        kinds: the names of the stock layers that have a rule.
    """
    calls: list[Call] = []

    def add(layer: Any, sources: tuple[int, ...]) -> int:
        if type(layer) is keras.Sequential:
            for inner in layer.layers:
                sources = (add(inner, sources),)
            return sources[0]
        if isinstance(layer, keras.Model):
            return add_functional(layer, sources)
        _check(layer, kinds)
        calls.append(Call(layer, sources))
        return len(calls)

    def add_functional(model: keras.Model, sources: tuple[int, ...]) -> int:
        inner_calls = compat.layer_calls(model)
        if inner_calls is None:
            raise UnsupportedError(f"{type(model).__name__} is a subclassed model")
        if len(model.inputs) != 1 or len(model.outputs) != 1:
            raise UnsupportedError(f"{model.name} has several inputs or outputs")
        places = {id(model.inputs[0]): sources[0]}
        for layer, inputs, output, keywords in inner_calls:
            if keywords.get("training"):
                raise UnsupportedError(f"{layer.name} is always called with training=True")
            places[id(output)] = add(layer, tuple(places[id(tensor)] for tensor in inputs))
        return places[id(model.outputs[0])]

    return calls[: add(network, (0,))]


def activation_of(layer: Any) -> str:
    """The name of a layer's stock activation; a user's function is never taken for one."""
    if isinstance(layer, keras.layers.Softmax):
        return "softmax"
    function = getattr(layer, "activation", keras.activations.linear)
    name = getattr(function, "__name__", type(function).__name__)
    is_stock = any(getattr(home, name, None) is function for home in (keras.activations, tf.nn))
    return name if is_stock else f"custom {name}"


def _check(layer: Any, kinds: Collection[str]) -> None:
    kind = type(layer).__name__
    # A subclass may compute anything, so only the stock class itself counts.
    if kind not in kinds or type(layer) is not getattr(keras.layers, kind):
        raise UnsupportedError(f"its layer {layer.name} ({kind}) has no rule")
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        raise UnsupportedError(f"its layer {layer.name} is channels-first")
    if layer.dtype_policy.name not in _FLOAT32_POLICIES:
        raise UnsupportedError(f"its layer {layer.name} computes in {layer.dtype_policy.name}")
