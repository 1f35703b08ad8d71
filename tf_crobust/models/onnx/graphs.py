"""Edit an ONNX graph: cut it at its logits, and make a copy that computes in float32 alone."""

import copy
import graphlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tf_crobust.models.protocol import Head

_HEADS = ("Softmax", "LogSoftmax", "Sigmoid")
_EXACT = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Log")
_ROUNDING = ("Cast", "QuantizeLinear", "DequantizeLinear")
_FLOAT = onnx.TensorProto.FLOAT
_OTHER_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
# A value that a quantised range clips keeps this share of its slope.
_LEAK = 0.01


def parts_of(message: Any, kind: type) -> Iterator[Any]:
    """Every message of that kind within this one, at any depth."""
    if isinstance(message, kind):
        yield message
    for field, value in () if isinstance(message, onnx.TensorProto) else message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from parts_of(part, kind)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Puts each node after those that it reads, which ONNX Runtime does not insist on."""
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    sources = {}
    for place, node in enumerate(graph.node):
        read = {name for inner in parts_of(node, onnx.NodeProto) for name in inner.input}
        sources[place] = sorted(makers[name] for name in read & makers.keys())
    if any(source > place for place in sources for source in sources[place]):
        nodes = [graph.node[place] for place in graphlib.TopologicalSorter(sources).static_order()]
        graph.ClearField("node")
        graph.node.extend(nodes)


def extracted(model: onnx.ModelProto, output: str | None) -> onnx.ModelProto:
    """The part of the model that leads from the images to that output."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value.name for value in model.graph.input if value.name not in weights]
    return onnx.utils.Extractor(model).extract_model(inputs, [output])


def up_to_logits(model: onnx.ModelProto, output: str) -> tuple[onnx.ModelProto, Head | None]:
    """A copy whose one output is `output` in float32, less any softmax or sigmoid at its end."""
    cut = copy.deepcopy(model)
    graph, head, is_exact = cut.graph, None, True
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.get(output)
    while node is not None and node.op_type in (*_EXACT, *_ROUNDING):
        is_exact, node = is_exact and node.op_type in _EXACT, makers.get(node.input[0])
    if node is not None and node.op_type.removeprefix("QLinear") in _HEADS:
        is_exact &= node.op_type in _HEADS and _takes_float32(model)
        head, output = Head(node.op_type.endswith("Sigmoid"), is_exact), node.input[0]
        if node.op_type not in _HEADS:
            output = "crobust_dequantised"
            graph.node.append(helper.make_node("DequantizeLinear", node.input[:3], [output]))
    graph.node.append(helper.make_node("Cast", [output], ["crobust_scores"], to=_FLOAT))
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info("crobust_scores", _FLOAT, None))
    del graph.quantization_annotation[:]
    is_plain = not (_has_subgraphs(graph) or graph.sparse_initializer)  # As the extractor needs.
    return extracted(cut, "crobust_scores") if is_plain else cut, head


