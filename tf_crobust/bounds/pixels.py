"""The least and the greatest value of each pixel over a cell, which is a box of (θ, dx, dy)."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

# Added to every reach, per pixel of the image's side. A float32 warp misplaces a read by less.
POSITION_SLACK = 1e-6


def pixel_ranges(
    images: tf.Tensor, centres: tf.Tensor, radii: tf.Tensor, fill: float, window: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Bounds on `warp(image, t)` for every t within `radii` of `centres`: two [N, H, W, C].

    Args:
        images: [N, H, W, C], or [1, H, W, C] for N cells of one image.
        centres: [N, 3].
        radii: [N, 3], the cells' half-widths.
        window: how many source pixels to read along each axis; see `window_for`. A pixel whose
            reads need more gets the range from 0 to 1.
    """
    _, height, width, channels = images.shape
    # Compiled as one, XLA would work out each cosine and each position again for every read.
    angles = centres[:, 0] * (math.pi / 180)
    corners, *spans = _spans(tf.cos(angles), tf.sin(angles), centres, radii, height, width)
    framed = tf.pad(images, [[0, 0], [1, window], [1, window], [0, 0]], constant_values=fill)
    rows, columns = height + 2, width + 2
    patches = tf.stack(
        [framed[:, i : i + rows, j : j + columns] for i, j in np.ndindex(window, window)], 3
    )
    first = tf.range(tf.shape(images)[0])[:, None, None] * (rows * columns)
    reads = tf.gather(tf.reshape(patches, [-1, window**2, channels]), first + corners)
    return _extremes(reads, *spans)


def window_for(radii: np.ndarray, image_shape: tuple[int, ...]) -> int:
    """The window that holds the reads of every pixel, for cells of these half-widths."""
    turn, shift = math.radians(radii[0]), math.hypot(radii[1], radii[2])
    # Reads from beyond the frame are all of the fill, so those within it have the longest lever.
    lever = max(image_shape[:2]) / 2 + 2 + shift
    return 3 + math.floor(2 * (shift + lever * (turn + turn**2 / 2)) + 0.01)


@tf.function(jit_compile=True, autograph=False)
def _spans(
    cos: tf.Tensor, sin: tf.Tensor, centres: tf.Tensor, radii: tf.Tensor, height: int, width: int
) -> tuple[tf.Tensor, ...]:
    """For each pixel, the first framed pixel that it may read, and its reads' ends from there."""
    cos, sin = cos[:, None, None], sin[:, None, None]
    _, dx, dy = tf.unstack(centres[..., None, None], num=3, axis=1)
    turn, right, down = tf.unstack(radii[..., None, None], num=3, axis=1)
    turn *= math.pi / 180
    x = tf.range(width, dtype=tf.float32) - (width - 1) / 2 - dx
    y = tf.range(height, dtype=tf.float32)[:, None] - (height - 1) / 2 - dy
    u, v = cos * x - sin * y, sin * x + cos * y
    shift_u, shift_v = abs(cos) * right + abs(sin) * down, abs(sin) * right + abs(cos) * down
    far_u, far_v = abs(u) + shift_u, abs(v) + shift_v
    slack = POSITION_SLACK * max(height, width)
    # A turn by a moves u by at most |v| sin a + |u| (1 − cos a).
    reach_u = shift_u + far_v * turn + far_u * turn**2 / 2 + slack
    reach_v = shift_v + far_u * turn + far_v * turn**2 / 2 + slack
    # A pixel that reads only the fill needs no reach, and its long lever would overrun the window.
    reads_image = (abs(u) - reach_u < (width + 1) / 2) & (abs(v) - reach_v < (height + 1) / 2)
    reach_u, reach_v = tf.where(reads_image, reach_u, 0.0), tf.where(reads_image, reach_v, 0.0)
    column, *across = _span(u, reach_u, width)
    row, *along = _span(v, reach_v, height)
    return row * (width + 2) + column, *across, *along


@tf.function(jit_compile=True, autograph=False)
def _extremes(reads: tf.Tensor, *spans: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    pixels, window = tf.unstack(reads, axis=3), math.isqrt(reads.shape[3])
    across, along = spans[:2], spans[2:]
    rows = [_knots(pixels[i * window : (i + 1) * window], *across) for i in range(window)]
    values = [value for line in zip(*rows, strict=True) for value in _knots(line, *along)]
    fits = tf.maximum(across[1], along[1]) <= window - 1
    return (
        tf.where(fits, functools.reduce(tf.minimum, values), 0.0),
        tf.where(fits, functools.reduce(tf.maximum, values), 1.0),
    )


def _span(place: tf.Tensor, reach: tf.Tensor, size: int) -> tuple[tf.Tensor, ...]:
    """The first framed pixel that a read may touch, and the reads' two ends measured from it."""
    start, end = (
        tf.clip_by_value((size - 1) / 2 + place + offset, -1.0, float(size))
        for offset in (-reach, reach)
    )
    first = tf.floor(start)
    return tf.cast(first, tf.int32) + 1, (start - first)[..., None], (end - first)[..., None]


def _knots(line: Sequence[tf.Tensor], start: tf.Tensor, end: tf.Tensor) -> list[tf.Tensor]:
    """A line of pixels at both ends of a span and at each pixel within: where it is extreme."""
    values, reached = [line[0] + start * (line[1] - line[0])], line[0]
    for place in range(1, len(line)):
        share = tf.clip_by_value(end - (place - 1), 0.0, 1.0)
        reached += share * (line[place] - line[place - 1])
        values.append(reached)
    return values
