"""The rules for an ONNX graph."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tf_crobust.proofs.program import Pooling
from tf_crobust.proofs.readers import shared
from tf_crobust.proofs.readers.builder import NO_PADDING, Builder, NoRuleError, Value
from tf_crobust.proofs.readers.shared import Attributes, constant

_DOMAINS = ("", "ai.onnx")
_LARGEST = np.finfo(np.float32).max
_RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVING = (
    *(*_RESHAPING, "Transpose", "Pad", "Slice", "Gather", "Tile", "Expand", "Split"),
    *("DepthToSpace", "SpaceToDepth"),
)
_ARITHMETIC = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")}
_HEADS = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid", "Log": "log"}
_REDUCING = {"ReduceMean": "mean", "ReduceMax": "max", "ReduceSum": "sum"}
_GLOBAL = {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"}
# Floats that do not depend on the pixels may come from these too. None holds a sum of any order.
_ON_CONSTANTS = (
    *("Constant", "ConstantOfShape", "Cast", "CastLike", "Concat", "Shape"),
    *("Neg", "Sqrt", "Reciprocal", "Abs"),
)


def read(model: onnx.ModelProto, builder: Builder, inputs: Value) -> Any:
    """The one output of a graph whose nodes are in order, for these inputs."""
    graph = model.graph
    version = next(opset.version for opset in model.opset_import if opset.domain in _DOMAINS)
    values: dict[str, Any] = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
    values |= {graph.input[0].name: inputs, "": None}
    for node in graph.node:
        operands = shared.operands(values, node.input)
        given = _attributes(node, version, operands)
        with shared.applying_rule(node.op_type, node.name or node.output[0], given):
            results = _results(builder, node, version, given, operands)
            # The number of outputs is a setting too: with five, batch norm is in training mode.
            if any(node.output[len(results) :]):
                raise NoRuleError(f"has no rule for {len(node.output)} outputs")
        values |= {n: r for n, r in zip(node.output, results, strict=False) if n and r is not None}
    return shared.operands(values, [graph.output[0].name])[0]


def _attributes(node: onnx.NodeProto, version: int, operands: list[Any]) -> Attributes:
    """With the inputs after the first by name, as later opsets turn attributes into inputs."""
    given = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    if node.domain not in _DOMAINS or not onnx.defs.has(node.op_type, version):
        return Attributes(given, {})
    schema = onnx.defs.get_schema(node.op_type, version)
    given |= zip((formal.name for formal in schema.inputs[1:]), operands[1:], strict=False)
    defaults = {name: entry.default_value for name, entry in schema.attributes.items()}
    return Attributes(given, {n: helper.get_attribute_value(d) for n, d in defaults.items()})


def _results(
    builder: Builder, node: onnx.NodeProto, version: int, given: Attributes, inputs: list[Any]
) -> list[Any]:
    """The node's outputs, with None for one that it may have but that nothing may read."""
    kind, first = node.op_type, inputs[0] if inputs else None
    if node.domain not in _DOMAINS or any(entry.HasField("g") for entry in node.attribute):
        raise NoRuleError
    if kind == "CastLike" and isinstance(inputs[1], Value):
        inputs = [first, np.zeros((), np.float32)]
    if not any(isinstance(value, Value) for value in inputs):
        given.delegate()
        return _constants(builder, node, version, inputs)
    if kind in _ARITHMETIC and len(inputs) == 2:
        return [shared.arithmetic(builder, _ARITHMETIC[kind], first, given.get("B", inputs[1]))]
    if kind in ("Concat", "Sum"):
        if not all(isinstance(value, Value) for value in inputs):
            raise NoRuleError("joins a constant to the pixels")
        if kind == "Sum":
            return [builder.add(*inputs)]
        return [builder.moved(lambda *new: np.concatenate(new, given.get("axis")), *inputs)]
    if not isinstance(first, Value):
        raise NoRuleError
    others = [None if value is None else constant(value) for value in inputs[1:]]
    if kind == "Shape":
        given.delegate()
        return _run(node, version, [np.broadcast_to(False, builder.shape_of(first))])
    if kind in _MOVING:
        given.delegate()
        return [
            builder.moved(lambda new, n=n: _run(node, version, [new, *others])[n], first)
            for n in range(len(node.output))
        ]
    result = _computed(builder, kind, given, first, others)
    return [result, None] if kind in ("Dropout", "MaxPool") else [result]


