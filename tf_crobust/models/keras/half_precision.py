"""A copy of a frozen graph that computes in bfloat16, for a search that float32 then confirms."""

from typing import Any

import tensorflow as tf

from tf_crobust.models.keras import graphs

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
# These keep the precision of what they are given.
_FOLLOWERS = (
    *("MatMul", "BiasAdd", "AddV2", "Sub", "Mul", "Relu", "Relu6", "LeakyRelu", "Sigmoid"),
    *("MaxPool", "AvgPool", "Identity", "Reshape", "Squeeze", "Pad"),
)
_SILU_GRADIENT = "CrobustSiLU"


def in_bfloat16(flat: Any) -> Any | None:
    """From the first convolution up to the last layer with weights. None without a convolution.

    What comes before, such as a threshold or a resampling, and the logits, need more digits.
    """
    operations, definition = flat.graph.get_operations(), flat.graph.as_graph_def()
    weighted = [op for op in operations if op.type in (*_CONVOLUTIONS, "MatMul")]
    nodes, halved = {node.name: node for node in definition.node}, set()
    for op in operations:
        follows = op.type in _FOLLOWERS and any(tensor.op.name in halved for tensor in op.inputs)
        is_float = bool(op.outputs) and op.outputs[0].dtype == tf.float32
        if (follows or op.type in _CONVOLUTIONS) and is_float and op is not weighted[-1]:
            halved.add(op.name)
            nodes[op.name].attr["T"].type = tf.bfloat16.as_datatype_enum
            if graphs.is_silu(op):
                nodes[op.name].attr["_gradient_op_type"].s = _SILU_GRADIENT.encode()
        for place, tensor in enumerate(op.inputs):
            if tensor.dtype == tf.float32 and (tensor.op.name in halved) != (op.name in halved):
                cast = definition.node.add(
                    name=f"{op.name}/cast{place}", op="Cast", input=[tensor.name]
                )
                for end, name in (("SrcT", tensor.op.name), ("DstT", op.name)):
                    cast.attr[end].type = (
                        tf.bfloat16 if name in halved else tf.float32
                    ).as_datatype_enum
                nodes[op.name].input[place] = cast.name
    return graphs.imported(definition, flat.inputs[0], flat.outputs[0]) if halved else None


@tf.RegisterGradient(_SILU_GRADIENT)
def _silu_gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor | None]:
    """It reads the sigmoid off the output, as oneDNN's SiLU is six times as quick as a sigmoid.

    Like a ReLU, it has no slope at exactly zero.
    """
    sigmoid = tf.math.divide_no_nan(op.outputs[0], op.inputs[0])
    return [upstream * (sigmoid + op.outputs[0] * (1 - sigmoid)), None]
