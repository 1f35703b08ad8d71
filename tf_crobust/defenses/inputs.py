"""Turn what `fit` and `evaluate` hand a step into a Batch, or refuse it by name."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

from tf_crobust.data.selection import evenly_by_class
from tf_crobust.defenses.search import Batch
from tf_crobust.errors import UserError
from tf_crobust.runtime import compat

_PIXELS = (
    "Pixels must be uint8, or floats from 0 to 1, whatever the network takes. The defence converts "
    "them for it."
)
_LABELS = "Labels must lie from 0 to the number of logits less 1."


@contextlib.contextmanager
def naming_bad_input() -> Iterator[None]:
    """Turns a step's failed assertion, a page of TensorFlow's text, into a sentence."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        for sentence in (_PIXELS, _LABELS):
            if sentence in str(error):
                raise UserError(sentence) from None
        raise


def as_pixels(images: Any) -> tf.Tensor:
    """float32 [N, H, W, C]. uint8 is taken to be 0–255."""
    images = tf.convert_to_tensor(images)
    if images.shape.rank == 3:
        images = images[..., None]
    if images.dtype == tf.uint8:
        return tf.cast(images, tf.float32) / 255
    return tf.cast(images, tf.float32)


def _unpacked(data: Any) -> tuple[tf.Tensor, tf.Tensor, Any]:
    if isinstance(data, dict):
        data = data.get("image"), data.get("label")
    images, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
    if images is None or labels is None:
        raise UserError("A defence needs batches of (images, labels).")
    images, labels = as_pixels(images), tf.convert_to_tensor(labels)
    if labels.shape.rank == 2:
        labels = labels[:, 0] if labels.shape[1] == 1 else tf.argmax(labels, axis=1)
    return images, tf.cast(labels, tf.int32), weights


def as_batch(data: Any, num_classes: int | None) -> Batch:
    """From (images, labels), with or without weights, or from a dictionary of them."""
    images, labels, weights = _unpacked(data)
    pixels_fit = tf.reduce_all((images >= -1e-4) & (images <= 1 + 1e-4))
    labels_fit = tf.reduce_all((labels >= 0) & (labels < (num_classes or tf.int32.max)))
    if control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        # XLA drops assertions, so a NaN loss is the only way to signal bad input.
        images += tf.where(pixels_fit & labels_fit, 0.0, float("nan"))
    else:
        tf.debugging.Assert(pixels_fit, [_PIXELS])
        tf.debugging.Assert(labels_fit, [_LABELS])
    weights = None if weights is None else tf.reshape(tf.cast(weights, tf.float32), [-1])
    return Batch(images, labels, weights=weights)


def sample_of(x: Any, y: Any, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Up to `count` of the examples that `fit` was given. None if reading would use them up."""
    if y is not None and hasattr(x, "shape") and len(x) == len(y) > 0:
        kinds = np.unique(np.reshape(y, (len(x), -1)), axis=0, return_inverse=True)[1]
        rows = evenly_by_class(kinds.ravel(), count)
        batches: Any = [(np.asarray(x)[rows], np.asarray(y)[rows])]
    elif isinstance(x, tf.data.Dataset):
        batches = x
    elif isinstance(x, keras.utils.Sequence):
        batches = (x[place] for place in range(len(x)))
    else:
        return None
    images, labels = list[tf.Tensor](), list[tf.Tensor]()
    for data in batches:
        pixels, classes = _unpacked(data)[:2]
        if pixels.shape.rank != 4 or (images and pixels.shape[1:] != images[0].shape[1:]):
            break
        images.append(pixels)
        labels.append(classes)
        if sum(map(len, labels)) >= count:
            break
    if not images:
        return None
    sample = np.concatenate(images), np.concatenate(labels)
    if not (abs(sample[0] - 0.5) <= 0.5 + 1e-4).all() or 0 < sample[0].max() <= 1.001 / 255:
        raise UserError(f"{_PIXELS} These run from {sample[0].min():g} to {sample[0].max():g}.")
    if sample[1].min() < 0:
        raise UserError(_LABELS)
    return sample


def with_arrays_as_datasets(arguments: dict[str, Any]) -> dict[str, Any]:
    """`fit`'s arguments, with plain arrays batched here: Keras would use tf.data's autotuner."""
    given, size = dict(arguments), arguments.get("batch_size") or 32
    arrays = [given.get("x"), given.get("y"), given.get("sample_weight")]
    is_special = any(given.get(name) for name in ("validation_split", "steps_per_epoch"))
    if is_special or not _are_plain(arrays) or given.get("shuffle") not in (None, True, False):
        return given
    batches = _batches(arrays, size, given.get("shuffle", True))
    given |= {"x": batches, "y": None, "sample_weight": None, "batch_size": None, "shuffle": False}
    validation, size = given.get("validation_data"), given.get("validation_batch_size") or size
    given["validation_batch_size"] = size
    if isinstance(validation, tuple | list) and _are_plain(validation):
        given |= {"validation_data": _batches(validation, size), "validation_batch_size": None}
    return given


def _are_plain(arrays: Sequence[Any]) -> bool:
    present = [array for array in arrays if array is not None]
    are_arrays = arrays[0] is not None and all(isinstance(a, np.ndarray) for a in present)
    return are_arrays and len(present) > 1 and len(set(map(len, present))) == 1


def _batches(arrays: Sequence[Any], size: int, shuffle: bool = False) -> tf.data.Dataset:
    with tf.device("CPU"):
        tensors = [tf.constant(array) for array in arrays if array is not None]
    rows = tf.data.Dataset.range(len(arrays[0]))
    rows = rows.shuffle(len(arrays[0])) if shuffle else rows
    batches = rows.batch(size).map(lambda rows: tuple(tf.gather(part, rows) for part in tensors))
    return compat.without_autotuning(batches.prefetch(2))
