"""Named threats, whose limits follow the size of the images."""

from collections.abc import Callable, Sequence
from typing import Any

# The camera's limits in pixels are set for photographs of this shorter side.
_SIDE = 224
# It stands in for the images' shape until the data is open.
USUAL_SHAPE = (_SIDE, _SIDE, 3)


def camera(image_shape: Sequence[int]) -> dict[str, Any]:
    """The fields of a mild threat, such as one camera's pictures of one scene differ by."""
    scale, channels = min(image_shape[:2]) / _SIDE, image_shape[2]
    colour = {"max_white_balance": 0.05, "max_saturation": 0.2, "max_hue": 5}
    # JPEG's blocks of 8 pixels take more of a small image.
    quality = min(max(round(100 - 40 * scale), 60), 90)
    return {
        "epsilon": 1 / 255,
        "max_rotation": 5,
        "max_translation": round(max(4 * scale, 1), 1),
        "max_zoom": 0.05,
        "fill": "reflect",
        "max_blur": round(min(max(scale, 0.5), 8), 2),
        **(colour if channels == 3 else {}),
        "max_contrast": 0.1,
        "max_brightness": 0.05,
        "max_gamma": 0.2,
        "min_jpeg_quality": quality if channels in (1, 3) else 0,
    }


PRESETS: dict[str, Callable[[Sequence[int]], dict[str, Any]]] = {"camera": camera}
