"""A PyTorch module, called from TensorFlow's graph. Its gradients are PyTorch's own."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.errors import UserError
from tf_crobust.models.protocol import Loaded
from tf_crobust.store import files


def of_module(module: Any, output_key: str | None) -> Loaded:
    """The module in eval mode, on its own device. It is left as it was."""
    weights = [
        tensor.detach().cpu()
        for tensor in module.state_dict().values()
        if hasattr(tensor, "detach")
    ]
    digest = files.fingerprint(*(tensor.double().numpy() for tensor in weights))
    forwards = {type(part).__qualname__: type(part).forward for part in module.modules()}
    code = [f.__code__.co_code for f in forwards.values() if hasattr(f, "__code__")]
    return Loaded(
        TorchFunction(module, output_key).in_graph(),
        fingerprint=f"torch:{digest}",
        quick_call=TorchFunction(module, output_key, quick=True).in_graph(),
        channels_first=True,
        structure=files.fingerprint(repr(module), *code),
    )


class TorchFunction:
    """A module as a function of NumPy arrays, with its gradient.

    Args:
        quick: compute in bfloat16 wherever PyTorch thinks that safe.
    """

    def __init__(self, module: Any, output_key: str | None, quick: bool = False) -> None:
        self._module, self._output_key, self._quick = module, output_key, quick
        self._lock, self._channels_last = threading.Lock(), True
        self._last: tuple[np.ndarray, Any, Any] | None = None
        self._expects_gradient = False

    def scores(self, images: np.ndarray) -> np.ndarray:
        """The class scores. While gradients are being asked for, it keeps what they need."""
        with self._lock:
            inputs, outputs = self._forward(images, self._expects_gradient)
            self._last = (images.copy(), inputs, outputs) if self._expects_gradient else None
            self._expects_gradient = False
            return outputs.detach().float().cpu().numpy()

    def gradient(self, images: np.ndarray, slope: np.ndarray) -> np.ndarray:
        """A slope in the scores, carried back to the images. It is zero if there is no way back."""
        import torch

        with self._lock:
            last, self._last, self._expects_gradient = self._last, None, True
            inputs, outputs = (
                last[1:]
                if last and np.array_equal(last[0], images)
                else self._forward(images, True)
            )
            if not outputs.requires_grad:
                return np.zeros_like(images)
            slopes = torch.tensor(slope).to(outputs).reshape(outputs.shape)
            [found] = torch.autograd.grad(outputs, inputs, slopes, materialize_grads=True)
            return np.ascontiguousarray(found.float().cpu().numpy())

    def in_graph(
        self, scores: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> Callable[..., Any]:
        """As a differentiable function of tensors. `scores` takes the place of its own."""
        return with_gradient(scores or self.scores, self.gradient)

    def _forward(self, images: np.ndarray, with_gradient: bool) -> tuple[Any, Any]:
        import torch

        tensors = [*self._module.parameters(), *self._module.buffers()]
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(0))
        inputs = torch.tensor(images).to(like).requires_grad_(with_gradient)
        with (
            torch.set_grad_enabled(with_gradient),
            torch.autocast(like.device.type, torch.bfloat16, self._quick),
            torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False),
            _in_eval_mode(self._module),
        ):
            if self._channels_last and inputs.ndim == 4:
                # Convolutions are quicker so, but a module that calls `view` may refuse it.
                with contextlib.suppress(RuntimeError):
                    return inputs, self._picked(inputs.clone(memory_format=torch.channels_last))
                self._channels_last = False
            return inputs, self._picked(inputs.clone())

    def _picked(self, inputs: Any) -> Any:
        return class_scores(self._module(inputs), self._output_key)


def class_scores(outputs: Any, key: str | None) -> Any:
    """The one of a model's outputs that `--output_key` names, or that alone can be meant."""
    if isinstance(outputs, tuple | list):
        outputs = outputs._asdict() if hasattr(outputs, "_asdict") else dict(enumerate(outputs))
    if not isinstance(outputs, Mapping):
        return outputs
    outputs = {str(name): output for name, output in outputs.items() if output is not None}
    fitting = [name for name, output in outputs.items() if getattr(output, "ndim", 0) == 2]
    key = key or ((fitting or list(outputs))[0] if 1 in (len(fitting), len(outputs)) else "logits")
    if key not in outputs:
        raise UserError(
            f"The model returns {', '.join(outputs)}: name the class scores with --output_key."
        )
    return outputs[key]


def with_gradient(
    scores: Callable[[np.ndarray], np.ndarray], gradient: Callable[..., np.ndarray]
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Two functions of NumPy arrays as one differentiable function of tensors."""

    @tf.custom_gradient
    def call(images: tf.Tensor) -> Any:
        def backward(slope: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(
                tf.numpy_function(gradient, [images, slope], images.dtype), images.shape
            )

        if tf.executing_eagerly():  # TensorFlow would wrap an error in one of its own.
            return tf.constant(scores(images.numpy())), backward
        return tf.numpy_function(scores, [images], tf.float32), backward

    return call


@contextlib.contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    training = [part for part in module.modules() if part.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True
