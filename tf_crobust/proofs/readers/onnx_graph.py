"""The rules for an ONNX graph."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tf_crobust.proofs.program import Pooling, UnsupportedError
from tf_crobust.proofs.readers import shared
from tf_crobust.proofs.readers.builder import Builder, NoRuleError, Value, same_padding
from tf_crobust.proofs.readers.shared import constant

_RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVING = (
    *(*_RESHAPING, "Transpose", "Pad", "Slice", "Gather", "Tile", "Expand", "Split"),
    *("DepthToSpace", "SpaceToDepth"),
)
_ARITHMETIC = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"},
    **{"Max": "maximum", "Min": "minimum"},
}
_HEADS = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid", "Log": "log"}
_REDUCING = {"ReduceMean": "mean", "ReduceMax": "max", "ReduceSum": "sum"}
_GLOBAL = {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"}
# Floats that do not depend on the pixels may come from these too. None holds a sum of any order.
_ON_CONSTANTS = (
    *("Constant", "ConstantOfShape", "Cast", "CastLike", "Concat", "Shape"),
    *("Neg", "Sqrt", "Reciprocal", "Abs"),
)


def read(model: onnx.ModelProto, builder: Builder, inputs: Value) -> Value:
    """What the graph's first output is, for these inputs."""
    graph, reader = model.graph, _Reader(model, builder)
    values: dict[str, Any] = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
    values |= {given.name: inputs for given in graph.input if given.name not in values} | {"": None}
    needed = {graph.output[0].name}
    for node in reversed(graph.node):
        needed.update(node.input if needed.intersection(filter(None, node.output)) else ())
    for node in graph.node:
        if wanted := needed.intersection(filter(None, node.output)):
            with shared.naming(node.op_type, node.name or node.output[0]):
                results = reader.results(node, [values[name] for name in node.input])
                values.update(zip(node.output, results, strict=False))
                if not wanted <= set(values):
                    raise NoRuleError("has a second output that is used")
    if not isinstance(values[graph.output[0].name], Value):
        raise UnsupportedError("its scores do not depend on the pixels")
    return values[graph.output[0].name]


