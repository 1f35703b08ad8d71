"""The rules for a frozen TensorFlow graph, which is what a Keras model or a SavedModel runs."""

import inspect
import re
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from tf_crobust.models.keras import graphs
from tf_crobust.networks import window
from tf_crobust.proofs.program import Pair, Pooling, Program, UnsupportedError
from tf_crobust.proofs.readers import shared
from tf_crobust.proofs.readers.builder import NO_PADDING, Builder, NoRuleError, Value
from tf_crobust.proofs.readers.shared import TO_FIRST, TO_LAST, Attributes, constant

_PASSING = ("Identity", "IdentityN", "EnsureShape", "StopGradient", "Snapshot", "CheckNumerics")
_RESHAPING = ("Reshape", "Squeeze", "ExpandDims")
_MOVING = (
    "ResizeNearestNeighbor",
    *(*_RESHAPING, "Transpose", "Pad", "MirrorPad", "StridedSlice", "Slice", "ReverseV2"),
    *("GatherV2", "Tile", "BroadcastTo", "DepthToSpace", "SpaceToDepth", "Split", "Unpack"),
)
_JOINING = ("ConcatV2", "Pack")
_CONVOLVING = ("Conv2D", "DepthwiseConv2dNative")
_ARITHMETIC = {"Add": "add", "AddV2": "add", "Sub": "sub", "Mul": "mul", "RealDiv": "div"}
_ARITHMETIC |= {"Maximum": "max", "Minimum": "min"}
_HEADS = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid", "Log": "log"}
# Floats that do not depend on the pixels may come from these too. None holds a sum of any order.
_ON_CONSTANTS = ("Const", "Cast", "Fill", "Neg", "Sqrt", "Rsqrt", "Reciprocal", "Square", "Abs")
_WINDOW = re.compile(rf"{window.OP_NAME}_([^_/]+)_(\d+)_[_\d]*$")


class _Dilated(NamedTuple):
    """TensorFlow dilates a convolution by moving pixels into the batch, and then back."""

    value: Value
    gaps: Pair
    padding: Any


def program_of(flat: Any, batch: int) -> Program:
    """The program of the whole graph, or of all that follows a `CentredWindow` on its pixels."""
    source, layer = _window_in(flat)
    builder = Builder(tuple(source.shape[1:]), batch)
    return builder.finished(read(builder, source, flat.outputs[0]), layer)


def read(builder: Builder, source: tf.Tensor, output: tf.Tensor) -> Any:
    """What `output` is, if `source` holds the builder's pixels."""
    return _outputs(builder, {source.name: builder.pixels}, [output])[0]


def _outputs(builder: Builder, values: dict[str, Any], outputs: list[tf.Tensor]) -> list[Any]:
    """The outputs of a graph, some of whose tensors have these values."""
    needed, operations = {tensor.name for tensor in outputs}, []
    for op in reversed(outputs[0].graph.get_operations()):
        if any(tensor.name in needed and tensor.name not in values for tensor in op.outputs):
            needed.update(tensor.name for tensor in op.inputs)
            operations.append(op)
    for op in reversed(operations):
        inputs = shared.operands(values, (tensor.name for tensor in op.inputs))
        with shared.applying_rule(op.type, op.name, _attributes(op)) as given:
            results = _results(builder, op, given, inputs)
        values.update(zip((tensor.name for tensor in op.outputs), results, strict=False))
    return shared.operands(values, (tensor.name for tensor in outputs))


def _attributes(op: tf.Operation) -> Attributes:
    """All but the types, as the pixels are float32 until a cast, which is refused."""
    declared, stored = [a for a in op.op_def.attr if "type" not in a.type], op.node_def.attr
    given = {a.name: op.get_attr(a.name) for a in declared}
    defaults = {a.name: given[a.name] for a in declared if stored[a.name] == a.default_value}
    return Attributes(given, defaults)


def _called(builder: Builder, op: tf.Operation, given: Attributes, inputs: list[Any]) -> list[Any]:
    """Freezing leaves a function whole if XLA is to compile it."""
    given.ignore("config_proto")
    with op.graph.as_default():
        definition = op.graph._get_function(given.get("f").name).cached_definition
        body = function_def_to_graph(definition, input_shapes=[t.shape for t in op.inputs])
    values = {tensor.name: value for tensor, value in zip(body.inputs, inputs, strict=True)}
    return _outputs(builder, values, body.outputs)


