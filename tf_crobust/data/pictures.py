"""Decode one image file as a viewer would show it."""

import contextlib
import dataclasses
import io
import warnings
from collections.abc import Callable, Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tf_crobust.errors import UserError
from tf_crobust.store import files

EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF")
_PNG_DEPTH_BYTE = 24
_MOST_ASPECT = 100


@dataclasses.dataclass(frozen=True)
class Embedded:
    """A picture within another file. `name` says where, for a message."""

    name: str
    read: Callable[[], bytes]

    def __str__(self) -> str:
        return self.name


File = str | Embedded


@contextlib.contextmanager
def _opened(path: File) -> Iterator[Image.Image]:
    """The picture, upright and with eight bits a channel."""
    content = path.read() if isinstance(path, Embedded) else files.read_bytes(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            picture = Image.open(io.BytesIO(content), formats=_FORMATS)
        tags = getattr(picture, "tag_v2", {})
        depth = tags.get(ExifTags.Base.BitsPerSample, (8,))[0]
        depth = content[_PNG_DEPTH_BYTE] if picture.format == "PNG" else depth
        unsigned = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1
        yield _in_eight_bits(ImageOps.exif_transpose(picture), depth, unsigned, path)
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


def _in_eight_bits(picture: Image.Image, depth: int, unsigned: bool, path: File) -> Image.Image:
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
    levels = np.round(values * (255 / _white_of(values, depth, path))).clip(0, 255).astype(np.uint8)
    if clear is None:
        return Image.fromarray(levels)
    return Image.fromarray(np.dstack([levels, np.where(values == clear, 0, 255).astype(np.uint8)]))


def _white_of(values: np.ndarray, depth: int, path: File) -> int:
    """The value of white. For floats and 32-bit integers, the smallest usual one that fits."""
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "f":
        whites = [1, 255]
    elif depth == 32 and high < 2**24:
        whites = [255, 65_535]
    else:
        whites = [int(np.iinfo(values.dtype).max) if depth == 32 else 2**depth - 1]
    for white in whites:
        if low >= -1e-3 and high <= white * 1.001:
            return white
    raise UserError(
        f"{path} has pixels from {low:.4g} to {high:.4g}, so its white is unknown: save it with 8 "
        "or 16 bits, or as floats from 0 to 1."
    )


def inspect(path: File) -> tuple[tuple[int, int], bool]:
    """The upright (height, width), and whether any pixel has colour."""
    with _opened(path) as picture:
        coloured = Image.getmodebase(picture.mode) != "L"
        if coloured:
            pixels = np.asarray(picture.convert("RGBA"))[..., :3]
            coloured = bool((pixels != pixels[..., :1]).any())
    return (picture.height, picture.width), coloured


def resized(width: int, height: int, shorter_side: int) -> tuple[int, int]:
    """The size with that shorter side. The longer one is rounded down, as torchvision's is."""
    shortest = min(width, height)
    return width * shorter_side // shortest, height * shorter_side // shortest


def decode(
    path: File,
    shape: tuple[int, ...],
    background: float,
    resize: bool,
    shorter_side: int | None = None,
    interpolation: str = "bilinear",
) -> np.ndarray:
    """uint8 pixels of `shape`: upright, with transparency laid over `background`.

    Args:
        resize: stretch a picture of another size.
        shorter_side: resize that side to this length (0 leaves it), then cut out the centre.
    """
    (height, width, channels), resampling = shape, Image.Resampling[interpolation.upper()]
    with _opened(path) as picture:
        if picture.has_transparency_data:
            backdrop = Image.new("RGBA", picture.size, (round(255 * background),) * 3 + (255,))
            picture = Image.alpha_composite(backdrop, picture.convert("RGBA"))
        picture = picture.convert("L" if channels == 1 else "RGB")
    if shorter_side is not None:
        if shorter_side:
            size = resized(*picture.size, shorter_side)
            if max(size) > _MOST_ASPECT * shorter_side:
                raise UserError(
                    f"{path} is over {_MOST_ASPECT} times as long as it is wide: crop it."
                )
            picture = picture.resize(size, resampling)
        if picture.width < width or picture.height < height:
            raise UserError(f"{path} is smaller than --crop={width}: give --resize as well.")
        left, top = round((picture.width - width) / 2), round((picture.height - height) / 2)
        picture = picture.crop((left, top, left + width, top + height))
    if picture.size != (width, height):
        if not resize:
            raise UserError(
                f"{path} is {picture.height}×{picture.width} but others are {height}×{width}: "
                "give --image_size, or --resize and --crop."
            )
        picture = picture.resize((width, height), resampling)
    return np.asarray(picture).reshape(shape)
