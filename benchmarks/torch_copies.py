"""Plain PyTorch copies of small ONNX and Keras networks, for peers that take nothing else."""

from typing import Any

import keras
import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional


class Graph(nn.Module):
    """Steps of (function, the names of its inputs, the name of its output), from `first`."""

    def __init__(self, first: Any, steps: list[Any], constants: dict[Any, np.ndarray]) -> None:
        super().__init__()
        self.first, self.steps, self.names = first, steps, list(constants)
        self.constants = nn.ParameterList(torch.tensor(array) for array in constants.values())
        self.eval().requires_grad_(False).to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        values = dict(zip(self.names, self.constants, strict=True)) | {self.first: images}
        for function, inputs, output in self.steps:
            values[output] = function(*(values[name] for name in inputs))
        return values[output]


def of_onnx(path: str) -> Graph:
    graph, steps = onnx.load(path).graph, []
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    plain = {"Sub": torch.sub, "Div": torch.div, "Add": torch.add, "Relu": torch.relu}
    plain |= {"Flatten": nn.Flatten(), "Gemm": functional.linear}
    for node in graph.node:
        given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Constant":
            constants[node.output[0]] = onnx.numpy_helper.to_array(given["value"])
            continue
        is_conv = node.op_type == "Conv"
        function = _conv(given["strides"], given["pads"][:2]) if is_conv else plain[node.op_type]
        steps.append((function, list(node.input), node.output[0]))
    return Graph(graph.input[0].name, steps, constants)


def of_keras(path: str) -> Graph:
    """For the layers of `compact_resnet`."""
    network, steps, constants = keras.models.load_model(path), [], dict[Any, np.ndarray]()
    for layer in network.layers[1:]:
        weights = [w.transpose(3, 2, 0, 1) if w.ndim == 4 else w.T for w in layer.get_weights()]
        own = {(layer.name, place): np.array(weight) for place, weight in enumerate(weights)}
        inputs = [tensor.name for tensor in keras.tree.flatten(layer.input)]
        steps.append((_of_layer(layer), [*inputs, *own], layer.output.name))
        constants |= own
    return Graph(network.inputs[0].name, steps, constants)


def _of_layer(layer: Any) -> Any:
    def normalised(x: Any, gamma: Any, beta: Any, mean: Any, variance: Any) -> Any:
        return functional.batch_norm(x, mean, variance, gamma, beta, eps=layer.epsilon)

    if isinstance(layer, keras.layers.Conv2D):
        return _conv(layer.strides, layer.kernel_size[0] // 2 * (layer.padding == "same"))
    return {
        "ZeroPadding2D": nn.ZeroPad2d(1),
        "BatchNormalization": normalised,
        "ReLU": torch.relu,
        "Add": torch.add,
        "GlobalAveragePooling2D": lambda x: x.mean((2, 3)),
        "Dense": functional.linear,
    }[type(layer).__name__]


def _conv(stride: Any, padding: Any) -> Any:
    return lambda *tensors: functional.conv2d(*tensors, stride=stride, padding=padding)
