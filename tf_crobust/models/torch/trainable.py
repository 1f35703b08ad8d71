"""A PyTorch module as a Keras network, so that our defences, loop and checkpoints can train it.

Keras holds the weights, and lends them to the module for each pass. The module's own stay as they
were.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

from tf_crobust.errors import UserError
from tf_crobust.models.outputs import by_key, class_scores
from tf_crobust.models.torch.copies import before_head
from tf_crobust.models.torch.layout import allows_channels_last
from tf_crobust.models.torch.settings import in_eval_mode
from tf_crobust.runtime import compat

# Lending weights changes the module for a while, and PyTorch has one random state.
_LOCK = threading.RLock()


def as_network(module: Any, input_shape: tuple[int, ...], name: str) -> keras.Model:
    """A Keras model that takes what the module takes, and gives the logits behind its scores."""
    parts = list(module.modules())
    is_fixed = any(
        isinstance(p, torch.jit.ScriptModule) or ".quantized" in type(p).__module__ for p in parts
    )
    if is_fixed or not list(module.parameters()):
        raise UserError(f"{name} can be evaluated, but not trained: it is scripted or quantised.")
    inputs = keras.Input(input_shape)
    return keras.Model(inputs, ModuleLayer(module, input_shape, name)(inputs))


def state_dict_of(network: keras.Model) -> dict[str, torch.Tensor]:
    """The state dict of the module within a network, with the network's weights."""
    [layer] = [each for each in compat.all_layers(network) if isinstance(each, ModuleLayer)]
    return layer.passes.state_dict([variable.numpy() for variable in layer.lent])


class ModuleLayer(keras.layers.Layer):
    """Holds a variable for each of a module's parameters and running statistics."""

    def __init__(self, module: Any, input_shape: tuple[int, ...], name: str) -> None:
        super().__init__(dtype="float32")
        self.passes = _Passes(module, input_shape, name)
        self.seed_generator = keras.random.SeedGenerator(0)
        self.supports_jit, self.built = False, True
        self.lent = [self._variable_for(tensor) for tensor in self.passes.tensors.values()]

    def _variable_for(self, tensor: torch.Tensor) -> Any:
        value = tensor.detach().float().cpu()
        # As a matrix with a row for each output, a kernel suits Muon.
        value = value.flatten(1) if value.ndim > 2 else value
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        variable = self.add_weight(
            shape=tuple(value.shape), initializer="zeros", trainable=is_parameter
        )
        variable.assign(value.numpy())
        variable.trainable = is_parameter and tensor.requires_grad
        return variable

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """A logit for each of the module's scores."""
        return input_shape[0], self.passes.num_outputs

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """The logits. In training, the module's batch norm updates its statistics."""
        passes, count = self.passes, self.passes.num_parameters
        learns = [variable.trainable for variable in self.lent[:count]] if training else None
        values = [tf.convert_to_tensor(variable) for variable in self.lent]
        seed = self.seed_generator.next() if training else tf.zeros(2, tf.int32)
        site = _CallSite(passes, learns)

        @tf.custom_gradient
        def through_module(*differentiable: tf.Tensor) -> Any:
            arguments = [seed, *differentiable, *values[len(differentiable) - 1 :]]
            types = [tf.float32] * (1 + (len(values) - count if training else 0))
            outputs = tf.nest.flatten(tf.numpy_function(site.forward, arguments, types))

            def backward(slope: tf.Tensor, *_: Any) -> list[tf.Tensor]:
                site.keeps_graph = True
                types = [tf.float32] * len(differentiable)
                found = tf.nest.flatten(
                    tf.numpy_function(site.backward, [slope, *arguments], types)
                )
                return [
                    tf.ensure_shape(g, x.shape) for g, x in zip(found, differentiable, strict=True)
                ]

            return outputs, backward

        logits, *statistics = through_module(inputs, *values[: count if training else 0])
        for variable, value in zip(self.lent[count:], statistics, strict=False):
            variable.assign(tf.reshape(value, variable.shape))
        return tf.ensure_shape(logits, self.compute_output_shape(inputs.shape))


