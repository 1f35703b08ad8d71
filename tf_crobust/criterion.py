"""What counts as a mistake. Attacks, proofs, curves, `verify` and training all ask here."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.data import classes
from tf_crobust.errors import UserError

_EVERY_CLASS = "*"
# A logit this far below the others has no weight in a softmax.
_DROP = 100.0
_TINY = 1e-20


class Mistake(NamedTuple):
    """An image of the class `true` is taken for `answer`. None stands for any other class."""

    true: int | None
    answer: int | None


@dataclasses.dataclass(frozen=True)
class Criterion:
    """The mistakes that count. By default every one does.

        criterion = Criterion.of(["defect:ok"], ["ok", "defect", "dirty"])
        is_wrong = criterion.margin(logits, labels) >= 0

    A model is wrong if its answer is a mistake that counts, if such a class ties for first place,
    or if a score is not finite. Any other answer is harmless, like the true class.

    Logits are [..., K], and labels broadcast against [...]. All of it can be compiled by XLA.
    """

    mistakes: tuple[Mistake, ...] = ()

    @classmethod
    def of(cls, errors: Sequence[str] | None, known: Sequence[str] | int) -> "Criterion":
        """From texts such as `defect:ok`, `*:ok` or `1:0`, and the classes' names or count."""
        mistakes = {_parsed(text, known) for text in errors or ()}
        return cls() if (None, None) in mistakes else cls(tuple(sorted(mistakes, key=str)))

    @classmethod
    def stored(cls, texts: Sequence[str] | None) -> "Criterion":
        """From a record, which has the classes by number."""
        return cls.of(texts, sys.maxsize)

    def texts(self, names: Sequence[str] | None = None) -> tuple[str, ...]:
        """As `of` takes them: by these names, or else by number."""

        def spelt(label: int | None) -> str:
            if label is None:
                return _EVERY_CLASS
            return names[label] if names and label < len(names) else str(label)

        return tuple(":".join(map(spelt, mistake)) for mistake in self.mistakes)

    def counts(self, labels: Any) -> Any:
        """Whether images of these labels count at all: a mask, in NumPy or TensorFlow as given."""
        counted = labels < 0 if self.mistakes else labels >= 0
        for true, answer in self.mistakes:
            counted = counted | (labels != answer if true is None else labels == true)
        return counted

    def is_mistake(self, labels: Any, answers: Any) -> Any:
        """Whether each answer to an image of that label counts, in NumPy or TensorFlow as given."""
        differs = answers != labels
        if not self.mistakes:
            return differs
        listed = differs & False
        for true, answer in self.mistakes:
            is_of_class = True if true is None else labels == true
            listed = listed | (differs & is_of_class & (answer is None or answers == answer))
        return listed

    def targets(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        """[N, K]: the classes that an attack on each image may aim at."""
        return self.is_mistake(np.asarray(labels)[..., None], np.arange(num_classes))

    def margin(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The best logit that counts less the best harmless one. Only below zero is right.

        It is infinite where a logit is not finite, and else far below zero for a label that does
        not count.
        """
        if not self.mistakes:
            return losses.margin(logits, labels)
        counted, harmless = self._sides(logits, labels)
        gap = tf.reduce_max(counted, axis=-1) - tf.reduce_max(harmless, axis=-1)
        return tf.where(tf.reduce_all(tf.math.is_finite(logits), axis=-1), gap, float("inf"))

    def log_odds(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The log-odds of a mistake that counts: a smooth margin for a search to climb.

        Its softplus is minus the logarithm of the probability of a harmless answer.
        """
        if not self.mistakes:
            return losses.log_odds_against(logits, labels)
        counted, harmless = self._sides(logits, labels)
        return tf.reduce_logsumexp(counted, axis=-1) - tf.reduce_logsumexp(harmless, axis=-1)

    def merged(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Logits on which a search for any mistake finds one that counts.

        The true class takes the best harmless logit, and the other harmless ones drop out. Its
        gradient is shared among those that are nearly as high, or steps would only swap them.
        """
        if not self.mistakes:
            return logits
        answers, labels = tf.range(tf.shape(logits)[-1]), tf.cast(labels, tf.int32)[..., None]
        counts = self.is_mistake(labels, answers)
        lowest = tf.stop_gradient(tf.reduce_min(logits, -1, True))
        dropped = tf.where(counts, logits, lowest - abs(lowest) - _DROP)
        fixed = tf.stop_gradient(logits)
        rival, best = (tf.reduce_max(s, -1, True) for s in self._sides(fixed, labels[..., 0]))
        # In units of the margin, so that the logits' scale plays no part.
        nearness = (fixed - best) / (abs(best - rival) + _TINY)
        shares = tf.nn.softmax(tf.where(counts, losses.FAR_BELOW, nearness))
        best += tf.reduce_sum(shares * (logits - fixed), -1, True)
        return tf.where(answers == labels, best, dropped)

    def has_harmless_mistakes(self, labels: np.ndarray, num_classes: int) -> bool:
        """Whether any of these images may be given a wrong class that does not count."""
        return bool((self.targets(np.unique(labels), num_classes).sum(1) < num_classes - 1).any())

    def _sides(self, logits: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits twice: with the harmless classes put far below, and with the others."""
        answers = tf.range(tf.shape(logits)[-1])
        counts = self.is_mistake(tf.cast(labels, tf.int32)[..., None], answers)
        far = losses.FAR_BELOW
        return tf.where(counts, logits, far), tf.where(counts, far, logits)


class TrainingCriterion(Criterion):
    """Every mistake counts for an image whose class has none that is listed.

    If only some classes were attacked, a network would learn to answer by the signs of an attack.
    """

    def is_mistake(self, labels: Any, answers: Any) -> Any:
        return super().is_mistake(labels, answers) | ((answers != labels) & ~self.counts(labels))


def _parsed(text: str, known: Sequence[str] | int) -> Mistake:
    """A class's name may hold a colon itself, so each colon is tried."""
    readings, unknown = [], []
    for colon in (place for place, letter in enumerate(text) if letter == ":"):
        sides = text[:colon].strip(), text[colon + 1 :].strip()
        try:
            places = [None if s == _EVERY_CLASS else classes.number_of(s, known) for s in sides]
            readings.append(Mistake(*places))
        except UserError as error:
            unknown.append(error)
    if not readings and unknown:
        raise UserError(f"--errors has {text!r}. {unknown[0]}")
    if len(readings) != 1:
        raise UserError(f"--errors takes TRUE:ANSWER, such as defect:ok or *:ok; got {text!r}.")
    if readings[0].true is not None and readings[0].true == readings[0].answer:
        raise UserError(f"--errors has {text!r}, which is a right answer: name two classes.")
    return readings[0]
