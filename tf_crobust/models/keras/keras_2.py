"""Models of Keras 2: what their files may hold, and the same network in Keras 3."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust.errors import UserError, first_line
from tf_crobust.models.outputs import agree
from tf_crobust.runtime import compat

# The ops that `preprocess_input` and plain arithmetic leave in a model, as Keras 3 spells them.
_OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("math.add", "__operators__.add"), lambda x, y, **_: x + y),
    "math.subtract": lambda x, y, **_: x - y,
    "math.multiply": lambda x, y, **_: x * y,
    "math.truediv": lambda x, y, **_: x / y,
    "nn.bias_add": lambda value, bias, **_: value + np.float32(bias),
    "__operators__.getitem": lambda tensor, slice_spec, **_: tensor[*map(_index, slice_spec)],
}
# These only compute, too. Before TensorFlow 2.4, a file named the ops of its graph.
_OTHER_OPS = (
    *("cast", "clip_by_value", "concat", "image.resize", "math.reduce_mean", "nn.relu", "nn.relu6"),
    *("nn.softmax", "reshape", "AddV2", "BiasAdd", "Mul", "RealDiv", "StridedSlice", "Sub"),
)
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_HOMES = "layers initializers regularizers constraints optimizers losses metrics"
_STRUCTURE = "Functional|Model|Sequential|Policy|TensorShape|__(tuple|ellipsis|numpy|tensor)__"
# These run code, or read another file.
_UNSAFE = ("Lambda", "IntegerLookup", "StringLookup", "TextVectorization")
# A trial input has this side where any will do, and values that pass each activation's bends.
_TRIAL_SIDE, _TRIAL_SPREAD = 32, 4.0


def refuse_code(entry: dict[str, Any], library: Any) -> None:
    """Passes only stock classes and harmless ops, as Keras 2 calls whatever a file names."""
    kind, config = entry["class_name"], entry.get("config")
    if kind in _OP_LAYERS and config:
        kind = config["node_def"]["op"] if kind == "TensorFlowOpLayer" else config["function"]
        is_stock = kind in (*_OPS, *_OTHER_OPS)
    else:
        found = [vars(getattr(library, home)).get(kind) for home in _HOMES.split()]
        is_stock = any(map(inspect.isclass, found)) or bool(re.fullmatch(_STRUCTURE, kind))
    is_of_keras = re.match(r"(tf_)?keras(\.|$)", entry.get("module") or "keras")
    is_renamed = entry.get("registered_name") not in (None, entry["class_name"])
    if kind in _UNSAFE or is_renamed or not (is_stock and is_of_keras):
        raise ValueError(f"its {kind} would run code that is not known to be harmless")


def in_keras_3(model: Any) -> keras.Model:
    """A `tf_keras` model built again, with each layer checked against the one that it replaces."""
    if type(model).__name__ not in ("Functional", "Sequential") or not model.inputs:
        raise UserError(f"Keras 3 cannot rebuild {model.name}, as it is no plain graph of layers")
    tensors = {id(t): keras.Input(batch_shape=t.shape, dtype=t.dtype.name) for t in model.inputs}
    inputs, twins = list(tensors.values()), dict[Any, Any]()
    for node in (nodes := compat.nodes_in_order(model)):
        old = node.layer
        try:
            new = twins[old] = twins.get(old) or _twin(old)
            outputs = tf.nest.flatten(_called(new, node, tensors))
            if not isinstance(new, keras.Model):
                _copy_and_compare(old, new, node)
        except UserError:
            raise
        except Exception as error:
            cause = f"{old.name} ({first_line(error)})"
            raise UserError(f"Keras 3 has no equal of the Keras 2 layer {cause}") from error
        tensors.update(zip(map(id, tf.nest.flatten(node.outputs)), outputs, strict=True))
    if type(model).__name__ == "Sequential" and len(twins) == len(nodes):
        return keras.Sequential([*inputs, *twins.values()], name=model.name)
    outputs = tf.nest.map_structure(lambda tensor: tensors[id(tensor)], model._nested_outputs)
    return keras.Model(inputs[0] if len(inputs) == 1 else inputs, outputs, name=model.name)


def _twin(old: Any) -> Any:
    if hasattr(old, "layers"):
        return in_keras_3(old)
    if hasattr(old, "symbol"):
        return _OPS[old.symbol]
    kind, config = getattr(keras.layers, type(old).__name__), old.get_config()
    config |= {"negative_slope": config["alpha"]} if kind is keras.layers.LeakyReLU else {}
    config |= {"axis": old.axis[0]} if kind is keras.layers.BatchNormalization else {}
    config |= {"function": old.function} if kind is keras.layers.Lambda else {}
    known = {key: config[key] for key in inspect.signature(kind).parameters if key in config}
    known |= {"name": old.name.replace("/", "_"), "dtype": old.dtype_policy.name}
    new = kind(**known) if kind is keras.layers.Lambda else kind.from_config(known)
    new.trainable = old.trainable
    return new


def _index(part: Any) -> Any:
    return slice(part["start"], part["stop"], part["step"]) if isinstance(part, dict) else part


def _called(layer: Any, node: Any, values: dict[int, Any], **defaults: Any) -> Any:
    given = node.call_args, node.call_kwargs
    arguments, keywords = tf.nest.map_structure(lambda part: values.get(id(part), part), given)
    return layer(*arguments, **defaults | keywords)


def _copy_and_compare(old: Any, new: Any, node: Any) -> None:
    """Some names, such as `hard_sigmoid`, mean another function in Keras 3."""
    if old.weights:
        new.set_weights(old.get_weights())
        getattr(new, "finalize_state", lambda: None)()  # `Normalization` keeps a copy of them.
    draws, trial = np.random.default_rng(0), {}
    for tensor in node.keras_inputs:
        shape = [1, *(side or _TRIAL_SIDE for side in tensor.shape[1:])]
        trial[id(tensor)] = tf.constant(draws.normal(0, _TRIAL_SPREAD, shape), tf.float32)
    mode = {"training": False} if old._expects_training_arg else {}
    with compat.in_float32(old), compat.in_float32(new if hasattr(new, "weights") else old):
        theirs, ours = (np.asarray(_called(layer, node, trial, **mode)) for layer in (old, new))
    if not agree(theirs, ours):
        raise ValueError("its namesake gives other values")
