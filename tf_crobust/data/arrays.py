"""Bring images and labels, as people hold them, to one form; refuse what is ambiguous."""

from typing import Any

import numpy as np

from tf_crobust.config import MAX_CLASSES, MAX_IMAGE_SIDE
from tf_crobust.errors import UserError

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
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise UserError(f"{name} holds NaN or infinite pixels.")
    if images.dtype == np.uint8 and high != 1:
        return images
    if low >= -1e-6 and high <= 1 + 1e-6:
        unit = images.astype(np.float32, copy=False)
        return unit if low >= 0 and high <= 1 else unit.clip(0, 1)
    if low >= 0 and high <= 255 and np.array_equal(levels := images.astype(np.uint8), images):
        return levels
    raise UserError(
        f"{name} runs from {low:.4g} to {high:.4g}. Give pixels from 0 to 1, or whole numbers from "
        "0 to 255; if the model needs them normalised, use --input_mean and --input_std."
    )


def check_image_shape(shape: tuple[int, ...], name: str) -> None:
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
