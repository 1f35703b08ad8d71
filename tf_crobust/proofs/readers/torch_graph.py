"""The rules for a PyTorch model, once it is traced to ATen ops that change nothing in place."""

import operator
from typing import Any

import numpy as np
import torch

from tf_crobust.proofs.program import Pooling, UnsupportedError
from tf_crobust.proofs.readers import shared
from tf_crobust.proofs.readers.builder import Builder, NoRuleError, Value
from tf_crobust.proofs.readers.shared import constant

_PASSING = ("alias", "detach", "clone", "lift_fresh", "lift_fresh_copy")
_RESHAPING = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
_MOVING = (
    *(*_RESHAPING, "t", "permute", "transpose", "slice", "select", "flip", "expand", "repeat"),
    *("constant_pad_nd", "index", "index_select", "pixel_shuffle", "pixel_unshuffle"),
)
_ARITHMETIC = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"},
    **{"maximum": "maximum", "minimum": "minimum"},
}
_HEADS = {"_softmax": "softmax", "_log_softmax": "log_softmax", "sigmoid": "sigmoid", "log": "log"}
_REDUCING = {"mean": "mean", "amax": "max", "sum": "sum"}
_NORMALISING = (
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
)
# Floats that do not depend on the pixels may come from these too. None holds a sum of any order.
_ON_CONSTANTS = (
    "_to_copy",
    "cat",
    "neg",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "abs",
    "full",
    "scalar_tensor",
)


def read(module: torch.fx.GraphModule, builder: Builder, inputs: Value) -> Value:
    """What the graph returns, for these inputs."""
    module.graph.eliminate_dead_code()
    values: dict[torch.fx.Node, Any] = {}
    sizes = shared.Sizes()
    *nodes, output = module.graph.nodes
    for node in nodes:
        if node.op == "placeholder":
            values[node] = inputs
        elif node.op == "get_attr":
            values[node] = _array(operator.attrgetter(node.target)(module))
        else:
            arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), values.get)
            with shared.naming(str(node.target), node.name):
                values[node] = _result(builder, node, arguments, keywords, sizes)
    if not isinstance(scores := values[output.args[0]], Value):
        raise UnsupportedError("its scores do not depend on the pixels")
    return scores


def _result(
    builder: Builder, node: torch.fx.Node, arguments: Any, keywords: Any, sizes: shared.Sizes
) -> Any:
    op = node.target
    first: Any = arguments[0] if arguments else None
    if op is operator.getitem:
        if arguments[1] >= len(first):
            raise NoRuleError("reads a further output of an op")
        return first[arguments[1]]
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        raise NoRuleError
    kind = op._opname
    if kind in _PASSING:
        return first

    def run(*new: Any) -> np.ndarray:
        given = torch.fx.node.map_aggregate((*new, *arguments[len(new) :]), _tensor)
        return _array(op(*given, **{k: v for k, v in keywords.items() if k != "device"}))

    if not any(
        isinstance(value, Value) for value in torch.utils._pytree.tree_leaves(list(arguments))
    ):
        if kind not in (*_ON_CONSTANTS, *_MOVING, *_ARITHMETIC):
            raise NoRuleError
        result = run()
        if kind in _RESHAPING:
            sizes.note(result, "reshape", first)
        elif kind in ("add", "sub", "mul") and not keywords:
            sizes.note(result, _ARITHMETIC[kind], *arguments)
        return result
    shared.refuse_other_type(str(torch.utils._pytree.tree_leaves(node.meta["val"])[0].dtype)[6:])
    # Every argument by its name in the op's schema, with the defaults filled in.
    given = {part.name: part.default_value for part in op._schema.arguments}
    given |= dict(zip(given, arguments, strict=False)) | keywords
    if kind == "cat" and all(isinstance(part, Value) for part in first):
        return builder.moved(lambda *new: run(list(new)), *first)
    if kind in _ARITHMETIC and given.get("alpha", 1) == 1 and not given.get("rounding_mode"):
        return shared.arithmetic(builder, _ARITHMETIC[kind], first, arguments[1], sizes)
    if (
        kind == "addmm"
        and given["alpha"] == given["beta"] == 1
        and isinstance(given["mat1"], Value)
    ):
        product = builder.product(given["mat1"], constant(given["mat2"]))
        return shared.arithmetic(builder, "add", product, first, sizes)
    if not isinstance(first, Value):
        raise NoRuleError
    for other in torch.utils._pytree.tree_leaves(list(arguments[1:])):
        constant(other)
    if kind in _MOVING and not given.get("value") and "dtype" not in given:
        return builder.moved(run, first)
    return _computed(builder, kind, first, given)


