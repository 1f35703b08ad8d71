"""Convert images and labels to one standard form, and refuse what is ambiguous."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.config import MAX_CLASSES, MAX_IMAGE_SIDE
from tf_crobust.errors import UserError, first_line
from tf_crobust.store import spool

CHANNEL_COUNTS = (1, 2, 3, 4)
# By this share of white, float32 may put a pixel outside its range.
ROUNDING = 1e-6
# Fractions that stay below this may be on any scale, and not that of 0 to 255.
_DARKEST_WHITE = 64
# Pixels whose normalisation was undone lie this near a level, or this near black and white.
_OFF_LEVEL, _OFF_ENDS = 1e-5, 0.02


class Normalisation(NamedTuple):
    """Pixels from 0 to `white`, less a mean and divided by a deviation, perhaps by channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    white: int = 1

    def undone(self, images: np.ndarray) -> np.ndarray | None:
        """The pixels before it, or None unless they show that it is what was done to them."""
        if images.ndim != 4 or not {len(self.mean), len(self.std)} <= {1, images.shape[3]}:
            return None

        def plain(block: np.ndarray) -> np.ndarray:
            return (block * np.array(self.std) + self.mean) / self.white

        low, high, off_level = np.inf, -np.inf, 0.0
        for block in map(plain, spool.blocks(images)):
            low, high = np.minimum(low, block.min()), np.maximum(high, block.max())
            off_level = max(off_level, abs(block - np.round(255 * block) / 255).max())
        if not -_OFF_LEVEL <= low <= high <= 1 + _OFF_LEVEL:
            return None
        if off_level <= _OFF_LEVEL:
            return _converted(images, np.uint8, lambda block: np.round(255 * plain(block)))
        is_whole = low <= _OFF_ENDS and high >= 1 - _OFF_ENDS
        return _converted(images, np.float32, lambda b: plain(b).clip(0, 1)) if is_whole else None


def as_array(values: Any) -> np.ndarray:
    """From a list, an array, or a tensor of any library on any device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat16" in str(values.dtype) else values
    try:
        return np.asarray(values)
    except ValueError as error:
        raise UserError(f"The images must be of one size ({first_line(error)}).") from error


def channels_last(images: np.ndarray) -> np.ndarray:
    """[N, H, W, C], from that, from grey images without channels, or from [N, C, H, W]."""
    if images.ndim == 3:
        return images[..., None]
    is_first = images.ndim == 4 and images.shape[1] in CHANNEL_COUNTS
    return (
        images.transpose(0, 2, 3, 1)
        if is_first and images.shape[3] not in CHANNEL_COUNTS
        else images
    )


def pixel_range(images: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value."""
    ends = np.array([(block.min(), block.max()) for block in spool.blocks(images)], float)
    return ends.min(), ends.max()


def clean_images(images: Any, name: str = "images", white: int | None = None) -> np.ndarray:
    """[N, H, W, C], as uint8 or as float32 in [0, 1]. `white` is their scale, if that is known."""
    images = channels_last(as_array(images))
    if images.ndim != 4 or images.size == 0 or images.dtype.kind not in "buif":
        raise UserError(
            f"{name} must be numbers of shape (N, H, W), (N, H, W, C) or (N, C, H, W), with N "
            f"above 0; got {images.dtype} {images.shape}."
        )
    check_image_shape(images.shape[1:], name)
    low, high = pixel_range(images)
    if not np.isfinite([low, high]).all():
        raise UserError(f"{name} holds NaN or infinite pixels.")
    if images.dtype == np.uint8 and high != 1:
        return images
    if low >= -ROUNDING and high <= 1 + ROUNDING:
        is_clean = images.dtype == np.float32 and low >= 0 and high <= 1
        return images if is_clean else _converted(images, np.float32, lambda b: b.clip(0, 1))
    if low >= 0 and high <= 255 and all((block % 1 == 0).all() for block in spool.blocks(images)):
        return _converted(images, np.uint8, lambda block: block)
    if white or (low >= -255 * ROUNDING and _DARKEST_WHITE <= high <= 255 * (1 + ROUNDING)):
        return _converted(images, np.float32, lambda block: (block / (white or 255)).clip(0, 1))
    raise UserError(
        f"{name} runs from {low:.4g} to {high:.4g}. Give pixels from 0 to 1 or from 0 to 255"
        + (
            ", as they were before any normalisation, and state that with --input_mean and "
            "--input_std. If they only overshoot after resizing, clip them."
            if low < 0
            else ": divide them by the value of white."
        )
    )


def _converted(
    images: np.ndarray, dtype: type, change: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    converted = spool.Spool(images.shape[1:], dtype)
    for block in spool.blocks(images):
        converted.append(change(block))
    return converted.array()


def check_image_shape(shape: tuple[int, ...], name: str) -> None:
    """Refuses an image past the limit on a side."""
    if max(shape[:2]) > MAX_IMAGE_SIDE:
        raise UserError(
            f"{name} is {shape[0]}×{shape[1]}, past the limit of {MAX_IMAGE_SIDE} pixels a side: "
            "make it smaller (--image_size resizes image files and TFDS sets)."
        )


def clean_labels(labels: Any, count: int, name: str = "labels") -> np.ndarray:
    """int32 [N], from (N,), (N, 1) or one-hot."""
    labels = as_array(labels)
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