class _Reader:
    def __init__(self, model: onnx.ModelProto, builder: Builder) -> None:
        self._builder, self._sizes = builder, shared.Sizes()
        self._version = next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))

    def results(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
        builder, kind, first = self._builder, node.op_type, inputs[0] if inputs else None
        given = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        if node.domain not in ("", "ai.onnx") or any(a.HasField("g") for a in node.attribute):
            raise NoRuleError
        if kind == "CastLike" and isinstance(inputs[1], Value):
            inputs = [first, np.zeros((), np.float32)]
        if not any(isinstance(value, Value) for value in inputs):
            return self._constants(node, inputs)
        if kind in _ARITHMETIC and len(inputs) == 2 and "axis" not in given:
            return [
                shared.arithmetic(builder, _ARITHMETIC[kind], inputs[0], inputs[1], self._sizes)
            ]
        if kind in ("Concat", "Sum"):
            if not all(isinstance(value, Value) for value in inputs):
                raise NoRuleError("joins a constant to the pixels")
            if kind == "Sum":
                return [builder.add(*inputs)]
            return [builder.moved(lambda *new: np.concatenate(new, given["axis"]), *inputs)]
        if not isinstance(first, Value):
            raise NoRuleError
        others = [None if value is None else constant(value) for value in inputs[1:]]
        if kind == "Shape":
            return self._run(node, [np.broadcast_to(False, builder.shape_of(first))])
        if kind in _MOVING:
            if kind == "Pad" and (given.get("value") or np.any([*others, 0, 0][1])):
                raise NoRuleError("pads with something other than zeros")
            return [
                builder.moved(lambda new, n=n: self._run(node, [new, *others])[n], first)
                for n in range(len(node.output))
            ]
        return [self._computed(kind, given, first, *others, None, None)]

    def _computed(self, kind: str, given: dict[str, Any], value: Value, *others: Any) -> Value:
        builder, rank = self._builder, value.places.ndim
        if kind in ("Cast", "CastLike"):
            to = helper.tensor_dtype_to_np_dtype(given["to"]) if "to" in given else others[0].dtype
            shared.refuse_other_type(to.name)
            return value
        if kind == "Dropout" and not others[1]:
            return value
        if kind in _HEADS:
            return builder.headed(
                value, _HEADS[kind], given.get("axis", -1 if self._version >= 13 else 1)
            )
        if kind in ("Relu", "LeakyRelu"):
            return builder.rectified(value, given.get("alpha", np.float32(0.01) * (kind != "Relu")))
        if kind == "Clip":
            ends = zip(others, (given.get("min", -np.inf), given.get("max", np.inf)), strict=False)
            return builder.clipped(value, *(old if new is None else new for new, old in ends))
        if kind == "Neg":
            return builder.scaled(value, -1.0)
        if kind == "MatMul":
            return builder.product(value, others[0])
        if kind == "Gemm" and not given.get("transA"):
            value = builder.product(value, others[0].T if given.get("transB") else others[0])
            bias = 0.0 if others[1] is None else np.float64(others[1]) * given.get("beta", 1.0)
            return builder.scaled(value, given.get("alpha", 1.0), bias)
        if (
            kind == "BatchNormalization"
            and not given.get("training_mode")
            and given.get("spatial", 1)
        ):
            return shared.normalised(builder, value, 1, others[:4], given.get("epsilon", 1e-5))
        if kind in _GLOBAL:
            return builder.reduced(value, _GLOBAL[kind], range(2, rank), True)
        if kind in _REDUCING:
            axes = np.ravel(given.get("axes", ()) if others[0] is None else others[0]).tolist()
            axes = axes or ([] if given.get("noop_with_empty_axes") else range(rank))
            return builder.reduced(value, _REDUCING[kind], axes, given.get("keepdims", 1))
        if kind in ("Conv", "MaxPool", "AveragePool") and rank == 4:
            return self._windowed(kind, given, value, *others[:2])
        raise NoRuleError

    def _windowed(
        self, kind: str, given: dict[str, Any], value: Value, weights: Any, bias: Any
    ) -> Value:
        size = tuple(weights.shape[2:] if kind == "Conv" else given["kernel_shape"])
        strides, gaps = (tuple(given.get(name, (1, 1))) for name in ("strides", "dilations"))
        top, left, bottom, right = given.get("pads", (0,) * 4)
        padding: Any = (top, bottom), (left, right)
        if (mode := given.get("auto_pad", b"NOTSET")).startswith(b"SAME"):
            spanned = (np.subtract(size, 1) * gaps + 1).tolist()
            padding = same_padding(value.places.shape[2:], spanned, strides)
            padding = tuple(ends[:: 1 if mode == b"SAME_UPPER" else -1] for ends in padding)
        if kind == "Conv":
            return shared.convolved_channels_first(
                self._builder, value, weights, bias, strides, padding, gaps
            )
        if gaps != (1, 1):
            raise NoRuleError("is dilated")
        options = (bool(given.get(name)) for name in ("ceil_mode", "count_include_pad"))
        pool = Pooling(kind == "MaxPool", size, strides, padding)
        return shared.pooled_channels_first(self._builder, value, pool, *options)

    def _constants(self, node: onnx.NodeProto, inputs: list[Any]) -> list[np.ndarray]:
        kind = node.op_type
        is_known = kind in (*_ON_CONSTANTS, *_MOVING, *_ARITHMETIC)
        arrays = [array for array in inputs if array is not None]
        if not is_known and not (arrays and all(array.dtype.kind in "biu" for array in arrays)):
            raise NoRuleError
        results = self._run(node, inputs)
        if results[0].dtype.kind == "f" and not is_known:
            raise NoRuleError
        if kind in _RESHAPING:
            self._sizes.note(results[0], "reshape", inputs[0])
        elif _ARITHMETIC.get(kind) in ("add", "subtract", "multiply"):
            self._sizes.note(results[0], _ARITHMETIC[kind], *inputs)
        return results

    def _run(self, node: onnx.NodeProto, inputs: list[Any]) -> list[np.ndarray]:
        """ONNX's own reference for the op, with its own settings, on other inputs."""
        feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        ends = (
            [helper.make_empty_tensor_value_info(n) for n in part] for part in (feeds, node.output)
        )
        graph = helper.make_graph([node], "op", *ends)
        results = ReferenceEvaluator(graph, opsets={"": self._version}).run(None, feeds)
        return [np.asarray(result) for result in results]
