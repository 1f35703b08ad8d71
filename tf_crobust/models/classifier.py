"""Examine a model on a few images, to learn what it takes and what it returns."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special, stats

from tf_crobust.config import ModelConfig
from tf_crobust.criterion import Criterion
from tf_crobust.data.arrays import as_unit
from tf_crobust.data.classes import COUNTING_FROM_ONE
from tf_crobust.data.selection import evenly_by_class, sample_size
from tf_crobust.errors import UserError
from tf_crobust.findings import Finding, note
from tf_crobust.models import identity
from tf_crobust.models.adapter import Adapter
from tf_crobust.models.fit import Fit
from tf_crobust.models.keras import graphs
from tf_crobust.models.outputs import agree
from tf_crobust.models.protocol import VERDICT_DRAWS, Loaded, Model, Passes
from tf_crobust.models.threshold import Threshold
from tf_crobust.runtime.batching import in_batches
from tf_crobust.store import files, spool

_PROBED, _PROBED_PIXELS, _CALLS_OF_PYTHON = 16, 1 << 20, 24
TINY, _FAR_BELOW = 1e-37, -1e30
_SCALED_UP = note("scaled_up", "The model takes pixels from 0 to 255, so they were scaled up.")


class Classifier:
    """A model as it was given. `attacked.model_for_attacks` builds the copy that attacks work on.

    Attributes:
        given_labels: those that were given, or else the model's own answers.
        labels: those of them that count.
        fit_sample: images and labels from each class in turn, on which to judge conventions.
        head: what it returns: `logits`, `probabilities` or `log_probabilities`.
        graph: the traced model, and `flat` the same with its weights as constants, if it can be.
        findings: what a reader of the figures should know about the model.
        threshold: its operating threshold, unless its highest score is its answer.
        criterion: the mistakes that count; all of them, until `count_only` says otherwise.
    """

    def __init__(
        self,
        model: Loaded,
        config: ModelConfig,
        images: np.ndarray,
        labels: np.ndarray | None,
        batch_size: int = 128,
        passes: Passes | None = None,
        fit_sample: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.findings, has_labels = list[Finding](), labels is not None
        labels = np.zeros(len(images), np.int32) if labels is None else labels
        pixels = math.prod(images.shape[1:])
        self.passes, self._batch_size = (
            passes or Passes(),
            min(batch_size, max(2, _PROBED_PIXELS // pixels)),
        )
        count = min(len(labels), sample_size(images.shape[1:]))
        spaced = np.linspace(0, len(labels) - 1, count).astype(int)
        spaced = spaced[: min(_PROBED, max(2, _PROBED_PIXELS // pixels))]
        self.sample = as_unit(spool.read(images, spaced))
        self._trace(Adapter.fitted(model, config, self.sample))
        if self.adapter.lacks_255(self.flat):
            self.findings.append(_SCALED_UP)
            scaled = dataclasses.replace(config, input_range=255)
            self._trace(dataclasses.replace(self.adapter, config=scaled))
        scores = self.run(self.graph, self.sample)
        self.randomised = self._is_randomised(scores)
        self.num_outputs, self.num_classes = scores.shape[1], max(2, scores.shape[1])
        self.head, self.criterion = kind_of_head(scores), Criterion()
        self.threshold = Threshold.of(model, config, self.head, scores)
        highest = max(labels.max(), fit_sample[1].max() if fit_sample else 0)
        if highest + config.background_class >= self.num_classes:
            raise UserError(
                f"The labels go up to {highest}, but the model has {self.num_classes} "
                f"classes, numbered from 0 to {self.num_classes - 1}."
                + f" {COUNTING_FROM_ONE}"
                * bool(labels.min())
            )
        self._refuse_training_mode(scores)
        self.labels = self.given_labels = labels if has_labels else self._answers(images)
        self.sample_labels, even = self.labels[spaced], evenly_by_class(self.labels, count)
        fit_sample = fit_sample or (spool.read(images, even), self.labels[even])
        self.fit_sample = as_unit(spool.read(fit_sample[0], slice(None))), fit_sample[1]
        if self.randomised and (layers := graphs.augmentations(self.graph)):
            self.findings.append(
                Finding(
                    "augmenting",
                    f"The model's {', '.join(layers)} is still switched on, as Keras 3's export "
                    "leaves it. Export a function that calls the model with training=False.",
                )
            )
        outputs = files.fingerprint(scores.argmax(1), scores.round(2))
        self.fingerprint = (
            model.fingerprint or f"outputs:{'random' if self.randomised else outputs}"
        )

    @property
    def config(self) -> ModelConfig:
        """How the model is called, with the input range filled in."""
        return self.adapter.config

    def fingerprints(self, role: str) -> dict[str, str | None]:
        """What a record keeps of the model in that role."""
        on_file = self.fingerprint.startswith("files:") and self.adapter.model.network is None
        graph = None if on_file else identity.graph_fingerprint(self.flat)
        return {f"{role}_fingerprint": self.fingerprint, f"{role}_graph": graph}

    def sample_logits(self) -> tuple[np.ndarray, np.ndarray]:
        """A few of the images, and the model's logits or log-probabilities on them."""
        return self.sample, self.logits_of(self.sample)

    def sample_fit(self) -> Fit:
        """How well the model does on a sample of the examples."""
        return self.fit(self.logits_of(self.fit_sample[0]))

    def fit(self, logits: np.ndarray, order: np.ndarray | None = None) -> Fit:
        """Of such logits on `fit_sample`: at the threshold, or at even odds if that does better.

        A cautious threshold costs accuracy on purpose, which is no sign of a wrong convention.
        """
        readings = [logits]
        if self.threshold:
            readings.append(logits - np.array([self.threshold.logit, 0], np.float32))
        fits = [Fit.of(each, self.fit_sample[1], order) for each in readings]
        return max(fits, key=lambda fit: (fit.recalls.mean(), -fit.loss.mean()))

    def count_only(self, criterion: Criterion) -> np.ndarray:
        """Takes on the criterion, and keeps the `labels` that count. Returns their places."""
        rows = np.flatnonzero(criterion.counts(self.given_labels))
        self.criterion, self.labels = criterion, self.given_labels[rows]
        return rows

    def is_constant_on(self, images: np.ndarray) -> bool:
        """Whether it gives one answer to all of them. A few images mostly settle that."""
        first, tried = self._answers(self.sample[:1]), (self.sample, self.fit_sample[0], images)
        return all((self._answers(part) == first).all() for part in tried)

    def decide(self, images: tf.Tensor) -> tf.Tensor:
        """The model's own scores, with a second class added to a single output.

        With a threshold, the first of the two is that threshold.
        """
        scores = self.in_data_order(self._scores(images))
        return self.threshold.applied(scores) if self.threshold else scores

    def in_data_order(self, scores: tf.Tensor) -> tf.Tensor:
        """A background class goes last, where it shifts no label and is still a wrong answer."""
        if not self.config.background_class:
            return scores
        return tf.concat([scores[:, 1:], scores[:, :1]], axis=1)

    def _answers(self, images: np.ndarray) -> np.ndarray:
        """The class that it gives each image, or gives most often. A background is no answer."""
        classes, answers = self.num_classes - self.config.background_class, []
        for block in map(as_unit, spool.blocks(images)):
            draws = range(VERDICT_DRAWS if self.randomised else 1)
            votes = [self.run(self.decide, block)[:, :classes].argmax(axis=1) for _ in draws]
            answers.append(stats.mode(votes).mode)
        return np.concatenate(answers).astype(np.int32)

    def logits_of(self, images: np.ndarray) -> np.ndarray:
        """Its logits, or the logarithms of its probabilities."""
        scores = self.run(self.decide, images)
        if self.threshold:
            return self.threshold.logits(scores)
        return np.log(np.maximum(scores, TINY)) if self.head == "probabilities" else scores

    def _scores(self, images: tf.Tensor) -> tf.Tensor:
        scores = self.graph(images)
        if self.head == "log_probabilities":  # There −inf is a probability of 0, and no fault.
            return tf.where(scores == -np.inf, _FAR_BELOW, scores)
        if scores.shape[1] > 1:
            return scores
        other = 1 - scores if self.head == "probabilities" else tf.zeros_like(scores)
        return tf.concat([other, scores], axis=1)

    def judge(self) -> Model:
        """The model for verdicts alone."""
        fixed = self.adapter.fixed_batch
        known = self.num_classes, fixed, self.randomised
        return Model(
            self.decide,
            self.decide,
            *known,
            spreads=self.flat is not None,
            criterion=self.criterion,
            confidence=self.threshold.confidence if self.threshold else None,
        )

    def run(self, kernel: Any, *arrays: np.ndarray, kind: str = "forward") -> np.ndarray:
        """A kernel's output on these rows, counted as passes of that kind."""
        size = self.adapter.fixed_batch or min(self._batch_size, len(arrays[0]))
        return in_batches(
            lambda *batch: [kernel(*batch)],
            size,
            *arrays,
            on_batch=lambda n: self.passes.add(**{kind: n}),
        )[0]

    def _trace(self, adapter: Adapter) -> None:
        self.adapter, self.graph = adapter, adapter.trace(self.sample)
        self.flat = graphs.frozen(self.graph)

    def _is_randomised(self, scores: np.ndarray) -> bool:
        """Python may take a branch at random, which two calls would often miss."""
        if not agree(scores, self.run(self.graph, self.sample), 1e-5):
            return True
        calls = range(_CALLS_OF_PYTHON if self.flat is None else 0)
        again = [self.run(self.graph, self.sample[:1]) for _ in calls]
        return not all(agree(again[0], each, 1e-5) for each in again)

    def _refuse_training_mode(self, scores: np.ndarray) -> None:
        if self.randomised or len(scores) < 2:
            return
        others_inverted = np.concatenate([self.sample[:1], 1 - self.sample[1:]])
        if not agree(scores[:1], self.run(self.graph, others_inverted)[:1], 1e-3):
            raise UserError(
                "The model's answer for an image depends on the rest of its batch, as with batch "
                "norm in training mode: export it with training=False."
            )


def kind_of_head(scores: np.ndarray) -> str:
    """What these scores look like: `logits`, `probabilities` or `log_probabilities`."""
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