def _results(builder: Builder, op: tf.Operation, given: Attributes, inputs: list[Any]) -> list[Any]:
    kind, first = op.type, inputs[0] if inputs else None
    if kind in _PASSING:
        given.ignore("shape", "message")
        return inputs
    if kind in ("PartitionedCall", "StatefulPartitionedCall"):
        return _called(builder, op, given, inputs)
    if any(isinstance(value, _Dilated) for value in inputs):
        return [_dilated(builder, kind, given, *inputs)]
    if not any(isinstance(value, Value) for value in inputs):
        given.delegate()
        return _constants(builder, op, inputs)
    if kind in (*_JOINING, "AddN"):
        parts = inputs[: given.get("N")]
        if not all(isinstance(part, Value) for part in parts):
            raise NoRuleError("joins a constant to the pixels")
        if kind == "AddN":
            return [builder.add(*parts)]
        given.delegate()
        return [builder.moved(lambda *new: _run(op, [*new, *inputs[len(parts) :]])[0], *parts)]
    if kind in _MOVING:
        given.delegate()
        place = int(kind == "Split")
        before, after = [*map(constant, inputs[:place])], [*map(constant, inputs[place + 1 :])]
        return [
            builder.moved(lambda new, n=n: _run(op, [*before, new, *after])[n], inputs[place])
            for n in range(len(op.outputs))
        ]
    if kind in _ARITHMETIC:
        return [shared.arithmetic(builder, _ARITHMETIC[kind], *inputs)]
    if not isinstance(first, Value):
        raise NoRuleError
    if kind in ("Shape", "Size", "Rank"):
        return _run(op, [np.broadcast_to(False, builder.shape_of(first))])
    if kind == "Cast":
        shared.refuse_other_type(op.outputs[0].dtype.name)
        return inputs
    return [_computed(builder, kind, given, first, *inputs[1:])]


def _computed(builder: Builder, kind: str, given: Attributes, value: Value, *others: Any) -> Any:
    if kind in _HEADS:
        return builder.headed(value, _HEADS[kind])
    if kind in ("Relu", "LeakyRelu"):
        return builder.rectified(value, given.get("alpha", 0.0))
    if kind in ("Relu6", "ClipByValue"):
        return builder.clipped(value, *([*map(constant, others)] or (0, 6)))
    if kind == "Neg":
        return builder.scaled(value, -1.0)
    if kind in ("MatMul", "BatchMatMulV2"):
        weights, is_transposed = constant(others[0]), given.get("transpose_b") or given.get("adj_y")
        return builder.product(value, weights.T if is_transposed else weights)
    if kind in ("Mean", "Max", "Sum"):
        axes = constant(others[0]).ravel().tolist()
        return builder.reduced(value, kind.lower(), axes, given.get("keep_dims"))
    if kind == "SpaceToBatchND" and value.places.ndim == 4 and len(constant(others[0])) == 2:
        return _Dilated(value, tuple(others[0].tolist()), constant(others[1]).tolist())
    if kind not in ("BiasAdd", "FusedBatchNormV3", *_CONVOLVING, "MaxPool", "AvgPool"):
        raise NoRuleError
    is_first = given.one_of("data_format", b"NHWC", b"NDHWC", b"NCHW") == b"NCHW"
    if kind == "BiasAdd":
        along = [-1, *[1] * (value.places.ndim - 2) * is_first]
        return builder.scaled(value, 1.0, constant(others[0]).reshape(along))
    if kind == "FusedBatchNormV3":
        given.one_of("is_training", False)
        given.ignore("exponential_avg_factor")
        axis = 1 if is_first else -1
        return shared.normalised(builder, value, axis, others, given.get("epsilon"))
    if not is_first:
        return _windowed(builder, kind, given, (1, 2), value, *others)
    result = _windowed(builder, kind, given, (2, 3), builder.transposed(value, *TO_LAST), *others)
    return builder.transposed(result, *TO_FIRST)


def _windowed(
    builder: Builder, kind: str, given: Attributes, axes: Pair, value: Value, weights: Any = None
) -> Value:
    """A convolution or a pooling of [N, H, W, C], whose attributes have H and W at `axes`."""

    def pair(name: str) -> Pair:
        sides = given.get(name)
        if any(side != 1 for axis, side in enumerate(sides) if axis not in axes):
            raise NoRuleError("moves along the batch or the channels")
        return sides[axes[0]], sides[axes[1]]

    if weights is None:
        size = pair("ksize")
    else:
        weights = _plain_weights(kind, weights)
        size = tuple((np.subtract(weights.shape[:2], 1) * pair("dilations") + 1).tolist())
    padding: Any = NO_PADDING
    if (mode := given.one_of("padding", b"VALID", b"SAME", b"EXPLICIT")) == b"SAME":
        padding = shared.halved(shared.same_totals(value.places.shape[1:3], size, pair("strides")))
    elif mode == b"EXPLICIT":
        padding = tuple(tuple(given.get("explicit_paddings")[2 * axis :][:2]) for axis in axes)
    if weights is None:
        return builder.pooled(value, Pooling(kind == "MaxPool", size, pair("strides"), padding))
    return builder.convolved(value, weights, pair("strides"), padding, pair("dilations"))


