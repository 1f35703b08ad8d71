"""Make a loaded model a graph from our pixels, [N, H, W, C] in [0, 1], to one tensor of scores."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.config import ModelConfig
from tf_crobust.errors import UserError, first_line
from tf_crobust.models.protocol import Loaded


def agree(first: np.ndarray, second: np.ndarray, tolerance: float = 1e-4) -> bool:
    """Whether two sets of scores differ by no more than rounding."""
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True)


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Scales and lays out the input, and picks the output."""

    model: Loaded
    config: ModelConfig
    image_shape: tuple[int, ...]

    @property
    def fixed_batch(self) -> int | None:
        """The one batch size that the model takes, if it has one."""
        spec = self.model.spec
        return spec.shape[0] if spec is not None and spec.shape.rank else None

    @property
    def input_dtype(self) -> tf.DType:
        """The type of pixel that the model takes."""
        return tf.float32 if self.model.spec is None else self.model.spec.dtype

    def trace(self, sample: np.ndarray) -> Any:
        """A concrete function. Python that a graph cannot hold is called back from inside it."""
        batch = tf.constant(np.resize(sample, (self.fixed_batch or 2, *self.image_shape)))
        call, first = self._first_call(self._feed(batch))
        spec = tf.TensorSpec([self.fixed_batch, *self.image_shape], tf.float32)

        def traced(scores_of: Callable[[tf.Tensor], tf.Tensor]) -> Any:
            function = tf.function(lambda images: scores_of(self._feed(images)), autograph=False)
            return function.get_concrete_function(spec)

        def called_back(inputs: tf.Tensor) -> tf.Tensor:
            scores = tf.py_function(call, [inputs], tf.float32)
            return tf.ensure_shape(scores, [inputs.shape[0], first.shape[1]])

        try:
            graph = traced(lambda inputs: tf.ensure_shape(call(inputs), [None, first.shape[1]]))
            once, twice = graph(batch).numpy(), graph(batch).numpy()
        except Exception:
            return traced(called_back)
        # Tracing turns Python's random draws into constants.
        return graph if agree(first, once, 1e-2) or not agree(once, twice) else traced(called_back)

    def trace_quick(self) -> Callable[[tf.Tensor], tf.Tensor] | None:
        """As `trace`, in the back end's own bfloat16, if it has that."""
        call = self.model.quick_call
        return (lambda images: call(self._feed(images))) if call else None

    def _first_call(self, inputs: tf.Tensor) -> tuple[Callable[[Any], tf.Tensor], np.ndarray]:
        """The model as a function of tensors, though it may want arrays, and its first scores."""
        failures = []
        for convert in (lambda tensor: tensor, lambda tensor: tensor.numpy()):

            def call(tensor: Any, convert: Any = convert) -> tf.Tensor:
                return self._pick(self.model.call(convert(tensor)))

            try:
                return call, call(inputs).numpy()
            except UserError:
                raise
            except Exception as error:
                failures.append(error)
        raise UserError(
            f"{self.model.name} fails on a batch of shape {tuple(inputs.shape)} "
            f"({first_line(failures[0])}): see --image_size, --channels and --channels_first."
        ) from failures[0]

    def _feed(self, images: tf.Tensor) -> tf.Tensor:
        dtype = self.input_dtype
        if not (dtype.is_floating or dtype.is_integer):
            raise UserError(f"{self.model.name} takes {dtype.name}, not pixels: see --signature.")
        images = self.prepare(images)
        return tf.cast(tf.round(images) if dtype.is_integer else images, dtype)

    def prepare(self, images: tf.Tensor) -> tf.Tensor:
        """The model's input, in the pixels' own type. It rises with each pixel, as bounds need."""
        config = self.config
        if config.channel_order == "bgr":
            if self.image_shape[2] != 3:
                raise UserError("--channel_order=bgr needs images of three channels.")
            images = images[..., ::-1]
        if config.input_range == 255:
            images *= 255
        for name in ("input_mean", "input_std"):
            if len(getattr(config, name) or [0]) not in (1, self.image_shape[2]):
                raise UserError(f"--{name} takes one value, or one for each channel.")
        if config.input_mean:
            images -= tf.constant(config.input_mean, images.dtype)
        if config.input_std:
            images /= tf.constant(config.input_std, images.dtype)
        return self._lay_out(images)

    def _lay_out(self, images: tf.Tensor) -> tf.Tensor:
        height, width, channels = self.image_shape
        spec = self.model.spec
        wanted = spec.shape[1:] if spec is not None else tf.TensorShape(None)
        if not (
            self.config.channels_first or self.model.channels_first
        ) and wanted.is_compatible_with(self.image_shape):
            return images
        if wanted.is_compatible_with([channels, height, width]):
            return tf.transpose(images, [0, 3, 1, 2])
        if channels == 1 and wanted.is_compatible_with([height, width]):
            return images[..., 0]
        if wanted.is_compatible_with([math.prod(self.image_shape)]):
            return tf.reshape(images, [-1, math.prod(self.image_shape)])
        raise UserError(
            f"{self.model.name} takes images of shape {tuple(wanted)}, but these are "
            f"{self.image_shape}: see --image_size and --channels."
        )

    def _pick(self, outputs: Any) -> tf.Tensor:
        if isinstance(outputs, list | tuple):
            outputs = {str(place): output for place, output in enumerate(outputs)}
        if isinstance(outputs, Mapping):
            outputs = outputs[self._output_key(outputs)]
        scores = tf.convert_to_tensor(outputs)
        if not scores.dtype.is_floating or scores.shape.rank not in (None, 1, 2):
            raise UserError(
                f"{self.model.name} must return a float score per class; "
                f"got {scores.dtype.name} of shape {scores.shape}."
            )
        scores = tf.cast(scores, tf.float32)
        return tf.expand_dims(scores, 1) if scores.shape.rank == 1 else scores

    def _output_key(self, outputs: Mapping[str, Any]) -> str:
        tensors = {key: tf.convert_to_tensor(output) for key, output in outputs.items()}
        fitting = [key for key, t in tensors.items() if t.dtype.is_floating and t.shape.rank != 1]
        key = self.config.output_key
        if key is None and 1 in (len(fitting), len(outputs)):
            return (fitting or list(outputs))[0]
        if (key or "logits") not in outputs:
            raise UserError(
                f"{self.model.name} returns {', '.join(sorted(outputs))}: "
                "name the class scores with --output_key."
            )
        return key or "logits"
