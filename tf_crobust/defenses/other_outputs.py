"""Keep a model's other outputs, such as a box, as they were while its trunk is trained."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tf_crobust.defenses.adapting import all_outputs
from tf_crobust.runtime import compat

# A change of a tenth of an output's spread then costs as much as a cross-entropy of 1.
_WEIGHT = 100.0
# An output that hardly varies is measured against this share of its size.
_LEAST_SPREAD = 0.03
Penalty = Callable[[tf.Tensor], tf.Tensor]


def penalty_on_drift(network: keras.Model, image_shape: tuple[int, ...]) -> Penalty | None:
    """A loss for each clean image, on how far those outputs have moved from today's."""
    # Only Keras 3 can call a network with other weights than its own.
    if not (compat.KERAS_3 and (keys := independent_outputs(network, image_shape))):
        return None
    original = [(variable, tf.constant(variable.numpy())) for variable in network.weights]

    def penalty(images: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope(original):
            before = all_outputs(network, images)[0]
        after = all_outputs(network, images)[0]
        errors = [_squared_error(tf.stop_gradient(before[key]), after[key]) for key in keys]
        return _WEIGHT * tf.add_n(errors)

    return penalty


def drift(before: keras.Model, after: keras.Model, images: np.ndarray) -> dict[str, float]:
    """How far each of those outputs has moved, as a share of its spread over the images."""
    keys = independent_outputs(before, images.shape[1:])
    old, new = (all_outputs(network, tf.constant(images))[0] for network in (before, after))
    return {str(key): float(np.mean(_squared_error(old[key], new[key])) ** 0.5) for key in keys}


def independent_outputs(network: keras.Model, image_shape: tuple[int, ...]) -> list[str | int]:
    """The outputs that are not the class scores in another form, and so should not move."""
    blank = tf.zeros([1, *image_shape])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(blank)
        outputs, key = all_outputs(network, blank)
    if key is None:
        return []
    scores = getattr(outputs[key], "_keras_logits", outputs[key])
    return [
        other
        for other, output in outputs.items()
        if output.dtype.is_floating and other != key and tape.gradient(output, scores) is None
    ]


def _squared_error(before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
    before, after = (
        tf.reshape(tf.cast(output, tf.float32), [tf.shape(output)[0], -1])
        for output in (before, after)
    )
    variance = tf.reduce_mean(tf.math.reduce_variance(before, axis=0))
    least = _LEAST_SPREAD**2 * tf.reduce_mean(before**2) + keras.backend.epsilon()
    return tf.reduce_mean((after - before) ** 2, axis=1) / tf.maximum(variance, least)
