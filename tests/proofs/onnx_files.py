"""Write small ONNX files by hand."""

import numpy as np


def save_onnx(path, nodes, constants, shape, output="y", opset=17, ir_version=10, functions=()):
    """From the input `x` to one output. A node is its kind, inputs, outputs and attributes."""
    import onnx
    from onnx import helper, numpy_helper

    made = [helper.make_node(kind, *ends, **attributes) for kind, *ends, attributes in nodes]
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    arrays |= {name: np.float32(array) for name, array in arrays.items() if array.dtype.kind == "f"}
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    inputs = [helper.make_tensor_value_info("x", 1, shape)]
    if ir_version < 4:
        inputs += [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights]
    outputs = [helper.make_tensor_value_info(output, 1, None)]
    graph = helper.make_graph(made, "graph", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    options = {"opset_imports": opsets, "ir_version": ir_version, "functions": functions}
    onnx.save(helper.make_model(graph, **options), path)
    return path
