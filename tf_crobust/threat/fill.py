"""What lies outside an image: a grey level, its mirror image, or its nearest edge pixel."""

from typing import TypeAlias

from tf_crobust.threat.late import Tensor, tf

Fill: TypeAlias = float | str
FILL_MODES = ("reflect", "edge")


def grey_level(fill: Fill) -> float:
    """The fill if it is a number, and else black."""
    return 0.0 if isinstance(fill, str) else fill


def folded(places: Tensor, size: int, fill: Fill) -> Tensor:
    """For positions along an axis, those from −1 to `size` that read the same."""
    if not isinstance(fill, str):
        return tf.clip_by_value(places, -1.0, float(size))
    places = mirrored(places, size) if fill == "reflect" else places
    return tf.clip_by_value(places, 0.0, size - 1.0)


def mirrored(places: Tensor, size: int) -> Tensor:
    """The positions between two mirrors, which stand half a pixel beyond the outermost pixels."""
    places += 0.5
    return abs(places - 2 * size * tf.round(places / (2 * size))) - 0.5


def padded(images: Tensor, margin: int, fill: Fill, axes: tuple[int, ...] = (1, 2)) -> Tensor:
    """Images [N, H, W, C] with so many pixels of fill at both ends of these axes."""
    if not isinstance(fill, str):
        margins = [[margin * (axis in axes)] * 2 for axis in range(4)]
        return tf.pad(images, margins, constant_values=fill)
    for axis in axes:
        size = images.shape[axis]
        beyond = [*range(-margin, 0), *range(size, size + margin)]
        if fill == "reflect":
            beyond = [min(place % (2 * size), (-1 - place) % (2 * size)) for place in beyond]
        lines = [cut(images, axis, min(max(place, 0), size - 1), 1) for place in beyond]
        images = tf.concat([*lines[:margin], images, *lines[margin:]], axis)
    return images


def cut(images: Tensor, axis: int, start: int, size: int) -> Tensor:
    """So many rows or columns of the images."""
    return images[(slice(None),) * axis + (slice(start, start + size),)]
