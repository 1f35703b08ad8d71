"""A copy of a frozen graph whose wide convolutions use Winograd's method, for a CPU's searches."""

from typing import Any

import tensorflow as tf

from tf_crobust.models.keras import graphs
from tf_crobust.runtime import winograd

# A transformed kernel is four times as large, and every attack's graph holds a copy of it.
_MOST_WEIGHTS = 1 << 22


def with_winograd(flat: Any) -> Any | None:
    """The same function up to rounding. None if no convolution would be quicker."""
    kernels, room = {}, _MOST_WEIGHTS
    for op in filter(_suits, flat.graph.get_operations()):
        kernel = tf.get_static_value(op.inputs[1])
        if kernel is not None and kernel.size <= room:
            kernels[op.name], room = winograd.transformed(kernel).numpy(), room - kernel.size
    if not kernels:
        return None
    # Other copies are made from `flat`, so its own graph must gain nothing.
    flat = graphs.imported(flat.graph.as_graph_def(), flat.inputs[0], flat.outputs[0])
    with flat.graph.as_default():
        results = {
            op.name: winograd.convolve(op.inputs[0], kernels[op.name], _is_padded(op)).name
            for op in flat.graph.get_operations()
            if op.name in kernels
        }
    definition = flat.graph.as_graph_def()
    for node in definition.node:
        if node.name in results:
            node.CopyFrom(type(node)(name=node.name, op="Identity", input=[results[node.name]]))
            node.attr["T"].type = tf.float32.as_datatype_enum
    return graphs.imported(definition, flat.inputs[0], flat.outputs[0])


def _suits(op: tf.Operation) -> bool:
    return (
        op.type == "Conv2D"
        and op.get_attr("data_format") == b"NHWC"
        and op.get_attr("padding") != b"EXPLICIT"
        and {*op.get_attr("strides"), *op.get_attr("dilations")} == {1}
        and op.inputs[1].shape.is_fully_defined()
        and winograd.is_quicker(op.inputs[0], op.inputs[1].shape, _is_padded(op))
    )


def _is_padded(op: tf.Operation) -> bool:
    return op.get_attr("padding") == b"SAME"
