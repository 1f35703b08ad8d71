"""Make a loaded model a graph from our pixels, [N, H, W, C] in [0, 1], to one tensor of scores."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.config import ModelConfig
from tf_crobust.errors import UserError, first_line
from tf_crobust.models.keras import graphs
from tf_crobust.models.outputs import agree, class_scores, could_be_scores
from tf_crobust.models.protocol import Loaded


class Layout(NamedTuple):
    """The `shape` in which a model takes one image, and whether its channels come first."""

    shape: tuple[int, ...]
    channels_first: bool


class _NotScoresError(UserError):
    pass


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Scales and lays out the input, and picks the output. `fitted` makes one."""

    model: Loaded
    config: ModelConfig
    image_shape: tuple[int, ...]
    layout: Layout
    num_outputs: int = 0

    @classmethod
    def fitted(cls, model: Loaded, config: ModelConfig, sample: np.ndarray) -> "Adapter":
        """With the first layout, and the first kind of array, that the model accepts."""
        failures: list[Exception] = []
        for variant in _variants(model, config):
            for layout in _layouts(variant, config, sample.shape[1:]):
                adapter = cls(variant, config, sample.shape[1:], layout)
                inputs = adapter._feed(adapter._batch_of(sample))
                try:
                    scores = adapter._scores(inputs, fixed_rows=True)
                except Exception as error:
                    if isinstance(error, UserError) and not isinstance(error, _NotScoresError):
                        raise
                    failures.append(error)
                else:
                    return dataclasses.replace(adapter, num_outputs=scores.shape[1])
        if wrong_outputs := [error for error in failures if isinstance(error, _NotScoresError)]:
            raise wrong_outputs[0]
        raise UserError(
            f"{model.name} fails on images of shape {sample.shape[1:]}, in every layout that was "
            f"tried. Its own message is: {first_line(failures[0])}. If it was made for images of "
            "another shape, give --image_size or --channels."
        ) from failures[0]

    @property
    def fixed_batch(self) -> int | None:
        """The one batch size that the model takes, if it has one."""
        spec = self.model.spec
        return spec.shape[0] if spec is not None and spec.shape.rank else None

    @property
    def input_dtype(self) -> tf.DType:
        """The type of pixel that the model takes."""
        return tf.float32 if self.model.spec is None else self.model.spec.dtype

    def outputs(self, sample: np.ndarray) -> Any:
        """All that the model returns for a batch of these images."""
        return self.model.call(self._feed(self._batch_of(sample)))

    def lacks_255(self, graph: Any | None) -> bool:
        """Whether the model takes pixels from 0 to 255 and no flag says so, going by its graph."""
        if self.config.states_scale or self.model.record is not None:
            return False
        return self.input_dtype.is_integer or (graph is not None and graphs.divides_by_255(graph))

    def trace(self, sample: np.ndarray) -> Any:
        """A concrete function. Python that a graph cannot hold is called back from inside it."""
        batch = self._batch_of(sample)
        first = self._scores(self._feed(batch), fixed_rows=True).numpy()
        spec = tf.TensorSpec([self.fixed_batch, *self.image_shape], tf.float32)

        def traced(scores_of: Callable[[tf.Tensor], tf.Tensor]) -> Any:
            def scores(images: tf.Tensor) -> tf.Tensor:
                return _in_columns(scores_of(self._feed(images)), first.shape[1], self.fixed_batch)

            return tf.function(scores, autograph=False).get_concrete_function(spec)

        def called_back(inputs: tf.Tensor) -> tf.Tensor:
            return tf.py_function(self._scores, [inputs], tf.float32)

        try:
            graph = traced(self._scores)
            once, twice = graph(batch).numpy(), graph(batch).numpy()
        except Exception:
            return traced(called_back)
        # Tracing turns Python's random draws into constants.
        return graph if agree(first, once, 1e-2) or not agree(once, twice) else traced(called_back)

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
        if self.layout.channels_first:
            images = tf.transpose(images, [0, 3, 1, 2])
        is_in_shape = tuple(images.shape[1:]) == self.layout.shape
        return images if is_in_shape else tf.reshape(images, [-1, *self.layout.shape])

    def _batch_of(self, sample: np.ndarray) -> tf.Tensor:
        return tf.constant(np.resize(sample, (self.fixed_batch or 2, *self.image_shape)))

    def _feed(self, images: tf.Tensor) -> tf.Tensor:
        dtype = self.input_dtype
        if not (dtype.is_floating or dtype.is_integer):
            raise UserError(f"{self.model.name} takes {dtype.name}, not pixels: see --signature.")
        images = self.prepare(images)
        return tf.cast(tf.round(images) if dtype.is_integer else images, dtype)

    def _scores(self, inputs: tf.Tensor, fixed_rows: bool = False) -> tf.Tensor:
        """In float32. With `fixed_rows` they are checked, and shaped [N, K]."""
        scores = class_scores(self.model.call(inputs), self.config.output_key)
        scores = tf.convert_to_tensor(
            scores.detach().cpu() if hasattr(scores, "detach") else scores
        )
        if not fixed_rows:
            return tf.cast(scores, tf.float32)
        scores = tf.reshape(scores, [1, -1]) if len(inputs) == 1 else scores
        if not could_be_scores(scores) or len(scores) != len(inputs):
            raise _NotScoresError(
                f"{self.model.name} must return a float score per class; for {len(inputs)} "
                f"images it gave {scores.dtype.name} of shape {scores.shape}. One that gives "
                "class numbers can return them as one-hot rows of floats."
            )
        return tf.reshape(tf.cast(scores, tf.float32), [len(inputs), -1])


def _in_columns(scores: tf.Tensor, count: int, rows: int | None) -> tf.Tensor:
    if scores.shape.rank != 2:
        scores = tf.reshape(scores, [-1, count])
    return tf.ensure_shape(scores, [rows, count])


def _variants(model: Loaded, config: ModelConfig) -> Iterator[Loaded]:
    """A bare function may want TensorFlow's tensors, NumPy's arrays or PyTorch's tensors."""
    yield model
    if model.spec is None and model.fingerprint is None:
        yield dataclasses.replace(model, call=lambda inputs: model.call(inputs.numpy()))
        if "torch" in sys.modules:  # Whoever has a module has imported PyTorch.
            from tf_crobust.models.torch import backend as torch_backend

            function = torch_backend.of_function(model.call, config.output_key)
            yield dataclasses.replace(function, path=model.path)


def _layouts(model: Loaded, config: ModelConfig, image_shape: tuple[int, ...]) -> list[Layout]:
    """Those that fit what the model declares, the likeliest first."""
    height, width, channels = image_shape
    prefers_first, size = config.channels_first or model.channels_first, math.prod(image_shape)
    whole = [Layout(image_shape, False), Layout((channels, height, width), True)]
    layouts = whole[1:] if config.channels_first else whole[:: -1 if prefers_first else 1]
    layouts += [Layout((height, width), False)] * (channels == 1)
    wanted = model.spec.shape[1:] if model.spec is not None else tf.TensorShape(None)
    is_flat = wanted.is_fully_defined() and wanted.num_elements() == max(wanted, default=0) == size
    layouts.append(Layout(tuple(wanted) if is_flat else (size,), prefers_first))
    if fitting := [layout for layout in layouts if wanted.is_compatible_with(layout.shape)]:
        return fitting
    raise UserError(
        f"{model.name} takes images of shape {tuple(wanted)}, but these are "
        f"{image_shape}: see --image_size and --channels."
    )