def _plain_weights(kind: str, weights: Any) -> np.ndarray:
    """A depthwise convolution is one with a group for each channel."""
    weights = constant(weights)
    return weights if kind == "Conv2D" else weights.reshape(*weights.shape[:2], 1, -1)


def _dilated(builder: Builder, kind: str, given: Attributes, pending: Any, *others: Any) -> Any:
    is_pending = isinstance(pending, _Dilated) and not any(isinstance(o, _Dilated) for o in others)
    if is_pending and kind in _CONVOLVING and pending.padding:
        given.one_of("padding", b"VALID")
        given.one_of("strides", [1] * 4)
        padding: Any = tuple(map(tuple, pending.padding))
        weights = _plain_weights(kind, others[0])
        result = builder.convolved(pending.value, weights, (1, 1), padding, pending.gaps)
        return _Dilated(result, pending.gaps, None)
    is_convolved = is_pending and kind == "BatchToSpaceND" and not pending.padding
    if not is_convolved or tuple(constant(others[0])) != pending.gaps:
        raise NoRuleError("works on pixels that were moved into the batch")
    (top, bottom), (left, right) = constant(others[1]).tolist()
    crop = np.s_[:, top : -bottom or None, left : -right or None]
    return builder.moved(lambda numbers: numbers[crop], pending.value)


def _constants(builder: Builder, op: tf.Operation, inputs: list[Any]) -> list[np.ndarray]:
    known = op.type in (*_ON_CONSTANTS, *_MOVING, *_JOINING, *_ARITHMETIC)
    has_floats = any(tensor.dtype.is_floating for tensor in (*op.inputs, *op.outputs))
    if op.op_def.is_stateful or op.type not in dir(tf.raw_ops) or (has_floats and not known):
        raise NoRuleError
    if op.type == "Const":
        return [tf.make_ndarray(op.get_attr("value"))]
    results = _run(op, inputs)
    kind = "reshape" if op.type in _RESHAPING else _ARITHMETIC.get(op.type)
    builder.magnitudes.note(results[0], kind if has_floats else None, inputs)
    return results


def _run(op: tf.Operation, inputs: list[Any]) -> list[np.ndarray]:
    """The op itself, with its own settings, on other inputs."""
    function, left = getattr(tf.raw_ops, op.type), [tf.constant(value) for value in inputs]
    names = inspect.signature(function).parameters
    arguments = {name: op.get_attr(name) for name in names if name in op.node_def.attr}
    for name, argument in zip(names, op.op_def.input_arg, strict=False):
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        arguments[name], left = left[:count] if argument.number_attr else left[0], left[count:]
    with tf.device("CPU"):
        return [np.asarray(result) for result in tf.nest.flatten(function(**arguments))]


def _window_in(flat: Any) -> tuple[tf.Tensor, window.CentredWindow | None]:
    """The window and its layer, if the graph opens with the very ops of one; else the pixels."""
    pixels = flat.inputs[0]
    for op in flat.graph.get_operations():
        if (named := _WINDOW.search(op.name)) and op.type == "GatherV2":
            layer = window.CentredWindow(op.outputs[0].shape[1:3], float(named[1]), int(named[2]))
            traced = tf.function(layer.call).get_concrete_function(tf.TensorSpec(pixels.shape))
            own: Any = graphs.frozen(traced)
            if not _compute_alike(op.outputs[0], own.outputs[0], set()):
                raise UnsupportedError("its CentredWindow was changed, or does not read the pixels")
            return op.outputs[0], layer
    return pixels, None


def _compute_alike(first: tf.Tensor, second: tf.Tensor, alike: set[tuple[str, str]]) -> bool:
    def source(tensor: tf.Tensor) -> tf.Tensor:
        while tensor.op.type in _PASSING:
            tensor = tensor.op.inputs[tensor.value_index]
        return tensor

    def settings(tensor: tf.Tensor) -> Any:
        op, given = tensor.op, tensor.op.node_def.attr
        kept = {name: given[name] for name in given if not name.startswith("_") and name != "shape"}
        return op.type, tensor.value_index, len(op.inputs), kept

    first, second = source(first), source(second)
    if (first.name, second.name) in alike:
        return True
    alike.add((first.name, second.name))
    pairs = zip(first.op.inputs, second.op.inputs, strict=True)
    return settings(first) == settings(second) and all(_compute_alike(*p, alike) for p in pairs)
