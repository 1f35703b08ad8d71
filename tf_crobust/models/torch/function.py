"""A PyTorch forward pass as a function of NumPy arrays, and of TensorFlow's tensors."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from torch.nn import functional

from tf_crobust.models.protocol import Scores, on_host
from tf_crobust.models.torch.settings import full_precision

Forward = Callable[[torch.Tensor], torch.Tensor]
OnArrays = Callable[[np.ndarray], np.ndarray]


class _CachedBfloat16Weights(torch.overrides.TorchFunctionMode):
    """Keeps the copies of the weights in bfloat16, which autocast would make anew in every pass."""

    def __init__(self, layout: torch.memory_format) -> None:
        super().__init__()
        self._layout, self._copies = layout, dict[torch.Tensor, torch.Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weight = args[1] if func in (functional.conv2d, functional.linear) and args[1:] else None
        if isinstance(weight, torch.nn.Parameter) and torch.is_autocast_enabled(weight.device.type):
            if weight not in self._copies:
                layout = self._layout if weight.ndim == 4 else torch.preserve_format
                with torch.inference_mode(False):
                    self._copies[weight] = weight.detach().bfloat16(memory_format=layout)
            args = args[0], self._copies[weight], *args[2:]
        return func(*args, **kwargs or {})


class TorchFunction:
    """Gives scores and their gradients.

    Args:
        like: a tensor of the type, and on the device, that `forward` takes.
        channels_last: lay the input out so. Verdicts never do, as it can change the function.
        quick: compute in bfloat16 wherever PyTorch thinks that safe.
    """

    def __init__(
        self, forward: Forward, like: torch.Tensor, channels_last: bool = False, quick: bool = False
    ) -> None:
        self._call, self._like, self._quick = forward, like, quick
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        self._lock, self._expects_gradient = threading.Lock(), False
        self._last: tuple[np.ndarray, Any, Any] | None = None
        self._weights = _CachedBfloat16Weights(self._layout) if quick else contextlib.nullcontext()

    def scores(self, images: np.ndarray) -> np.ndarray:
        """The class scores. While gradients are being asked for, it keeps what they need."""
        with self._lock, full_precision():
            inputs, outputs = self._forward(images, self._expects_gradient)
            self._last = (images.copy(), inputs, outputs) if self._expects_gradient else None
            self._expects_gradient = False
            return outputs.detach().float().cpu().numpy()

    def gradient(self, images: np.ndarray, slope: np.ndarray) -> np.ndarray:
        """A slope in the scores, carried back to the images. It is zero if there is no way back."""
        with self._lock, full_precision():
            last, self._last, self._expects_gradient = self._last, None, True
            is_known = last is not None and np.array_equal(last[0], images)
            inputs, outputs = last[1:] if last and is_known else self._forward(images, True)
            if not outputs.requires_grad:
                return np.zeros_like(images)
            slopes = torch.tensor(slope).to(outputs).reshape(outputs.shape)
            [found] = torch.autograd.grad(outputs, inputs, slopes, materialize_grads=True)
            return np.ascontiguousarray(found.float().cpu().numpy())

    def differentiable(self, scores: OnArrays | None = None) -> Scores:
        """As a function of tensors. `scores` takes the place of its own, and not its gradient."""

        @tf.custom_gradient
        def call(images: tf.Tensor) -> Any:
            def backward(slope: tf.Tensor) -> tf.Tensor:
                return tf.ensure_shape(on_host(self.gradient)(images, slope), images.shape)

            return on_host(scores or self.scores)(images), backward

        return call

    def _forward(self, images: np.ndarray, with_gradient: bool) -> tuple[Any, Any]:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(with_gradient),
            torch.autocast(self._like.device.type, torch.bfloat16, self._quick),
            self._weights,
        ):
            inputs = torch.tensor(images).to(self._like).requires_grad_(with_gradient)
            return inputs, self._call(inputs.clone(memory_format=self._layout))
