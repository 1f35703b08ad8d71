"""Decode one image file as a viewer would show it."""

import contextlib
import dataclasses
import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, ImageOps

from tf_crobust.config import DataConfig
from tf_crobust.errors import UserError
from tf_crobust.store import files

EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF")
_PNG_DEPTH_BYTE = 24
_MOST_ASPECT = 100  # A longer strip would fill the memory once its short side is resized.
WHITE_OF_16_BITS = 2**16 - 1
_MOST_SENSOR_BITS = 14  # Cameras and scanners store 10, 12 or 14 bits in files of 16.


@dataclasses.dataclass(frozen=True)
class Embedded:
    """A picture within another file. `name` says where, for a message."""

    name: str
    read: Callable[[], bytes]

    def __str__(self) -> str:
        return self.name


File = str | Embedded


@contextlib.contextmanager
def _opened(path: File) -> Iterator[tuple[Image.Image, int, bytes]]:
    """The picture as Pillow reads it, the bits of a channel in its file, and the file's bytes."""
    content = path.read() if isinstance(path, Embedded) else files.read_bytes(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            picture = Image.open(io.BytesIO(content), formats=_FORMATS)
        depth = getattr(picture, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (8,))[0]
        yield picture, content[_PNG_DEPTH_BYTE] if picture.format == "PNG" else depth, content
    except UserError:
        raise
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise UserError(
            f"{path} has over {Image.MAX_IMAGE_PIXELS:,} pixels, the limit: make it smaller."
        ) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(
            f"{path} is corrupt, or of a kind that cannot be read: save it as a PNG, or remove it."
        ) from error


def _upright(path: File, white: int | None = None) -> Image.Image:
    """The picture with eight bits a channel. `white` is that of a file with 16."""
    with _opened(path) as (picture, depth, content):
        white = white if depth == 16 and white != WHITE_OF_16_BITS else None
        if white and not picture.mode.startswith("I"):  # Pillow keeps only the upper byte of these.
            if (picture.format, picture.mode) != ("PNG", "RGB"):
                raise UserError(f"--white_level needs {path} to be grey, or a PNG without alpha.")
            values = tf.io.decode_png(content, 3, tf.uint16).numpy()
            picture.paste(Image.fromarray(_levels(values, [white], path)))
        unsigned = getattr(picture, "tag_v2", {}).get(ExifTags.Base.SampleFormat, (1,))[0] == 1
        return _in_eight_bits(ImageOps.exif_transpose(picture), depth, unsigned, white, path)


def _in_eight_bits(
    picture: Image.Image, depth: int, unsigned: bool, white: int | None, path: File
) -> Image.Image:
    """Pillow would clip deep pixels, and leaves a transparent level at the file's own depth."""
    clear = picture.info.get("transparency")
    if picture.mode == "L" and depth < 8 and isinstance(clear, int) and clear < 2**depth:
        picture.info["transparency"] = clear * 255 // (2**depth - 1)
    if picture.mode == "RGB" and depth == 16 and clear is not None:
        picture.info["transparency"] = tuple(level >> 8 for level in clear)
    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.asarray(picture)
    if depth == 32 and values.dtype.kind == "i" and unsigned:
        values = values.view(np.uint32)
    levels = _levels(values, [white] if white else _usual_whites(values, depth), path)
    if clear is None:
        return Image.fromarray(levels)
    return Image.fromarray(np.dstack([levels, np.where(values == clear, 0, 255).astype(np.uint8)]))


def _usual_whites(values: np.ndarray, depth: int) -> list[int]:
    """Floats and 32-bit integers often hold the values of a smaller type."""
    if values.dtype.kind == "f":
        return [1, 255]
    if depth == 32 and values.max() < 2**24:
        return [255, WHITE_OF_16_BITS]
    return [int(np.iinfo(values.dtype).max) if depth == 32 else 2**depth - 1]


def _levels(values: np.ndarray, whites: list[int], path: File) -> np.ndarray:
    """The values from 0 to 255, by the first of the whites that they fit, up to rounding."""
    low, high = float(values.min()), float(values.max())
    for white in whites:
        if low >= -1e-3 and high <= white * 1.001:
            return np.round(values * (255 / white)).clip(0, 255).astype(np.uint8)
    raise UserError(
        f"{path} has pixels from {low:.5g} to {high:.5g}, so its white is unknown: save it with 8 "
        "or 16 bits, or as floats from 0 to 1. For 16 bits, check any --white_level."
    )


def refuse_unused_bits(paths: Sequence[File]) -> None:
    """Stops if all the 16-bit pictures are nearly black. Only their owner knows what white is."""
    peaks = {}
    for path in paths:
        with _opened(path) as (picture, depth, _):
            if depth == 16 and picture.mode.startswith("I"):
                peaks[path] = int(np.asarray(picture).max())
            elif depth == 16:
                peaks[path] = int(np.asarray(picture.convert("RGB")).max()) << 8 | 255
    if peaks and (bits := max(1, *peaks.values()).bit_length()) <= _MOST_SENSOR_BITS:
        raise UserError(
            f"{next(iter(peaks))} and the pictures beside it seem to hold {bits} bits in files of "
            f"16, so they would be nearly black: give --white_level={2**bits - 1}. If the model "
            f"learnt from such dark pictures, give --white_level={WHITE_OF_16_BITS}."
        )


def inspect(path: File) -> tuple[tuple[int, int], bool]:
    """The upright (height, width), and whether any pixel has colour."""
    picture = _upright(path)
    is_coloured = Image.getmodebase(picture.mode) != "L" and bool(
        np.ptp(np.asarray(picture.convert("RGBA"))[..., :3], axis=2).any()
    )
    return (picture.height, picture.width), is_coloured


def decode_as(
    config: DataConfig, path: File, shape: Sequence[int], background: float
) -> np.ndarray:
    """`decode`, by the settings of a data set."""
    sizing = bool(config.image_size), config.crop and (config.resize or 0), config.interpolation
    rounded = math.floor if config.crop_rounding == "down" else round
    return decode(path, shape, background, *sizing, rounded, config.white_level)


def decode(
    path: File,
    shape: Sequence[int],
    background: float,
    resize: bool,
    shorter_side: int | None = None,
    interpolation: str = "bilinear",
    rounded: Callable[[float], int] = round,
    white: int | None = None,
) -> np.ndarray:
    """uint8 pixels of `shape`: upright, with transparency laid over `background`.

    Args:
        resize: stretch a picture of another size.
        shorter_side: resize that side to this length (0 leaves it), then cut out the centre.
        rounded: makes the crop's offset whole. torchvision rounds to even, and Transformers down.
    """
    (height, width, channels), resampling = shape, Image.Resampling[interpolation.upper()]
    picture = _upright(path, white)
    if picture.has_transparency_data:
        backdrop = Image.new("RGBA", picture.size, (round(255 * background),) * 3 + (255,))
        picture = Image.alpha_composite(backdrop, picture.convert("RGBA"))
    picture = picture.convert("L" if channels == 1 else "RGB")
    if shorter_side is not None:
        if shorter_side:  # The longer side is rounded down, as torchvision's is.
            size = [side * shorter_side // min(picture.size) for side in picture.size]
            if max(size) > _MOST_ASPECT * shorter_side:
                raise UserError(
                    f"{path} is over {_MOST_ASPECT} times as long as it is wide: crop it."
                )
            picture = picture.resize(size, resampling)
        if picture.width < width or picture.height < height:
            raise UserError(f"{path} is smaller than --crop={width}: give --resize as well.")
        left, top = rounded((picture.width - width) / 2), rounded((picture.height - height) / 2)
        picture = picture.crop((left, top, left + width, top + height))
    if picture.size != (width, height):
        if not resize:
            raise UserError(
                f"{path} is {picture.height}×{picture.width} but others are {height}×{width}: "
                "give --image_size, or --resize and --crop."
            )
        picture = picture.resize((width, height), resampling)
    return np.asarray(picture).reshape(shape)