def _computed(builder: Builder, kind: str, value: Value, given: dict[str, Any]) -> Any:
    if kind == "_to_copy":
        return value
    if kind in _HEADS:
        return builder.headed(value, _HEADS[kind], given.get("dim", -1))
    if kind in ("relu", "leaky_relu"):
        return builder.rectified(value, float(np.float32(given.get("negative_slope", 0.0))))
    if kind in ("hardtanh", "clamp", "clamp_min", "clamp_max"):
        low, high = (given.get(name, given.get(f"{name}_val")) for name in ("min", "max"))
        ends = (-np.inf if low is None else low), (np.inf if high is None else high)
        return builder.clipped(value, *map(np.float32, ends))
    if kind == "neg":
        return builder.scaled(value, -1.0)
    if kind == "rsub" and given["alpha"] == 1:
        return builder.scaled(value, -1.0, given["other"])
    if kind == "mm":
        return builder.product(value, given["mat2"])
    if kind in _NORMALISING and not given.get("training") and given["running_mean"] is not None:
        gain, offset = (
            old if given[n] is None else given[n] for n, old in (("weight", 1), ("bias", 0))
        )
        statistics = gain, offset, given["running_mean"], given["running_var"]
        return [shared.normalised(builder, value, 1, statistics, given["eps"])]
    if kind in _REDUCING:
        axes = given.get("dim") or range(value.places.ndim)
        return builder.reduced(value, _REDUCING[kind], axes, given.get("keepdim", False))
    if (
        kind in ("convolution", "_convolution")
        and not given["transposed"]
        and value.places.ndim == 4
    ):
        settings = _pair(given["stride"]), _padding(given), _pair(given["dilation"])
        return shared.convolved_channels_first(
            builder, value, given["weight"], given["bias"], *settings
        )
    if kind in ("_adaptive_avg_pool2d", "adaptive_max_pool2d"):
        size, left = np.divmod(value.places.shape[-2:], given["output_size"])
        if left.any():
            raise NoRuleError("has windows of several sizes")
        given = {"kernel_size": size.tolist(), "stride": None, "padding": 0, "ceil_mode": False}
    elif kind not in ("max_pool2d_with_indices", "avg_pool2d"):
        raise NoRuleError
    if _pair(given.get("dilation", 1)) != (1, 1) or given.get("divisor_override"):
        raise NoRuleError("is dilated, or has a divisor of its own")
    sides, strides = _pair(given["kernel_size"]), _pair(given["stride"] or given["kernel_size"])
    pool, counts = (
        Pooling("max" in kind, sides, strides, _padding(given)),
        given.get("count_include_pad"),
    )
    result = shared.pooled_channels_first(builder, value, pool, given["ceil_mode"], bool(counts))
    return [result] if pool.is_max else result


def _pair(sides: Any) -> tuple[int, int]:
    down, across = np.broadcast_to(sides, 2).tolist()
    return down, across


def _padding(given: dict[str, Any]) -> Any:
    return tuple((side, side) for side in _pair(given["padding"]))


def _tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _array(tensor: Any) -> np.ndarray:
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError("it has a branch or a loop")
    if tensor.dtype == torch.bfloat16 or tensor.is_quantized:
        shared.refuse_other_type(str(tensor.dtype).removeprefix("torch."))
    return tensor.detach().cpu().numpy()
