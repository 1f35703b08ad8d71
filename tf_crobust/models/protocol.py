"""What a back end makes of a model, and all that attacks then know of it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_crobust.criterion import Criterion
from tf_crobust.data.training_images import TrainingImages

Scores = Callable[[tf.Tensor], tf.Tensor]
# A randomised model is wrong on an image if it errs in this share of so many draws.
VERDICT_DRAWS, WRONG_SHARE = 16, 0.25


def on_host(function: Callable[..., np.ndarray]) -> Callable[..., tf.Tensor]:
    """A function from NumPy arrays to a float32 one, as a function of tensors."""

    def call(*tensors: tf.Tensor) -> tf.Tensor:
        if tf.executing_eagerly():  # TensorFlow would wrap an error in one of its own.
            return tf.constant(function(*(tensor.numpy() for tensor in tensors)))
        return tf.numpy_function(function, tensors, tf.float32)

    return call


class Head(NamedTuple):
    """The softmax or sigmoid that ends a model. It `is_exact` unless its output is then rounded."""

    is_sigmoid: bool
    is_exact: bool


@dataclasses.dataclass(frozen=True)
class Copies:
    """Forms of a model that are easier to attack. All end before its `head`, if it has one.

    Args:
        plain: with the model's own gradients.
        bypassing: with gradients that pass straight through its `steps`.
        quick: makes `bypassing` (for True) or `plain` in bfloat16, where that can be done.
        no_gradient: why none of them can be differentiated, if that is so.
    """

    plain: Scores
    bypassing: Scores | None = None
    steps: Sequence[str] = ()
    quick: Callable[[bool], Scores | None] = lambda bypassing: None
    head: Head | None = None
    no_gradient: str | None = None

    def after(self, prepare: Scores) -> "Copies":
        """The copies, with their input passed through `prepare` first."""

        def prepared(copy: Scores | None) -> Any:
            return copy and (lambda images: copy(prepare(images)))

        return dataclasses.replace(
            self,
            plain=prepared(self.plain),
            bypassing=prepared(self.bypassing),
            quick=lambda bypassing: prepared(self.quick(bypassing)),
        )


class Guide(NamedTuple):
    """Other logits whose gradients an attack also follows. `name` opens the name of that stage."""

    name: str
    logits: Scores
    compiles: bool = False


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A model as its author made it. Each back end gives one of these.

    Args:
        call: from one batch of its own kind of input to whatever it returns.
        spec: that input, where the model declares it.
        record: the record of the run that made it, if it is ours, or a Hub model's sizing.
        class_names: its classes in the order of its scores, if it comes with any.
        scales_pixels: whether it normalises pixels in [0, 1] itself, so that no input flag applies.
        network: the Keras model, if it is one.
        module: the PyTorch module, if it is one.
        why_no_network: why a model of Keras 2 has none, as a sentence without its full stop.
        copies: makes them from a sample of its input, if its graph is hidden from TensorFlow.
        channels_first: whether its library takes (N, C, H, W) unless the model says otherwise.
        graph: for proofs, if TensorFlow cannot see it: from the shape of a batch to its ONNX or
            ATen graph, and the batch size that this runs at.
        file: where a shipped model lies, whose `path` is its name.
    """

    call: Callable[[Any], Any]
    spec: tf.TensorSpec | None = None
    path: str | None = None
    fingerprint: str | None = None
    record: dict[str, Any] | None = None
    class_names: list[str] | None = None
    scales_pixels: bool = False
    network: keras.Model | None = None
    why_no_network: str | None = None
    copies: Callable[[np.ndarray], Copies] | None = None
    channels_first: bool = False
    graph: Callable[[tuple[int, ...]], tuple[Any, int]] | None = None
    module: Any = None
    file: str | None = None

    @property
    def name(self) -> str:
        """What a message calls it."""
        return self.path or "The model"

    @functools.cached_property
    def trained_on(self) -> TrainingImages | None:
        """The images that its file carries, if it is from one of our runs."""
        is_published = self.scales_pixels and not str(self.path).endswith(".safetensors")
        path = self.file or self.path
        return TrainingImages.of_model(path) if path and not is_published else None

    @property
    def takes_plain_pixels(self) -> bool:
        """Whether it is known to take RGB from 0 to 1, as Hub models and our runs do."""
        return bool(self.scales_pixels or self.record)

    @property
    def own_threshold(self) -> float | None:
        """The threshold that a run has built into its logits."""
        return (self.record or {}).get("drop_in", {}).get("threshold")

    def run_setting(self, name: str) -> Any:
        """A setting of the run that made it, or None."""
        return (self.record or {}).get("settings", {}).get(name)

    def data_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """The given fields of a `DataConfig`, and for the others those that it was made with."""
        fields = dict(self.run_setting("data") or {})
        if given.keys() & {"image_size", "crop"}:
            fields |= dict.fromkeys(("image_size", "resize", "crop"))
        return fields | given

    @property
    def training(self) -> dict[str, Any] | None:
        """How the model was trained, with its data known by fingerprint and not by path."""
        record = self.record or {}
        if "started_with" not in record:
            return None
        settings = {name: value for name, value in record["settings"].items() if name != "data"}
        return {
            **settings,
            "precision": record["started_with"]["precision"],
            "data_fingerprint": record["data"]["data_fingerprint"],
            **record.get("trained", {}),
        }


@dataclasses.dataclass(frozen=True)
class Model:
    """Functions from float32 pixels [N, H, W, C] in [0, 1] to a score per class.

    Calling it gives its logits.

    Args:
        decide: the model as it was given. It alone gives verdicts.
        logits: a copy that makes the same decisions, and whose gradients are of more use.
        fixed_batch: the one batch size that the model takes, if it has one.
        randomised: whether two calls can give different scores.
        compiles: whether XLA can compile `logits`.
        quick_logits: `logits` in bfloat16, if the hardware has it and it steers as well.
        quick_error: how far a margin by `quick_logits` may lie from the true one.
        guides: further gradients, which lead to errors that those of `logits` miss.
        spreads: whether other devices can run it. One that keeps state or calls Python cannot.
        criterion: which of its answers count as mistakes.
        confidence: from the scores of `decide` to the probability of the answer, where a
            threshold keeps those from being read as they are.
    """

    decide: Scores
    logits: Scores
    num_classes: int
    fixed_batch: int | None = None
    randomised: bool = False
    compiles: bool = False
    quick_logits: Scores | None = None
    quick_error: float = 0.0
    guides: tuple[Guide, ...] = ()
    spreads: bool = True
    criterion: Criterion = Criterion()
    confidence: Callable[[np.ndarray], np.ndarray] | None = None

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        return self.logits(images)


@dataclasses.dataclass
class Passes:
    """Counts images through the network, padding included. A gradient includes its forward.

    Args:
        on_cost: told of all work as it is done, with a gradient counted as two forwards.
    """

    forward: int = 0
    gradient: int = 0
    non_finite: int = 0
    on_cost: Callable[[int], object] = lambda cost: None

    def counts(self) -> np.ndarray:
        """The three counts, in the order that `add` takes."""
        return np.array([self.forward, self.gradient, self.non_finite])

    def add(self, forward: int = 0, gradient: int = 0, non_finite: int = 0) -> None:
        """Counts more work."""
        self.non_finite += non_finite
        self.forward += forward
        self.gradient += gradient
        self.on_cost(forward + 2 * gradient)
