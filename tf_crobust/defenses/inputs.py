"""Turn what `fit` and `evaluate` hand a step into a Batch, or refuse it by name."""

from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

from tf_crobust.defenses.search import Batch
from tf_crobust.errors import UserError


def as_pixels(images: Any) -> tf.Tensor:
    """float32 [N, H, W, C]. uint8 is taken to be 0–255."""
    images = tf.convert_to_tensor(images)
    if images.shape.rank == 3:
        images = images[..., None]
    if images.dtype == tf.uint8:
        return tf.cast(images, tf.float32) / 255
    return tf.cast(images, tf.float32)


def as_batch(data: Any, num_classes: int | None) -> Batch:
    if isinstance(data, dict):
        data = data.get("image"), data.get("label")
    images, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
    if images is None or labels is None:
        raise UserError("A defence needs batches of (images, labels).")
    images, labels = as_pixels(images), tf.convert_to_tensor(labels)
    if labels.shape.rank == 2:
        labels = labels[:, 0] if labels.shape[1] == 1 else tf.argmax(labels, axis=1)
    labels = tf.cast(labels, tf.int32)
    pixels_fit = tf.reduce_all((images >= -1e-4) & (images <= 1 + 1e-4))
    labels_fit = tf.reduce_all((labels >= 0) & (labels < (num_classes or tf.int32.max)))
    if control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        # XLA drops assertions; a NaN loss is the only refusal that it can give.
        images += tf.where(pixels_fit & labels_fit, 0.0, float("nan"))
    else:
        tf.debugging.Assert(pixels_fit, ["Pixels must be uint8, or floats from 0 to 1."])
        tf.debugging.Assert(labels_fit, ["Labels must lie from 0 to the number of logits less 1."])
    weights = None if weights is None else tf.reshape(tf.cast(weights, tf.float32), [-1])
    return Batch(images, labels, weights=weights)
