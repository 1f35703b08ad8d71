"""A model of two classes that answers class 1 where that class's probability passes a threshold."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from tf_crobust.config import ModelConfig
from tf_crobust.errors import UserError
from tf_crobust.models.protocol import Loaded

# Above this, a wide range of logits rounds to the very threshold in float32.
_COARSE = 0.999


class Threshold(NamedTuple):
    """The `probability`, and whether the model's scores are probabilities themselves."""

    probability: float
    on_probabilities: bool

    @classmethod
    def of(
        cls, model: Loaded, config: ModelConfig, head: str, scores: np.ndarray
    ) -> "Threshold | None":
        """What is left to apply to a model that gives these scores. Refuses one that it misfits."""
        if config.threshold in (None, model.own_threshold):
            return None
        count, rest = scores.shape[1], "leave it out, as the highest score is then the answer"
        if count > 2 or config.background_class:
            has = "a background class" if config.background_class else f"{count} classes"
            raise UserError(f"--threshold is for two classes, but the model has {has}: {rest}.")
        is_in_unit_range = ((scores >= 0) & (scores <= 1)).all()
        if head == "logits" and count == 2 and is_in_unit_range and not model.record:
            raise UserError(
                "--threshold is on the probability of class 1, but the model's two scores lie "
                f"from 0 to 1 and do not add up to 1: return class 1's alone, or {rest}."
            )
        probability = config.threshold
        if model.own_threshold:
            probability = special.expit(config.threshold_logit - special.logit(model.own_threshold))
        return cls(float(probability or 0), head == "probabilities")

    @property
    def logit(self) -> float:
        """How far class 1's logit must lead."""
        return float(special.logit(self.probability))

    @property
    def can_tie(self) -> bool:
        """Whether the model's own scores tie where its logits clearly do not."""
        return self.on_probabilities and self.probability > _COARSE

    def applied(self, scores: tf.Tensor) -> tf.Tensor:
        """[N, 2]: the threshold, and beside it class 1's probability or the lead of its logit.

        The model's own number is so compared as it is. A NaN in class 0's score stays one.
        """
        first, second = scores[:, :1], scores[:, 1:]
        if self.on_probabilities:
            return tf.concat([0 * first + self.probability, second], axis=1)
        return tf.concat([0 * first + self.logit, second - first], axis=1)

    def shifted(self, logits: tf.Tensor) -> tf.Tensor:
        """Logits of two classes, moved so that they are level at the threshold."""
        return logits + [self.logit, 0.0]

    def logits(self, applied: np.ndarray) -> np.ndarray:
        """As `shifted` gives them, from what `applied` gave."""
        if not self.on_probabilities:
            return applied
        finfo = np.finfo(np.float32)
        return special.logit(applied.clip(finfo.tiny, 1 - finfo.epsneg))

    def confidence(self, applied: np.ndarray) -> np.ndarray:
        """The model's own probability of the class that is its answer."""
        second = applied[..., 1] if self.on_probabilities else special.expit(applied[..., 1])
        return np.where(applied.argmax(axis=-1), second, 1 - second)

    def lead_needed(self, label: int, error: float) -> float:
        """How far a class's logit must lead to be the answer, if a probability may be so far off.

        It holds for the threshold both as it was given and as float32 holds it.
        """
        both = np.array([self.probability, np.float32(self.probability)], np.float64)
        own = both.max() if label else 1 - both.min()
        return float(special.logit(min(1, own + error)))
