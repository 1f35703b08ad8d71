"""Read and rewrite a model's graph: find its logits, and bypass steps that have no gradient."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tf_crobust.models.protocol import Head
from tf_crobust.runtime import thin_convolution

_PASSING = ("Identity", "EnsureShape", "Cast", "StopGradient")
_SHAPING = ("Reshape", "Squeeze", "ExpandDims")
_READING_SHAPE = ("Shape", "Size", "Rank")
_HEADS = ("Softmax", "Sigmoid", "LogSoftmax")
_STAIRS = ("Round", "Rint", "Floor", "Ceil", "Sign")
_BARRIERS = ("StopGradient", "PreventGradient", "IdentityN")
_AUGMENTATION = re.compile(
    r"random_(rotation|flip|zoom|translation|crop|contrast|brightness|shear)"
)
_HALF = (tf.float16, tf.bfloat16)


def frozen(function: Any) -> Any | None:
    """One flat graph with the weights as constants; None for a model that keeps state."""
    try:
        flat = convert_variables_to_constants_v2(function, False, aggressive_inlining=True)
        if any("Assign" in op.type or "PyFunc" in op.type for op in flat.graph.get_operations()):
            return None
        return imported(flat.graph.as_graph_def(), flat.inputs[0], flat.outputs[0])
    except Exception:
        return None


def up_to_logits(flat: Any) -> tuple[Any, Head | None]:
    """The graph without the softmax or sigmoid at its end, if it has one."""
    tensor, is_exact = flat.outputs[0], True
    while True:
        is_exact &= tensor.dtype in (tf.float32, tf.float64)
        if tensor.op.type not in (*_PASSING, *_SHAPING, "Log"):
            break
        tensor = tensor.op.inputs[0]
    if tensor.op.type not in _HEADS:
        return flat, None
    with flat.graph.as_default():
        logits = tf.reshape(tensor.op.inputs[0], [-1, flat.outputs[0].shape[1]])
    headless = imported(flat.graph.as_graph_def(), flat.inputs[0], logits)
    return headless, Head(tensor.op.type == "Sigmoid", is_exact)


def computes_in_half(flat: Any) -> bool:
    """Whether any of its tensors is in float16 or bfloat16."""
    return any(out.dtype in _HALF for op in flat.graph.get_operations() for out in op.outputs)


def augmentations(function: Any) -> list[str]:
    """The kinds of Keras's random preprocessing layers that run in a traced model."""
    definition = function.graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    found = {kind for node in nodes for kind in _AUGMENTATION.findall(node.name)}
    return sorted(f"Random{kind.title()}" for kind in found)


def divides_by_255(flat: Any) -> bool:
    """Whether the first arithmetic on the input brings 0–255 down to a range of 1 or 2."""
    tensor = flat.inputs[0]
    while readers := [op for op in tensor.consumers() if op.type != "Shape"]:
        op = readers[0]
        if op.type in ("Mul", "RealDiv"):
            factor = tf.get_static_value(op.inputs[1])
            sizes = (255, 127.5) if op.type == "RealDiv" else (1 / 255, 1 / 127.5)
            return factor is not None and any(np.allclose(factor, size) for size in sizes)
        if op.type not in (*_PASSING, *_SHAPING, "Transpose"):
            break
        tensor = op.outputs[0]
    return False


def with_bypasses(flat: Any) -> tuple[Any, list[str]] | None:
    """A copy with the same values whose gradient passes straight through steps, and their kinds."""
    moving = {flat.inputs[0].name}
    detours: dict[str, Any] = {}
    kinds = set()

    def open_way(tensor: tf.Tensor) -> tf.Tensor:
        return detours.get(tensor.name, [tensor])[0]

    with flat.graph.as_default():
        for op in flat.graph.get_operations():
            if op.type in _READING_SHAPE or not any(t.name in moving for t in op.inputs):
                continue
            moving.update(output.name for output in op.outputs)
            for place, output in enumerate(op.outputs):
                # Read before the detour is built, as it reads this tensor too.
                readers = {reader.name for reader in output.consumers()}
                detour = _detour(op, place, lambda tensor: tensor.name in moving, open_way)
                if detour is not None:
                    detours[output.name] = (detour, readers)
                    # TensorFlow gives SiLU a custom gradient for that alone, so it hides nothing.
                    saves_memory = op.type == "IdentityN" and is_silu(op.inputs[0].op)
                    kinds |= set() if saves_memory else {op.type}
    if not detours:
        return None
    definition = flat.graph.as_graph_def()
    for node in definition.node:
        for place, name in enumerate(node.input):
            detour, readers = detours.get(name if ":" in name else f"{name}:0", (None, ()))
            if node.name in readers:
                node.input[place] = detour.name
    return imported(definition, flat.inputs[0], open_way(flat.outputs[0])), sorted(kinds)


def is_silu(op: tf.Operation) -> bool:
    """Whether it is x · sigmoid(x), or x · sigmoid(1 · x) as TensorFlow writes it."""
    if op.type != "Mul" or op.inputs[1].op.type != "Sigmoid":
        return False
    gate = op.inputs[1].op.inputs[0]
    if gate.op.type == "Mul" and np.array_equal(tf.get_static_value(gate.op.inputs[0]), 1):
        gate = gate.op.inputs[1]
    return gate is op.inputs[0]


def _detour(
    op: tf.Operation,
    place: int,
    moves: Callable[[tf.Tensor], bool],
    open_way: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor | None:
    """`open_way` gives a tensor's own detour, for steps that follow one another."""
    output = op.outputs[place]
    if not output.dtype.is_floating:
        return None
    if op.type in _BARRIERS:
        return tf.identity(open_way(op.inputs[place]))
    source, slope = op.inputs[0], 1.0
    if op.type in ("Select", "SelectV2") and not any(map(moves, op.inputs[1:])):
        slope = op.inputs[1] - op.inputs[2]
    elif op.type not in (*_STAIRS, "FloorDiv") and (op.type != "Cast" or source.dtype.is_floating):
        return None
    while not source.dtype.is_floating:  # Back through integers and comparisons.
        step = source.op
        side = next(side for side, tensor in enumerate(step.inputs) if moves(tensor))
        if step.type.startswith(("Less", "Greater")) and step.type.startswith("Less") != side:
            slope = -slope
        source = step.inputs[side]
    if not source.shape.is_compatible_with(output.shape):
        return None
    nothing = tf.cast(open_way(source) - tf.stop_gradient(source), output.dtype)
    return tf.stop_gradient(op.outputs[place]) + slope * nothing


def imported(definition: Any, feed: tf.Tensor, fetch: tf.Tensor) -> Any:
    """A new function from `feed` to `fetch`, which are known in the graph by their names."""
    for node in definition.node:
        node.device = ""
        thin_convolution.mark(node)

    def run(images: tf.Tensor) -> tf.Tensor:
        [scores] = tf.graph_util.import_graph_def(definition, {feed.name: images}, [fetch.name], "")
        return tf.cast(scores, tf.float32)

    spec = tf.TensorSpec(feed.shape, name="crobust_pixels")
    whole = tf.compat.v1.wrap_function(run, [spec])
    return whole.prune(whole.inputs[0], whole.outputs[0])