def _computed(builder: Builder, kind: str, given: Attributes, value: Value, others: Any) -> Value:
    rank = value.places.ndim
    if kind in ("Cast", "CastLike"):
        given.ignore("target_type")
        to = others[0].dtype if others else helper.tensor_dtype_to_np_dtype(given.get("to"))
        shared.refuse_other_type(to.name)
        return value
    if kind == "Dropout":
        given.one_of("training_mode", None, False)
        given.ignore("ratio", "seed")
        return value
    if kind in _HEADS:
        return builder.headed(value, _HEADS[kind], given.get("axis", -1))
    if kind in ("Relu", "LeakyRelu"):
        return builder.rectified(value, given.get("alpha", 0.0))
    if kind == "Clip":
        ends = given.get("min", -np.inf), given.get("max", np.inf)
        # Up to opset 10, the largest float stands for no limit.
        return builder.clipped(value, *(e * np.inf if abs(e) >= _LARGEST else e for e in ends))
    if kind == "Neg":
        return builder.scaled(value, -1.0)
    if kind == "MatMul":
        return builder.product(value, given.get("B"))
    if kind == "Gemm":
        value = builder.product(value, given.get("B").T if given.get("transB") else given.get("B"))
        bias = np.float64(given.get("C", 0.0)) * given.get("beta")
        return builder.scaled(value, given.get("alpha"), bias)
    if kind == "BatchNormalization":
        mean, variance = (given.get(name, given.get(f"input_{name}")) for name in ("mean", "var"))
        statistics = given.get("scale"), given.get("B"), mean, variance
        given.ignore("momentum")
        return shared.normalised(builder, value, 1, statistics, given.get("epsilon"))
    if kind in _GLOBAL:
        return builder.reduced(value, _GLOBAL[kind], range(2, rank), True)
    if kind in _REDUCING:
        unlisted = [] if given.get("noop_with_empty_axes") else range(rank)
        axes = np.ravel(given.get("axes", ())).tolist() or unlisted
        return builder.reduced(value, _REDUCING[kind], axes, given.get("keepdims"))
    if kind in ("Conv", "MaxPool", "AveragePool") and rank == 4:
        return _windowed(builder, kind, given, value)
    raise NoRuleError


def _windowed(builder: Builder, kind: str, given: Attributes, value: Value) -> Value:
    size = tuple(given.get("kernel_shape") or given.get("W").shape[2:])
    strides, gaps = (tuple(given.get(name, (1, 1))) for name in ("strides", "dilations"))
    mode = given.one_of("auto_pad", b"NOTSET", b"VALID", b"SAME_UPPER", b"SAME_LOWER")
    padding: Any = NO_PADDING
    if mode == b"NOTSET":
        top, left, bottom, right = given.get("pads", (0,) * 4)
        padding = (top, bottom), (left, right)
    elif mode != b"VALID":
        totals = shared.same_totals(value.places.shape[2:], size, strides)
        # ONNX Runtime would then crop the picture, or leave the gaps out of its padding.
        if totals.min() < -1 or gaps != (1, 1):
            raise NoRuleError("has SAME padding, and gaps or a stride far above its kernel")
        order = 1 if mode == b"SAME_UPPER" else -1
        padding = tuple(ends[::order] for ends in shared.halved(totals))
    if kind == "Conv":
        given.ignore("group")  # The shape of the weights says the same.
        operands = value, given.get("W"), given.get("B")
        return shared.convolved_channels_first(builder, *operands, strides, padding, gaps)
    given.one_of("dilations", None, [1, 1])
    pool = Pooling(kind == "MaxPool", size, strides, padding)
    options = mode == b"NOTSET" and given.get("ceil_mode"), given.get("count_include_pad")
    return shared.pooled_channels_first(builder, value, pool, *options)


def _constants(builder: Builder, node: onnx.NodeProto, version: int, inputs: Any) -> list[Any]:
    is_known = node.op_type in (*_ON_CONSTANTS, *_MOVING, *_ARITHMETIC)
    arrays = [array for array in inputs if array is not None]
    if not is_known and not (arrays and all(array.dtype.kind in "biu" for array in arrays)):
        raise NoRuleError
    results = _run(node, version, inputs)
    if results[0].dtype.kind == "f" and not is_known:
        raise NoRuleError
    kind = "reshape" if node.op_type in _RESHAPING else _ARITHMETIC.get(node.op_type)
    builder.magnitudes.note(results[0], kind, inputs)
    return results


def _run(node: onnx.NodeProto, version: int, inputs: list[Any]) -> list[np.ndarray]:
    """ONNX's own reference for the op, with its own attributes, on other inputs."""
    feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    ends = ([*map(helper.make_empty_tensor_value_info, names)] for names in (feeds, node.output))
    evaluator = ReferenceEvaluator(helper.make_graph([node], "op", *ends), opsets={"": version})
    return [np.asarray(result) for result in evaluator.run(None, feeds)]
