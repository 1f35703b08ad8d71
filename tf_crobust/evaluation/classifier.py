"""Examine a model on a few images, and make of it a target that attacks can do their best on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from tf_crobust import files, hardware, losses, steps
from tf_crobust.attacks.batching import Batched
from tf_crobust.attacks.engine import Passes, Scores, Target
from tf_crobust.config import ModelConfig
from tf_crobust.data.arrays import as_unit
from tf_crobust.errors import UserError
from tf_crobust.evaluation import conventions, graphs, identity
from tf_crobust.evaluation.adapter import Adapter, agree
from tf_crobust.evaluation.loading import Loaded

_PROBED, _SCALE_PROBED = 16, 256
_TINY, _FAR_BELOW = 1e-37, -1e30


class Classifier:
    """A model as it was given. Only `target` builds the copy that attacks work on.

    Attributes:
        decide: the model's own scores, with a second class added to a single output.
        config: with the input range filled in.
        warnings: what a reader of the figures should know about the model.
    """

    def __init__(
        self,
        model: Loaded,
        config: ModelConfig,
        images: np.ndarray,
        labels: np.ndarray,
        batch_size: int = 128,
        passes: Passes | None = None,
    ) -> None:
        self.warnings: list[str] = []
        self._passes, self._batch_size = passes or Passes(), batch_size
        spaced = np.linspace(0, len(labels) - 1, min(len(labels), _SCALE_PROBED)).astype(int)
        self._images, self._labels = as_unit(images[spaced]), labels[spaced]
        self._sample = self._images[:_PROBED]
        self._trace(Adapter(model, config, images.shape[1:]))
        if not config.states_scale and self._takes_255():
            self.warnings.append("The model takes pixels from 0 to 255, so they were scaled up.")
            self._trace(
                Adapter(model, dataclasses.replace(config, input_range=255), images.shape[1:])
            )
        scores = self._run(self._graph, self._sample)
        self.randomised = not agree(scores, self._run(self._graph, self._sample), 1e-5)
        self.num_classes = max(2, scores.shape[1])
        self.head = _kind_of_head(scores)
        if labels.max() + config.background_class >= self.num_classes:
            raise UserError(
                f"The labels go up to {labels.max()}, but the model has {self.num_classes} "
                f"classes, numbered from 0 to {self.num_classes - 1}."
            )
        self._refuse_training_mode(scores)
        if self.randomised and (layers := graphs.augmentations(self._graph)):
            self.warnings.append(
                f"The model's {', '.join(layers)} is still switched on, as Keras 3's export "
                "leaves it. Export a function that calls the model with training=False."
            )
        outputs = (
            "random" if self.randomised else files.fingerprint(scores.argmax(1), scores.round(2))
        )
        self.fingerprint = model.fingerprint or f"outputs:{outputs}"

    @property
    def config(self) -> ModelConfig:
        return self.adapter.config

    def fingerprints(self, role: str) -> dict[str, str | None]:
        """What a record keeps of the model in that role."""
        on_file = self.fingerprint.startswith("files:")
        graph = None if on_file else identity.graph_fingerprint(self._flat)
        return {f"{role}_fingerprint": self.fingerprint, f"{role}_graph": graph}

    def sample_logits(self) -> tuple[np.ndarray, np.ndarray]:
        """A few of the images, and the model's logits or log-probabilities on them."""
        return self._sample, self._sample_logits(self._sample)

    def sample_fit(self) -> conventions.Fit:
        return conventions.Fit.of(self._sample_logits(self._images), self._labels)

    def refuse_other_conventions(
        self, class_orders: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Stops if a stranger's model does clearly better with a flag that was not given."""
        if self.adapter.model.record is None:
            conventions.refuse_better_convention(
                self._sample_logits, self._images, self._labels, self.config, class_orders or {}
            )

    def decide(self, images: tf.Tensor) -> tf.Tensor:
        return self._in_data_order(self._scores(images))

    def _in_data_order(self, scores: tf.Tensor) -> tf.Tensor:
        """A background class goes last, where it shifts no label and is still a wrong answer."""
        if not self.config.background_class:
            return scores
        return tf.concat([scores[:, 1:], scores[:, :1]], axis=1)

    def _sample_logits(self, images: np.ndarray) -> np.ndarray:
        scores = self._run(self.decide, images)
        return np.log(np.maximum(scores, _TINY)) if self.head == "probabilities" else scores

    def _scores(self, images: tf.Tensor) -> tf.Tensor:
        scores = self._graph(images)
        if self.head == "log_probabilities":  # There −inf is a probability of 0, and no fault.
            return tf.where(scores == -np.inf, _FAR_BELOW, scores)
        if scores.shape[1] > 1:
            return scores
        other = 1 - scores if self.head == "probabilities" else tf.zeros_like(scores)
        return tf.concat([other, scores], axis=1)

    def judge(self) -> Target:
        """A target for verdicts alone."""
        fixed = self.adapter.fixed_batch
        return Target(self.decide, self.decide, self.num_classes, fixed, self.randomised)

    def target(self, epsilon: float) -> Target:
        """With the logits recovered, and steps without a gradient bypassed where that helps."""
        flat = self._flat
        if flat is not None and not self.randomised:
            scores = self._run(self._graph, self._sample)
            flat = flat if agree(scores, self._run(flat, self._sample), 1e-2) else None
        if flat is not None and graphs.computes_in_half(flat):
            self.warnings.append(
                "The model computes in half precision, so verdicts near the boundary may differ "
                "on other hardware; export it in float32."
            )
        headless = graphs.without_head(flat) if flat is not None else None
        logits = self._logits_of(headless or flat, headless is not None)
        gain = self._gain_of_a_step(logits, epsilon)
        bypassed = graphs.with_bypasses(headless or flat) if flat is not None else None
        if bypassed:
            detoured = self._logits_of(bypassed[0], headless is not None, warn=False)
            detoured_gain = self._gain_of_a_step(detoured, epsilon)
            if detoured_gain is not None and (gain is None or detoured_gain > gain):
                logits, gain = detoured, detoured_gain
                self._warn_of_bypasses(bypassed[1])
        attacked = logits if gain is not None else lambda images: tf.stop_gradient(logits(images))
        compiles = (
            hardware.wants_xla() and self._gain_of_a_step(attacked, epsilon, True) is not None
        )
        return dataclasses.replace(self.judge(), logits=attacked, compiles=compiles)

    def _warn_of_bypasses(self, kinds: list[str]) -> None:
        if kinds:
            self.warnings.append(
                f"The model has steps with no useful gradient ({', '.join(kinds)}). The attacks "
                "bypassed them, and each break was confirmed on the model as given."
            )

    def _trace(self, adapter: Adapter) -> None:
        self.adapter, self._graph = adapter, adapter.trace(self._sample)
        self._flat = graphs.frozen(self._graph)

    def _takes_255(self) -> bool:
        if self.adapter.input_dtype.is_integer:
            return True
        foreign = self.adapter.model.record is None
        return foreign and self._flat is not None and graphs.divides_by_255(self._flat)

    def _batched(self, kernel: Any, rows: int, kind: str) -> Batched:
        size = self.adapter.fixed_batch or min(self._batch_size, rows)
        return Batched(kernel, [size], on_batch=lambda size: self._passes.add(**{kind: size}))

    def _run(self, scores_of: Scores, images: np.ndarray) -> np.ndarray:
        return self._batched(lambda batch: [scores_of(batch)], len(images), "forward")(images)[0]

    def _refuse_training_mode(self, scores: np.ndarray) -> None:
        if self.randomised or len(scores) < 2:
            return
        others_inverted = np.concatenate([self._sample[:1], 1 - self._sample[1:]])
        if not agree(scores[:1], self._run(self._graph, others_inverted)[:1], 1e-3):
            raise UserError(
                "The model's answer for an image depends on the rest of its batch, as with batch "
                "norm in training mode: export it with training=False."
            )

    def _logits_of(self, copy: Any | None, headless: bool, warn: bool = True) -> Scores:
        hidden = self.head != "logits" and not headless
        if warn and self.head != "logits":
            self.warnings.append(
                f"The model returns {self.head.replace('_', '-')} in place of logits. "
                + (
                    "The attacks used their logarithms, which fail where they saturate; "
                    "export the logits if you can."
                    if hidden
                    else "The attacks used the logits behind them."
                )
            )

        def logits(images: tf.Tensor) -> tf.Tensor:
            scores = (copy or self._graph)(images)
            if hidden and self.head == "probabilities":
                both = scores if scores.shape[1] > 1 else tf.concat([1 - scores, scores], axis=1)
                return tf.math.log(both + _TINY)
            if hidden:
                return tf.where(scores == -np.inf, np.float32(np.log(_TINY)), scores)
            return scores if scores.shape[1] > 1 else tf.pad(scores, [[0, 0], [1, 0]])

        return lambda images: self._in_data_order(logits(images))

    def _gain_of_a_step(self, logits_of: Scores, size: float, xla: bool = False) -> float | None:
        """The mean margin after one signed step; None if the model cannot give a gradient."""

        @tf.function(jit_compile=xla, autograph=False)
        def step(images: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
            _, [signs] = steps.ascent_signs(logits_of, lambda z: losses.margin(z, labels), [images])
            moved = tf.clip_by_value(images + size * signs, 0.0, 1.0)
            return [losses.margin(logits_of(moved), labels)]

        # A plain call would make TensorFlow warn of retracing after a few models.
        def traced(*batch: tf.Tensor) -> list[tf.Tensor]:
            return step.get_concrete_function(*batch)(*batch)

        count = len(self._sample)
        try:
            [margin] = self._batched(traced, count, "gradient")(self._sample, self._labels[:count])
        except (LookupError, ValueError, TypeError, tf.errors.OpError):
            return None
        self._passes.add(forward=count)
        return float(np.nan_to_num(margin, posinf=0).mean())


def _kind_of_head(scores: np.ndarray) -> str:
    scores = scores[~np.isnan(scores).any(axis=1)]
    if not len(scores):
        return "logits"
    single = scores.shape[1] == 1
    in_unit_range = scores.min() >= 0 and scores.max() <= 1
    if in_unit_range and (single or np.allclose(scores.sum(axis=1), 1, atol=0.02)):
        return "probabilities"
    if not single and np.allclose(special.logsumexp(scores, axis=1), 0, atol=1e-3):
        return "log_probabilities"
    return "logits"
