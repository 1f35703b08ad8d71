"""Read a Keras network as a list of layer calls, for training on its interval bounds."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import layers

from tf_crobust.errors import UserError
from tf_crobust.networks import CentredWindow, Logits
from tf_crobust.runtime import compat

WEIGHTED = (layers.Dense, layers.Conv2D)
SCALING = (layers.BatchNormalization, layers.Normalization, layers.Rescaling)
# These never fall as an input rises.
RISING = (layers.ReLU, layers.LeakyReLU, layers.MaxPooling2D, layers.GlobalMaxPooling2D)
# These are linear, with no weight below zero.
AVERAGING = (
    *(layers.AveragePooling2D, layers.GlobalAveragePooling2D, layers.Add, layers.Flatten),
    *(layers.Reshape, layers.Permute, layers.ZeroPadding2D, layers.Cropping2D),
)
# These are only their activation, or act only in ordinary training.
IDLE = (layers.Activation, layers.Identity, layers.Dropout, layers.SpatialDropout2D)
# The bounds are of the logits behind these.
HEADS = ("softmax", "sigmoid")
_ACTIVATIONS = ("linear", "relu", "relu6")


class Call(NamedTuple):
    """A layer and where its inputs come from: 0 is the network's input, and i the i-th call."""

    layer: Any
    sources: tuple[int, ...]


def calls_of(network: keras.Model) -> list[Call]:
    """The calls of a network and of those nested in it. The last one gives the scores."""
    calls: list[Call] = []
    heads: list[Logits] = []

    def add(layer: Any, sources: tuple[int, ...]) -> int:
        if type(layer) is keras.Sequential:
            for inner in layer.layers:
                sources = (add(inner, sources),)
            return sources[0]
        if compat.is_augmentation(layer):
            return sources[0]
        if type(layer) is Logits:
            if layer.output_key is not None or layer.channels_first or layer.background_class:
                raise _refusal("it has several outputs, a background class or its channels first")
            heads.append(layer)
            return add(layer.network, sources)
        if isinstance(layer, keras.Model):
            return add_functional(layer, sources)
        calls.append(Call(layer, sources))
        return len(calls)

    def add_functional(model: keras.Model, sources: tuple[int, ...]) -> int:
        inner_calls = compat.layer_calls(model)
        if inner_calls is None:
            raise _refusal(f"{type(model).__name__} is a subclassed model")
        if len(model.inputs) != 1 or len(model.outputs) != 1:
            raise _refusal(f"{model.name} has several inputs or outputs")
        places = {id(model.inputs[0]): sources[0]}
        for layer, inputs, output, keywords in inner_calls:
            if keywords.get("training"):
                raise _refusal(f"{layer.name} is always called with training=True")
            places[id(output)] = add(layer, tuple(places[id(tensor)] for tensor in inputs))
        return places[id(model.outputs[0])]

    if not (last := add(network, (0,))):
        raise _refusal("it has no layers")
    *body, head = calls[:last]
    if heads and type(head.layer) in (layers.Softmax, layers.Activation):
        *body, head = calls[: head.sources[0]]
    for place, (layer, _) in enumerate([*body, head]):
        if type(layer) is not CentredWindow or place:
            _check(layer, is_head=bool(heads) and layer is head.layer)
    return [*body, head]


def window_of(calls: list[Call]) -> CentredWindow | None:
    """The layer that centres the pixels, if the network opens with one."""
    if not isinstance(calls[0].layer, CentredWindow):
        return None
    if any(0 in call.sources for call in calls[1:]):
        raise _refusal("it reads the pixels beside their centred window")
    return calls[0].layer


def activation_of(layer: Any) -> str:
    """The name of a layer's stock activation; a user's function is never taken for one."""
    function = getattr(layer, "activation", keras.activations.linear)
    name = getattr(function, "__name__", type(function).__name__)
    is_stock = any(getattr(home, name, None) is function for home in (keras.activations, tf.nn))
    return name if is_stock else f"custom {name}"


def _check(layer: Any, is_head: bool) -> None:
    # A subclass may compute anything, so only the stock class itself counts.
    if type(layer) not in (*WEIGHTED, *SCALING, *RISING, *AVERAGING, *IDLE):
        raise _refusal(f"its layer {layer.name} ({type(layer).__name__}) has no rule")
    heads = HEADS if is_head and type(layer) is layers.Dense else ()
    if (activation := activation_of(layer)) not in (*_ACTIVATIONS, *heads):
        raise _refusal(f"the activation of its layer {layer.name} ({activation}) has no rule")
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        raise _refusal(f"its layer {layer.name} is channels-first")
    if getattr(layer, "threshold", 0) or getattr(layer, "invert", False):
        raise _refusal(f"its layer {layer.name} has a threshold or is inverted")


def _refusal(cause: str) -> UserError:
    return UserError(
        f"The certified defence cannot train this network: {cause}. It needs a Sequential or "
        "functional network of dense, convolution, batch norm, ReLU, pooling, rescaling, "
        "reshaping and add layers, such as interval_cnn."
    )
