"""The rules for a PyTorch model, once it is traced to ATen ops that change nothing in place."""

import operator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from tf_crobust.proofs.program import Pooling, UnsupportedError
from tf_crobust.proofs.readers import shared
from tf_crobust.proofs.readers.builder import Builder, NoRuleError, Value
from tf_crobust.proofs.readers.shared import Attributes, constant

_PASSING = ("alias", "detach", "clone", "lift_fresh", "lift_fresh_copy")
_RESHAPING = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
_MOVING = (
    *(*_RESHAPING, "t", "permute", "transpose", "slice", "select", "flip", "expand", "repeat"),
    *("constant_pad_nd", "index", "index_select", "pixel_shuffle", "pixel_unshuffle"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
)
_SPLITTING = ("split", "split_with_sizes", "unsafe_split", "unbind")
_JOINING = ("cat", "stack")
_ARITHMETIC = {name: name[:3] for name in ("add", "sub", "mul", "div", "maximum", "minimum")}
_HEADS = {"_softmax": "softmax", "_log_softmax": "log_softmax", "sigmoid": "sigmoid", "log": "log"}
_REDUCING = {"mean": "mean", "amax": "max", "sum": "sum"}
_NORMALISING = (
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
)
# Floats that do not depend on the pixels may come from these too. None holds a sum of any order.
_ON_CONSTANTS = ("_to_copy", "neg", "sqrt", "rsqrt", "reciprocal", "abs", "full", "scalar_tensor")
# These say how a result is held, and that it is float32 is checked for every op.
_STORAGE = ("dtype", "layout", "device", "memory_format", "pin_memory", "non_blocking")


def read(module: torch.fx.GraphModule, builder: Builder, inputs: Value) -> Any:
    """What the graph returns, for these inputs."""
    module.graph.eliminate_dead_code()
    values: dict[torch.fx.Node, Any] = {}
    *nodes, output = module.graph.nodes
    for node in nodes:
        if node.op == "placeholder":
            values[node] = inputs
        elif node.op == "get_attr":
            values[node] = _array(operator.attrgetter(node.target)(module))
        else:
            arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), values.get)
            given = _attributes(node.target, arguments, keywords)
            with shared.applying_rule(str(node.target), node.name, given):
                values[node] = _result(builder, node, given, arguments, keywords)
    return values[output.args[0]]


def _attributes(op: Any, arguments: Any, keywords: Any) -> Attributes:
    """The arguments after the first, by their names in the op's schema."""
    schema = op._schema.arguments if isinstance(op, torch._ops.OpOverload) else []
    defaults = {part.name: part.default_value for part in schema[1:]}
    given = Attributes(dict(zip(defaults, arguments[1:], strict=False)) | keywords, defaults)
    given.ignore(*_STORAGE)
    return given


def _result(
    builder: Builder, node: torch.fx.Node, given: Attributes, arguments: Any, keywords: Any
) -> Any:
    op = node.target
    first: Any = arguments[0] if arguments else None
    if op is operator.getitem:
        if arguments[1] >= len(first):
            raise NoRuleError("reads an output that has no rule")
        return first[arguments[1]]
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        raise NoRuleError
    kind = op._opname
    if kind in _PASSING:
        return first

    def run(*new: Any) -> Any:
        """The op itself, with all its arguments but these first ones."""
        given.delegate()
        tensors = torch.fx.node.map_aggregate((*new, *arguments[len(new) :]), _tensor)
        on_host = {name: value for name, value in keywords.items() if name != "device"}
        return tree_map(_array, op(*tensors, **on_host))

    if not any(isinstance(value, Value) for value in tree_leaves(list(arguments))):
        if kind not in (*_ON_CONSTANTS, *_MOVING, *_SPLITTING, *_JOINING, *_ARITHMETIC):
            raise NoRuleError
        result, made_by = run(), "reshape" if kind in _RESHAPING else _ARITHMETIC.get(kind)
        builder.magnitudes.note(result, made_by, arguments)
        return result
    outputs = tree_leaves(node.meta["val"])
    shared.refuse_other_type(str(outputs[0].dtype).removeprefix("torch."))
    if kind in _JOINING and all(isinstance(part, Value) for part in first):
        return builder.moved(lambda *new: run(list(new)), *first)
    if kind in _ARITHMETIC:
        return shared.arithmetic(builder, _ARITHMETIC[kind], first, given.get("other"))
    if kind == "addmm" and isinstance(given.get("mat1"), Value):
        product = builder.product(given.get("mat1"), constant(given.get("mat2")))
        return shared.arithmetic(builder, "add", product, first)
    if not isinstance(first, Value):
        raise NoRuleError
    for other in tree_leaves(list(arguments[1:])):
        constant(other)
    if kind in _SPLITTING:
        return [builder.moved(lambda new, n=n: run(new)[n], first) for n in range(len(outputs))]
    if kind in _MOVING and op._overloadname != "dtype":
        return builder.moved(run, first)
    return _computed(builder, kind, given, first)


