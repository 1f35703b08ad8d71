"""Convert images and labels to one standard form, and refuse what is ambiguous."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.config import MAX_CLASSES, MAX_IMAGE_SIDE
from tf_crobust.errors import UserError, first_line
from tf_crobust.store import spool

_CHANNEL_COUNTS = (1, 2, 3, 4)


def clean_images(images: Any, name: str = "images") -> np.ndarray:
    """[N, H, W, C], as uint8 or as float32 in [0, 1]."""
    images = np.asarray(images)
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim != 4 or images.size == 0 or images.dtype.kind not in "buif":
        raise UserError(
            f"{name} must be numbers of shape (N, H, W) or (N, H, W, C), with N above 0; "
            f"got {images.dtype} {images.shape}."
        )
    if images.shape[3] not in _CHANNEL_COUNTS and images.shape[1] in _CHANNEL_COUNTS:
        raise UserError(
            f"{name} of shape {images.shape} looks channels-first: "
            "transpose it to (N, H, W, C) with .transpose(0, 2, 3, 1)."
        )
    check_image_shape(images.shape[1:], name)
    ends = np.array([(block.min(), block.max()) for block in spool.blocks(images)], float)
    low, high = ends.min(), ends.max()
    if not np.isfinite([low, high]).all():
        raise UserError(f"{name} holds NaN or infinite pixels.")
    if images.dtype == np.uint8 and high != 1:
        return images
    if low >= -1e-6 and high <= 1 + 1e-6:
        is_clean = images.dtype == np.float32 and low >= 0 and high <= 1
        return images if is_clean else _converted(images, np.float32, 1)
    if low >= 0 and high <= 255 and all((block % 1 == 0).all() for block in spool.blocks(images)):
        return _converted(images, np.uint8, 255)
    raise UserError(
        f"{name} runs from {low:.4g} to {high:.4g}. Give pixels from 0 to 1, or whole numbers from "
        "0 to 255; if the model needs them normalised, use --input_mean and --input_std."
    )


def _converted(images: np.ndarray, dtype: type, white: int) -> np.ndarray:
    converted = spool.Spool(images.shape[1:], dtype)
    for block in spool.blocks(images):
        converted.append(block.clip(0, white))
    return converted.array()


def clean_examples(images: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Clean images and labels, from arrays or from a `tf.data.Dataset` that holds both."""
    images, labels = clean_inputs(images, labels)
    if labels is None:
        raise UserError("Give the images' labels, or a tf.data.Dataset of (image, label).")
    return images, labels


def clean_inputs(images: Any, labels: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """As `clean_examples`, but there need be no labels."""
    if isinstance(images, tf.data.Dataset):
        if labels is not None:
            raise UserError("A tf.data.Dataset holds its own labels: leave that argument out.")
        images, labels = _read_dataset(images)
    images = clean_images(images)
    return images, None if labels is None else clean_labels(labels, len(images))


def _read_dataset(dataset: tf.data.Dataset) -> tuple[np.ndarray, np.ndarray | None]:
    """It is read once, so a shuffled one gives one order to all the attacks."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError("The data set repeats for ever: cut it short with .take(N).")
    if isinstance(spec := dataset.element_spec, tf.TensorSpec):
        is_batch = spec.shape.rank == 4 or spec.shape[-1] not in (*_CHANNEL_COUNTS, None)
        single = dataset.unbatch() if is_batch and spec.shape.rank > 2 else dataset
        return _read_dataset(single.map(lambda image: (image, 0)))[0], None
    keys = ("image", "label") if isinstance(dataset.element_spec, dict) else (0, 1)
    try:
        image_spec, label_spec = (dataset.element_spec[key] for key in keys)
    except (LookupError, TypeError):
        raise UserError(
            "The data set must hold (image, label), or a dict with those keys."
        ) from None
    # Three axes are one image with its channels, or else a batch of grey ones.
    is_grey_batch = bool(label_spec.shape.rank) and image_spec.shape[-1] not in (
        *_CHANNEL_COUNTS,
        None,
    )
    if image_spec.shape.rank == 4 or (image_spec.shape.rank == 3 and is_grey_batch):
        dataset = dataset.unbatch()
    images, labels = None, []
    try:
        for batch in dataset.batch(64).as_numpy_iterator():
            images = images or spool.Spool(batch[keys[0]].shape[1:], batch[keys[0]].dtype)
            images.append(batch[keys[0]])
            labels.append(batch[keys[1]])
    except (tf.errors.InvalidArgumentError, spool.ShapeError) as error:
        raise UserError(
            f"The data set's images must be of one size ({first_line(error)})."
        ) from error
    if images is None:
        raise UserError("The data set is empty.")
    return images.array(), np.concatenate(labels)


def check_image_shape(shape: tuple[int, ...], name: str) -> None:
    """Refuses an image past the limit on a side."""
    if max(shape[:2]) > MAX_IMAGE_SIDE:
        raise UserError(
            f"{name} is {shape[0]}×{shape[1]}, past the limit of {MAX_IMAGE_SIDE} pixels a side: "
            "make it smaller (--image_size resizes image files and TFDS sets)."
        )


def clean_labels(labels: Any, count: int, name: str = "labels") -> np.ndarray:
    """int32 [N], from (N,), (N, 1) or one-hot."""
    labels = np.asarray(labels)
    if labels.dtype.kind not in "buif":
        raise UserError(f"{name} must be class numbers from 0; got {labels.dtype}.")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise UserError(f"{name} of shape {labels.shape} is not one-hot: give class numbers.")
        labels = labels.argmax(axis=1)
    if labels.shape != (count,):
        raise UserError(f"{name} has shape {labels.shape}, but there are {count} images.")
    unfit = ~((labels >= 0) & (labels < MAX_CLASSES) & (labels == np.floor(labels.astype(float))))
    if unfit.any():
        raise UserError(
            f"{name} must be whole numbers from 0 to {MAX_CLASSES - 1}; "
            f"entry {unfit.argmax()} is {labels[unfit.argmax()]}."
        )
    return labels.astype(np.int32)


def as_unit(images: np.ndarray) -> np.ndarray:
    """float32 pixels in [0, 1], from either clean form."""
    return images / np.float32(255) if images.dtype == np.uint8 else images