def in_float32(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """A copy in which every quantised or half value is a float32, and the ops that it replaced."""
    smooth = copy.deepcopy(model)
    graph, rewriter = smooth.graph, _Rewriter(model.graph)
    for node in graph.node:
        rewriter.rewrite(node)
    inputs = [value for value in graph.input if value.name not in rewriter.constants]
    used = {name for node in rewriter.nodes for name in node.input}
    constants = [
        numpy_helper.from_array(array, name)
        for name, array in rewriter.constants.items()
        if name in used or _has_subgraphs(graph)
    ]
    graph.CopyFrom(helper.make_graph(rewriter.nodes, graph.name, inputs, graph.output, constants))
    graph.input[0].type.tensor_type.elem_type = _FLOAT
    return smooth, sorted(rewriter.replaced)


def _takes_float32(model: onnx.ModelProto) -> bool:
    return all(tensor.data_type not in _OTHER_FLOATS[:2] for tensor in model.graph.initializer)


def _has_subgraphs(graph: onnx.GraphProto) -> bool:
    """A loop or a branch reads values by name, without listing them as its inputs."""
    return any(attribute.HasField("g") for node in graph.node for attribute in node.attribute)


def _array_of(tensor: onnx.TensorProto) -> np.ndarray:
    array = numpy_helper.to_array(tensor)
    return array.astype(np.float32) if tensor.data_type in _OTHER_FLOATS else array


class _Rewriter:
    """Writes each node again. A quantised value keeps its scale, but is no longer rounded."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.constants = {tensor.name: _array_of(tensor) for tensor in graph.initializer}
        self.nodes: list[onnx.NodeProto] = []
        self.replaced: set[str] = set()
        self._names = (f"crobust_{number}" for number in itertools.count())

    def rewrite(self, node: onnx.NodeProto) -> None:
        """Adds the node, or what stands for it."""
        settings = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        inputs = [*node.input, *[""] * 9]
        if node.op_type == "Constant" and "value" in settings:
            self.constants[node.output[0]] = _array_of(settings["value"])
        elif node.op_type == "Cast" and inputs[0] in self.constants:
            kind = _FLOAT if settings["to"] in _OTHER_FLOATS else settings["to"]
            dtype = helper.tensor_dtype_to_np_dtype(kind)
            self.constants[node.output[0]] = self.constants[inputs[0]].astype(dtype)
        elif (result := self._replacement(node, inputs, settings)) is not None:
            self.replaced.add(node.op_type)
            if result in self.constants:
                self.constants[node.output[0]] = self.constants[result]
            else:
                self.nodes.append(helper.make_node("Identity", [result], node.output[:1]))
        else:
            for entry in node.attribute:
                if entry.name == "to" and entry.i in _OTHER_FLOATS:
                    entry.i = _FLOAT
                elif entry.HasField("t"):
                    entry.t.CopyFrom(numpy_helper.from_array(_array_of(entry.t)))
            self.nodes.append(node)

    def _replacement(
        self, node: onnx.NodeProto, inputs: list[str], settings: dict[str, Any]
    ) -> str | None:
        kind = node.op_type
        if kind == "QuantizeLinear":
            return self._quantised(inputs[:3], axis=settings.get("axis", 1))
        if kind == "DequantizeLinear":
            return self._dequantised(inputs[:3], axis=settings.get("axis", 1))
        if kind == "DynamicQuantizeLinear":
            self.constants |= {node.output[1]: np.ones((), "f"), node.output[2]: np.zeros((), "f")}
            return inputs[0]
        if kind in ("MatMulInteger", "ConvInteger"):
            axis = 0 if kind == "ConvInteger" else -1
            factors = [self._dequantised([inputs[n], "", inputs[n + 2]], axis) for n in (0, 1)]
            return self._add(kind.removesuffix("Integer"), *factors, **settings)
        if kind == "DynamicQuantizeMatMul":
            product = self._add("MatMul", inputs[0], self._dequantised(inputs[1:4], axis=-1))
            return self._add("Add", product, inputs[4]) if inputs[4] else product
        if kind == "QGemm" or kind.startswith("QLinear"):
            plain = kind.removeprefix("Q").removeprefix("Linear")
            return self._quantised_op(plain, inputs, settings)
        return None

    def _quantised_op(self, kind: str, inputs: list[str], settings: dict[str, Any]) -> str:
        """Such an op lists each operand with its scale and zero point, and those of its output."""
        settings = {k: v for k, v in settings.items() if k not in ("channels_last", "opset")}
        count = 2 if kind in ("Conv", "Gemm", "MatMul", "Add", "Mul") else 1
        first, bias, output = 0, "", inputs[3 * count :][:2]
        if kind == "Concat":
            first, count, output = 2, sum(map(bool, inputs)) // 3, inputs[:2]
        elif kind == "Gemm":
            bias, output = inputs[6], inputs[7:9]
        elif kind == "Conv":
            bias = inputs[8]
        axis = 0 if kind == "Conv" or settings.get("transB") else -1
        operands = [self._dequantised(inputs[first + 3 * n :][:3], axis) for n in range(count)]
        if bias:
            scale = self._constant(self.constants[inputs[1]] * self.constants[inputs[4]])
            operands.append(self._dequantised([bias, scale, ""], 0))
        result = self._add(kind, *operands, **settings)
        return self._quantised([result, *output], axis=1) if output[0] else result

    def _dequantised(self, operand: list[str], axis: int) -> str:
        name, scale, zero = operand
        factor, shift = self._along(scale, 1, name, axis), self._along(zero, 0, name, axis)
        if name in self.constants:
            return self._constant((self.constants[name] - shift) * factor)
        shifted = self._add("Sub", self._add("Cast", name, to=_FLOAT), self._constant(shift))
        return self._add("Mul", shifted, self._constant(factor))

    def _quantised(self, operand: list[str], axis: int) -> str:
        name, scale, zero = operand
        factor, shift = self._along(scale, 1, name, axis), self._along(zero, 0, name, axis)
        limits = np.iinfo(self.constants[zero].dtype if zero else np.uint8)
        if name in self.constants:
            levels = np.round(self.constants[name] / factor) + shift
            return self._constant(levels.clip(limits.min, limits.max))
        scaled = self._add("Div", name, self._constant(factor))
        levels = self._add("Add", scaled, self._constant(shift))
        floored = self._add("Max", levels, self._constant(limits.min - 0.5))
        clipped = self._add("Min", floored, self._constant(limits.max + 0.5))
        leak = self._add("Mul", self._add("Sub", levels, clipped), self._constant(_LEAK))
        return self._add("Add", clipped, leak)

    def _along(self, name: str, default: float, of: str, axis: int) -> np.ndarray:
        """A scale or a zero point, shaped to lie along an axis of the tensor that it is `of`."""
        values = np.asarray(self.constants[name] if name else default, np.float32)
        if values.size == 1:
            return values.reshape(())
        rank = self.constants[of].ndim
        return values.reshape(-1, *[1] * (rank - 1 - axis % rank))

    def _constant(self, values: Any) -> str:
        self.constants[name := next(self._names)] = np.asarray(values, np.float32)
        return name

    def _add(self, kind: str, *inputs: str, **settings: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name := next(self._names)], **settings))
        return name


def with_free_batch(model: onnx.ModelProto) -> onnx.ModelProto:
    """A guess at the graph for any number of images, from one for a single image. Check it."""
    freed = copy.deepcopy(model)
    graph = freed.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    del graph.value_info[:]
    for end in (*graph.input, *graph.output):
        if end.name not in constants and end.type.tensor_type.shape.dim:
            end.type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in graph.node:
        if node.op_type == "Reshape" and (given := constants.get(node.input[1])) and given.dims:
            shape = onnx.numpy_helper.to_array(given).copy()
            if shape[0] == 1 and node.input[0] not in constants:
                shape[0], node.input[1] = 0 if -1 in shape else -1, f"{node.output[0]}/any_batch"
                graph.initializer.append(onnx.numpy_helper.from_array(shape, node.input[1]))
                del node.attribute[:]  # With `allowzero`, a side of 0 would not copy the input's.
    return freed