def _computed(builder: Builder, kind: str, given: Attributes, value: Value) -> Any:
    if kind == "_to_copy":
        return value
    if kind in _HEADS:
        given.one_of("half_to_float", None, False)
        return builder.headed(value, _HEADS[kind], given.get("dim", -1))
    if kind in ("relu", "leaky_relu"):
        return builder.rectified(value, float(np.float32(given.get("negative_slope", 0.0))))
    if kind in ("hardtanh", "clamp", "clamp_min", "clamp_max"):
        low = given.get("min", given.get("min_val", -np.inf))
        high = given.get("max", given.get("max_val", np.inf))
        return builder.clipped(value, np.float32(low), np.float32(high))
    if kind in ("neg", "rsub"):
        return builder.scaled(value, -1.0, given.get("other", 0.0))
    if kind == "mm":
        return builder.product(value, given.get("mat2"))
    if kind in _NORMALISING and given.get("running_mean") is not None:
        given.one_of("training", None, False)
        given.ignore("momentum", "exponential_average_factor")
        moments = given.get("running_mean"), given.get("running_var")
        statistics = given.get("weight", 1), given.get("bias", 0), *moments
        epsilon = given.get("eps", given.get("epsilon"))
        return [shared.normalised(builder, value, 1, statistics, epsilon)]
    if kind in _REDUCING:
        axes = given.get("dim") or range(value.places.ndim)
        return builder.reduced(value, _REDUCING[kind], axes, given.get("keepdim", False))
    if kind in ("convolution", "_convolution"):
        given.one_of("transposed", False)
        given.ignore("output_padding", "groups")  # Without transposing, the weights say as much.
        given.ignore("benchmark", "deterministic", "cudnn_enabled", "allow_tf32")
        operands = value, given.get("weight"), given.get("bias")
        settings = _pair(given.get("stride")), _padding(given), _pair(given.get("dilation"))
        return shared.convolved_channels_first(builder, *operands, *settings)
    if kind in ("_adaptive_avg_pool2d", "adaptive_max_pool2d"):
        size, left = np.divmod(value.places.shape[-2:], given.get("output_size"))
        if left.any():
            raise NoRuleError("has windows of several sizes")
    elif kind in ("max_pool2d_with_indices", "avg_pool2d"):
        size = given.get("kernel_size")
    else:
        raise NoRuleError
    pool = Pooling("max" in kind, _pair(size), _pair(given.get("stride") or size), _padding(given))
    options = given.get("ceil_mode"), given.get("count_include_pad")
    result = shared.pooled_channels_first(builder, value, pool, *options)
    return [result] if pool.is_max else result


def _pair(sides: Any) -> tuple[int, int]:
    down, across = np.broadcast_to(sides, 2).tolist()
    return down, across


def _padding(given: Attributes) -> Any:
    return tuple((side, side) for side in _pair(given.get("padding", 0)))


def _tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _array(tensor: Any) -> np.ndarray:
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError("it has a branch or a loop")
    if tensor.dtype == torch.bfloat16 or tensor.is_quantized:
        shared.refuse_other_type(str(tensor.dtype).removeprefix("torch."))
    return tensor.detach().cpu().numpy()
