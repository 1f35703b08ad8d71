"""A PyTorch module, or a function around one. It runs in eval mode, and is left as it was."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from tf_crobust.models.outputs import agree, class_scores
from tf_crobust.models.protocol import Copies, Loaded, on_host
from tf_crobust.models.torch.copies import copies_of
from tf_crobust.models.torch.function import Forward, TorchFunction
from tf_crobust.models.torch.settings import in_eval_mode
from tf_crobust.store import files


class _RefusingAssignment(torch.overrides.TorchFunctionMode):
    """`tensor.data = ...` runs no op, so a trace would leave it out."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__set__:
            raise ValueError("it assigns to a tensor's .data")
        return func(*args, **kwargs or {})


def of_module(module: Any, output_key: str | None) -> Loaded:
    """A module of any kind: plain, quantised, TorchScript or from `torch.export`."""
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    tensors = [t for t in module.state_dict().values() if isinstance(t, torch.Tensor)]
    weights = (t.dequantize() if t.is_quantized else t.detach() for t in tensors)
    digest = files.fingerprint(*(tensor.cpu().double().numpy() for tensor in weights))
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    loaded = of_function(module, output_key, like, _exported_input(module))
    return dataclasses.replace(loaded, fingerprint=f"torch:{digest}", module=module)


def of_function(
    model: Callable[[Any], Any],
    output_key: str | None,
    like: torch.Tensor | None = None,
    spec: tf.TensorSpec | None = None,
) -> Loaded:
    """Anything that takes PyTorch's tensors, of the type and on the device of `like`."""
    like = torch.zeros(0) if like is None else like
    parts = list(model.modules()) if isinstance(model, torch.nn.Module) else []

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        # A model that calls `squeeze()` would lose the axis of a batch of one.
        is_doubled = len(inputs) == 1 and spec is None
        with in_eval_mode(model):
            outputs = model(torch.cat([inputs, inputs]) if is_doubled else inputs)
        scores = class_scores(outputs, output_key)
        return scores[:1] if is_doubled else scores

    def one_at_a_time(inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([forward(image[None]) for image in inputs])

    def copies(sample: np.ndarray) -> Copies:
        is_script = any(isinstance(part, torch.jit.ScriptModule) for part in parts)
        return copies_of(_unscripted(forward, like, sample) if is_script else forward, like, sample)

    def graph(shape: tuple[int, ...]) -> tuple[Any, int]:
        from torch.fx.experimental.proxy_tensor import make_fx

        def guarded(inputs: torch.Tensor) -> torch.Tensor:
            with _RefusingAssignment():
                return forward(inputs)

        def traced(function: Forward) -> Any:
            # Fake tensors have no values, so code that looks at the pixels fails and is not missed.
            trace = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)
            return trace(torch.zeros(shape).to(like))

        # In one go, the rewriting of in-place ops would hide `numpy()` from the fake tensors.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            return traced(torch.func.functionalize(traced(guarded))), shape[0]

    # Dynamic quantisation takes its scale from the whole batch, and so mixes the images.
    mixes = any(".quantized.dynamic" in type(part).__module__ for part in parts)
    scores = on_host(TorchFunction(one_at_a_time if mixes else forward, like).scores)
    return Loaded(scores, spec, copies=copies, channels_first=True, graph=graph)


def _exported_input(module: Any) -> tf.TensorSpec | None:
    """The shape that an exported graph declares, with None where it is free."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    inputs = [node.meta.get("val") for node in nodes if node.op == "placeholder"]
    if len(inputs) != 1 or not isinstance(inputs[0], torch.Tensor):
        return None
    return tf.TensorSpec([side if isinstance(side, int) else None for side in inputs[0].shape])


def _unscripted(forward: Forward, like: torch.Tensor, sample: np.ndarray) -> Forward:
    """TorchScript hides its calls, so they are traced into Python, once for each shape."""
    from torch.fx.experimental.proxy_tensor import make_fx

    @functools.cache
    def traced(shape: torch.Size) -> Forward:
        inputs = torch.tensor(np.resize(sample, shape)).to(like)
        with (
            torch._C.DisableTorchFunction(),
            torch.no_grad(),
            torch.autocast(like.device.type, enabled=False),
            torch.jit.optimized_execution(False),
        ):
            return make_fx(forward)(inputs)

    def in_python(inputs: torch.Tensor) -> torch.Tensor:
        return traced(inputs.shape)(inputs.contiguous())

    try:
        scores = [TorchFunction(call, like).scores(sample) for call in (forward, in_python)]
    except Exception:  # Such as a branch on the pixels, which a trace cannot hold.
        return forward
    return in_python if agree(scores[0], scores[1]) else forward
