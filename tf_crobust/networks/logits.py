"""Give any Keras classifier the form that training needs, and leave it as it is."""

import math
from typing import Any

import keras
import tensorflow as tf

from tf_crobust.runtime import compat

_TINY = 1e-37


@compat.register
class Logits(keras.Model):
    """From images [N, H, W, C] to a logit for each class, through a model that it shares.

    Args:
        probabilities: whether the model ends in a softmax or in sigmoids.
        output: the key or the place of the class scores, if it has several outputs.
        channels_first: whether it takes one whole channel after another.
        background_class: whether its first score is of a class that the data lacks.
        threshold_logit: of two classes, how far the second one's logit must lead to be the answer.
    """

    def __init__(
        self,
        network: keras.Model,
        probabilities: bool = False,
        output: str | int | None = None,
        channels_first: bool = False,
        background_class: bool = False,
        threshold_logit: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.network, self.probabilities, self.output_key = network, probabilities, output
        self.channels_first, self.background_class = channels_first, background_class
        self.threshold_logit = threshold_logit
        self.built, self.has_one_score = network.built, False

    def original_outputs(self, images: tf.Tensor, training: bool = False) -> Any:
        """All that the shared model returns."""
        images = tf.transpose(images, [0, 3, 1, 2]) if self.channels_first else images
        wanted = input_shape_of(self.network)
        if wanted and None not in wanted and tuple(images.shape[1:]) != wanted:
            images = tf.reshape(images, [-1, *wanted])
        return self.network(images, training=training)

    def scores(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """The class scores, as the shared model gives them."""
        scores = self.original_outputs(images, training)
        return scores if self.output_key is None else scores[self.output_key]

    def in_columns(self, scores: tf.Tensor) -> tf.Tensor:
        """Scores or logits as float32 [N, K], in the order of the data's classes."""
        columns = tf.reshape(tf.cast(scores, tf.float32), [-1, math.prod(scores.shape[1:])])
        return tf.roll(columns, -1, axis=1) if self.background_class else columns

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """The logits, in float32."""
        scores = self.scores(images, training)
        # Keras's softmax and sigmoid keep their input, whose gradients do not saturate.
        logits = getattr(scores, "_keras_logits", None) if self.probabilities else scores
        columns = self.in_columns(scores if logits is None else logits)
        self.has_one_score = columns.shape[1] == 1
        if self.has_one_score:
            columns = tf.concat([1 - columns if logits is None else 0 * columns, columns], axis=1)
        return self.with_threshold(tf.math.log(columns + _TINY) if logits is None else columns)

    def with_threshold(self, logits: tf.Tensor, sign: float = 1.0) -> tf.Tensor:
        """The logits, moved so that the higher one is the answer; with a sign of −1, moved back."""
        return logits - [0.0, sign * self.threshold_logit] if self.threshold_logit else logits

    def get_config(self) -> dict[str, Any]:
        """What Keras stores of it."""
        plain = ("name", "probabilities", "channels_first", "background_class", "threshold_logit")
        network = keras.saving.serialize_keras_object(self.network)
        return {"network": network, "output": self.output_key} | {
            n: getattr(self, n) for n in plain
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Logits":
        """Rebuilds it from the result of `get_config`."""
        return cls(**config | {"network": keras.saving.deserialize_keras_object(config["network"])})


def input_shape_of(network: keras.Model) -> tuple[Any, ...] | None:
    """The shape of one input, if the network declares it."""
    inputs = getattr(network, "inputs", None)
    return tuple(inputs[0].shape[1:]) if inputs else None
