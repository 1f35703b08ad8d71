"""Watch a PyTorch forward pass, to find its logits and to pass gradients through its steps."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

_HEADS = ("softmax", "log_softmax", "sigmoid", "expit")
_STAIRS = ("round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "floor_divide", "floordiv")
_CASTS = (
    *("to", "to_copy", "type", "type_as", "byte", "char", "short", "int", "long"),
    *("half", "float", "double", "quantize_per_tensor", "dequantize"),
)
_COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "lt": -1, "le": -1, "less": -1}
# A quantised value further than this many levels from the float one was clipped, and not rounded.
_ROUNDING_LEVELS = 8
# A clipped value keeps this share of its slope, so that an attack can bring it back into range.
_LEAK = 0.01


class HeadCall(NamedTuple):
    """One call of a softmax or a sigmoid."""

    name: str
    logits: torch.Tensor
    output: torch.Tensor


class ForwardWatcher(torch.overrides.TorchFunctionMode):
    """Sees every call of a forward pass, and leaves every value as it is.

    Args:
        bypass: pass gradients straight through rounding, casts, comparisons, quantisation,
            `detach` and `no_grad`.

    Attributes:
        heads: the calls that could be the model's head.
        bypassed: the names of the steps that gradients were passed through.
    """

    def __init__(self, bypass: bool) -> None:
        super().__init__()
        self._bypass = bypass
        self.heads: list[HeadCall] = []
        self.bypassed: set[str] = set()
        # Autograd follows only floats, so each other tensor gets a float copy. It is kept with
        # the tensor, so that its id is not used again.
        self._floats: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if name == "wrap_with_set_grad_enabled":  # torch.export's form of `no_grad`.
            with self, torch.set_grad_enabled(args[0] and torch.is_grad_enabled()):
                return args[1](*args[2:])
        if name.strip("_") not in _HEADS:
            return self._call(func, name, args, kwargs)
        with self._recording():
            logits = _plain(self._as_float(args[0] if args else kwargs["input"])).clone()
        output = self._call(func, name, args, kwargs)
        self.heads.append(HeadCall(name.strip("_"), logits, _plain(output).detach().clone()))
        return output

    def _recording(self) -> contextlib.AbstractContextManager[Any]:
        """Leaving inference mode also turns gradients on."""
        return torch.inference_mode(False) if self._bypass else contextlib.nullcontext()

    def _as_float(self, value: Any) -> Any:
        return self._floats.get(id(value), (None, value))[1]

    def _call(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not (self._bypass and args and any(self._as_float(t).requires_grad for t in tensors)):
            return func(*args, **kwargs)
        if not torch.is_grad_enabled():
            self.bypassed.add("no_grad")
        first, kind = args[0], name.strip("_")
        with self._recording():
            if kind in ("detach", "data", "requires_grad", "tensor") and first is tensors[0]:
                self.bypassed.add(kind)
                return first if name != "requires_grad" else func(*args)
            if kind in ("numpy", "array"):
                return func(first.detach(), *args[1:], **kwargs)
            if (kind in _STAIRS or kwargs.get("rounding_mode")) and first.is_floating_point():
                self.bypassed.add(kind)
                value = func(first.detach().clone(), *args[1:], **kwargs).detach()
                value = _with_slope_of(first / args[1] if "div" in kind else first, value)
                return first.copy_(value) if name == f"{kind}_" else value
            return self._through_other_types(func, kind, args, kwargs)

    def _through_other_types(self, func: Any, kind: str, args: Any, kwargs: Any) -> Any:
        """Repeats a call on the float copies, if it takes or gives integers or quantised values."""
        is_quantised = str(func).startswith("quantized.")
        real = tree_map(_detached, args) if is_quantised or "quantize" in kind else args
        result = func(*real, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        has_copies = any(id(leaf) in self._floats for leaf in tree_leaves((args, kwargs)))
        makes_copy = kind in (*_CASTS, *_COMPARISONS) and not result.is_floating_point()
        if not (has_copies or makes_copy or is_quantised):
            return result
        args, kwargs = tree_map(self._as_float, (args, kwargs))
        try:
            smooth = _in_floats(func, kind, is_quantised)(*args, **kwargs)
            copy = _with_slope_of(_within_range(smooth, result), _plain(result).detach())
        except (RuntimeError, TypeError, AttributeError, IndexError, ValueError):
            return result  # As for an index or a mask, which has no slope to give.
        if not copy.requires_grad:
            return result
        if result.is_floating_point():
            self.bypassed.add("quantisation" if "quant" in str(func) else "a cast from integers")
            return copy
        self._floats[id(result)] = result, copy
        return result


def _name_of(func: Any) -> str:
    owner = func.__self__ if getattr(func, "__name__", "") == "__get__" else func  # A property.
    return getattr(owner, "__name__", "").split(".")[0].removeprefix("special_")


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.is_floating_point() else tensor.float()


def _with_slope_of(smooth: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return value + (smooth - smooth.detach()).to(value).expand_as(value)


def _within_range(smooth: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """A quantised range may stand in for a ReLU, so a value that it clips keeps little slope."""
    if not result.is_quantized:
        return smooth
    is_clipped = (smooth - result.dequantize()).abs() > _ROUNDING_LEVELS * result.q_scale()
    return smooth * torch.where(is_clipped, _LEAK, 1.0)


def _in_floats(func: Any, kind: str, is_quantised: bool) -> Callable[..., torch.Tensor]:
    """The differentiable form of a call."""
    if is_quantised:
        finish = torch.relu if "_relu" in kind and "leaky" not in kind else torch.clone
        return lambda *args, **_: finish(_float_layer(kind, *args))
    if kind in _CASTS:
        return lambda tensor, *_, **__: tensor
    if kind in _COMPARISONS:
        return lambda left, right: _COMPARISONS[kind] * (left - right)
    if kind == "where":
        return lambda condition, yes, no: no + condition * (yes - no)
    return func


def _float_layer(kind: str, inputs: Any, *settings: Any) -> torch.Tensor:
    """What one of PyTorch's quantised operators stands for."""
    family = kind.split("_")[0]
    if family == "linear":
        weight, bias = torch.ops.quantized.linear_unpack(settings[0])
        return functional.linear(inputs, weight.dequantize(), bias)
    if family in ("conv1d", "conv2d"):
        packed, axes = settings[0], slice(2 - int(family[4]), None)
        weight, bias = getattr(torch.ops.quantized, f"{family}_unpack")(packed)
        geometry = packed.stride()[axes], packed.padding()[axes], packed.dilation()[axes]
        convolve = getattr(functional, family)
        return convolve(inputs, weight.dequantize(), bias, *geometry, packed.groups())
    if family == "batch":
        weight, bias, mean, variance, epsilon = settings[:5]
        return functional.batch_norm(inputs, mean, variance, weight, bias, eps=epsilon)
    if family in ("add", "mul", "cat"):
        return getattr(torch, family)(inputs, *settings[:1])
    if kind == "softmax":
        return inputs.softmax(settings[0])
    return getattr(functional, kind)(inputs)
