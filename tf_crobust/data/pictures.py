"""Decode one image file as a viewer would show it."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tf_crobust import files
from tf_crobust.errors import UserError

EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF")
_QUARTER_TURNS = (5, 6, 7, 8)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            picture = Image.open(io.BytesIO(files.read_bytes(path)), formats=_FORMATS)
        yield picture
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise UserError(
            f"{path} has over {Image.MAX_IMAGE_PIXELS:,} pixels, the limit: make it smaller."
        ) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} is corrupt or is no image: mend or remove it.") from error


def inspect(path: str) -> tuple[tuple[int, int], bool]:
    """The upright (height, width), and whether any pixel has colour."""
    with _opened(path) as picture:
        width, height = picture.size
        turned = picture.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        coloured = Image.getmodebase(picture.mode) != "L"
        if coloured:
            pixels = np.asarray(picture.convert("RGBA"))[..., :3]
            coloured = bool((pixels != pixels[..., :1]).any())
    return (width, height) if turned else (height, width), coloured


def decode(path: str, shape: tuple[int, ...], background: float, resize: bool) -> np.ndarray:
    """uint8 pixels of `shape`: upright, with transparency laid over `background`."""
    height, width, channels = shape
    with _opened(path) as opened:
        picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
            picture = Image.fromarray(np.round(np.asarray(picture) / 257).astype(np.uint8))
        if picture.has_transparency_data:
            backdrop = Image.new("RGBA", picture.size, (round(255 * background),) * 3 + (255,))
            picture = Image.alpha_composite(backdrop, picture.convert("RGBA"))
        picture = picture.convert("L" if channels == 1 else "RGB")
    if picture.size != (width, height):
        if not resize:
            raise UserError(
                f"{path} is {picture.height}×{picture.width} but others are {height}×{width}: "
                "give --image_size."
            )
        picture = picture.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(picture).reshape(shape)
