"""What a back end makes of a model, and all that attacks then know of it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

Scores = Callable[[tf.Tensor], tf.Tensor]
# A randomised model is wrong on an image if it errs in this share of so many draws.
VERDICT_DRAWS, WRONG_SHARE = 16, 0.25


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A model as its author made it. Each back end gives one of these.

    Args:
        call: from one batch of its own kind of input to whatever it returns.
        spec: that input, where the model declares it.
        record: the record of the run that made the model, if it is ours.
        network: the Keras model, if its layers are known.
        quick_call: `call` in bfloat16, from a back end whose graph is hidden from TensorFlow.
        warnings: what the back end has to tell a reader of the figures.
        channels_first: whether its library takes (N, C, H, W) unless the model says otherwise.
        structure: a digest of what it computes apart from its weights, where the graph is hidden.
    """

    call: Callable[[Any], Any]
    spec: tf.TensorSpec | None = None
    path: str | None = None
    fingerprint: str | None = None
    record: dict[str, Any] | None = None
    network: keras.Model | None = None
    quick_call: Callable[[Any], Any] | None = None
    warnings: tuple[str, ...] = ()
    channels_first: bool = False
    structure: str | None = None

    @property
    def name(self) -> str:
        """What a message calls it."""
        return self.path or "The model"

    def run_setting(self, name: str) -> Any:
        """A setting of the run that made it, or None."""
        return (self.record or {}).get("settings", {}).get(name)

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

    @property
    def class_names(self) -> list[str] | None:
        """Those of the data that it was trained on, if it is ours."""
        return (self.record or {}).get("data", {}).get("class_names")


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
    """

    decide: Scores
    logits: Scores
    num_classes: int
    fixed_batch: int | None = None
    randomised: bool = False
    compiles: bool = False
    quick_logits: Scores | None = None
    quick_error: float = 0.0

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