class _Passes:
    """Runs a module on weights that are given as arrays."""

    def __init__(self, module: Any, input_shape: tuple[int, ...], name: str) -> None:
        self._module, self._lent = module, dict[str, torch.Tensor]()
        stored = module.state_dict().keys()
        statistics = {
            n: b for n, b in module.named_buffers() if n in stored and b.is_floating_point()
        }
        self.tensors = dict(module.named_parameters()) | statistics
        self.num_parameters = len(self.tensors) - len(statistics)
        self._like = next(module.parameters()).detach()
        sample = np.random.default_rng(0).random((2, *input_shape), np.float32)
        with in_eval_mode(module), torch.no_grad():
            outputs = module(torch.tensor(sample).to(self._like))
            self.num_outputs = (
                class_scores(outputs, None)[0].numel() if len(by_key(outputs)) < 2 else 0
            )
            if not self.num_outputs:
                raise UserError(
                    f"{name} has several outputs, and training would change them all: build a "
                    "module that returns the class scores alone."
                )
        with in_eval_mode(module):
            self._logits = before_head(self._scores, self._like, sample)
            is_last = allows_channels_last(self._scores, self._like, sample)
        self._layout = torch.channels_last if is_last else torch.contiguous_format

    def run(
        self,
        seed: np.ndarray,
        arrays: Sequence[np.ndarray],
        learns: list[bool] | None,
        tracks: bool,
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The logits, and the input and the weights as tensors. `learns` is None in inference."""
        shapes = [arrays[0].shape, *(tensor.shape for tensor in self.tensors.values())]
        tensors = [
            torch.tensor(a).to(self._like).view(s) for a, s in zip(arrays, shapes, strict=True)
        ]
        for tensor, is_wanted in zip(tensors, [learns is None, *(learns or ())], strict=False):
            tensor.requires_grad_(tracks and is_wanted)
        with _LOCK, self._in_mode(learns), torch.random.fork_rng(), torch.set_grad_enabled(tracks):
            torch.manual_seed(int(seed.astype(np.uint32).view(np.uint64)[0]))
            self._lent = dict(zip(self.tensors, tensors[1:], strict=True))
            logits = self._logits(tensors[0].clone(memory_format=self._layout))
        return logits.reshape(len(arrays[0]), -1), tensors

    def state_dict(self, arrays: Sequence[np.ndarray]) -> dict[str, torch.Tensor]:
        """The module's, with these weights in its own types."""
        new = {
            id(t): torch.tensor(a).view(t.shape)
            for a, t in zip(arrays, self.tensors.values(), strict=True)
        }
        return {
            name: new.get(id(tensor), tensor).detach().to("cpu", tensor.dtype).contiguous().clone()
            for name, tensor in self._module.state_dict(keep_vars=True).items()
        }

    def _scores(self, inputs: torch.Tensor) -> torch.Tensor:
        counters = {n: b.clone() for n, b in self._module.named_buffers() if n not in self.tensors}
        return class_scores(
            torch.func.functional_call(self._module, self._lent | counters, inputs), None
        )

    @contextlib.contextmanager
    def _in_mode(self, learns: list[bool] | None) -> Iterator[None]:
        """As in Keras, a frozen layer stays in inference, so that its statistics do not move."""
        parameters = zip(self.tensors.values(), learns or (), strict=False)
        frozen = {id(parameter) for parameter, is_trained in parameters if not is_trained}
        with contextlib.ExitStack() as restoring:
            for part in self._module.modules():
                restoring.callback(setattr, part, "training", part.training)
                is_frozen = not frozen.isdisjoint(map(id, part.parameters(recurse=False)))
                part.training = learns is not None and not is_frozen
                if isinstance(part, torch.nn.modules.batchnorm._BatchNorm):
                    restoring.callback(setattr, part, "momentum", part.momentum)
                    part.momentum = max(part.momentum or 0, 0.1)
            yield


class _CallSite:
    """One call of the module in a graph. If that has a gradient, it keeps the last pass for it."""

    def __init__(self, passes: _Passes, learns: list[bool] | None) -> None:
        self._passes, self._learns = passes, learns
        self.keeps_graph = False
        self._last: tuple[np.ndarray, torch.Tensor, list[torch.Tensor]] | None = None

    def forward(self, seed: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        logits, tensors = self._passes.run(seed, arrays, self._learns, self.keeps_graph)
        self._last = (arrays[0].copy(), logits, tensors) if self.keeps_graph else None
        statistics = tensors[1 + len(self._learns) :] if self._learns else []
        return list(map(_as_array, [logits, *statistics]))

    def backward(
        self, slope: np.ndarray, seed: np.ndarray, *arrays: np.ndarray
    ) -> list[np.ndarray]:
        last, self._last = self._last, None
        is_known = last is not None and np.array_equal(last[0], arrays[0])
        logits, tensors = (
            last[1:] if last and is_known else self._passes.run(seed, arrays, self._learns, True)
        )
        tensors = tensors[: 1 + len(self._learns or ())]
        if logits.requires_grad:
            logits.backward(torch.tensor(slope).to(logits))
        return [
            np.zeros_like(array)
            if tensor.grad is None
            else _as_array(tensor.grad).reshape(array.shape)
            for tensor, array in zip(tensors, arrays, strict=False)
        ]


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().contiguous().numpy()
