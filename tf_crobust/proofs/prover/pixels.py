"""The least and the greatest value of each pixel over a cell, which is a box of transforms."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_crobust.proofs.rounding import ADJUSTMENT_SLACK, PIXEL_SLACK, POSITION_SLACK
from tf_crobust.runtime import hardware
from tf_crobust.threat import Transform, TransformSpace
from tf_crobust.threat.family import BuiltIn, Matrix, after_resampling, in_reading_order, mapped
from tf_crobust.threat.fill import Fill, folded, grey_level, mirrored

# A cell that reads more source pixels along an axis is halved first, as its bounds are too loose.
MAX_WINDOW = 4


def pixel_ranges(
    images: tf.Tensor,
    centres: tf.Tensor,
    radii: tf.Tensor,
    fill: Fill,
    window: int,
    families: Sequence[Transform],
    margin: int = 0,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Bounds on the image under every transform within `radii` of `centres`: two [N, H, W, C].

    Args:
        images: [M, H, W, C]. Each has N / M of the cells, in a row.
        centres: [N, P].
        radii: [N, P], the cells' half-widths.
        window: how many source pixels to read along each axis; see `window_for`. A pixel whose
            reads need more gets the range from 0 to 1.
        margin: also bound so many pixels beyond each edge of the frame.
    """
    _, height, width, channels = images.shape
    at, within = (tf.unstack(rows[..., None, None], axis=1) for rows in (centres, radii))
    # Compiled as one, XLA would work out each cosine and each position again for every read.
    moves = [
        (family.matrix(*at[columns]), family.drift(at[columns], within[columns]))
        for family, columns in in_reading_order(families)
    ]
    corners, *spans = hardware.compiled(_spans)(moves, height, width, margin, fill)
    framed = tf.pad(
        images, [[0, 0], [1, window], [1, window], [0, 0]], constant_values=grey_level(fill)
    )
    rows, columns = height + 2, width + 2
    moved = [framed[:, i : i + rows, j : j + columns] for i, j in np.ndindex(window, window)]
    count = tf.shape(centres)[0]
    first = (tf.range(count) // (count // tf.shape(images)[0]))[:, None, None] * (rows * columns)
    reads = tf.gather(tf.reshape(tf.stack(moved, 3), [-1, window**2, channels]), first + corners)
    low, high = hardware.compiled(_extremes)(reads, *spans)
    return _adjusted(low, high, (centres - radii, centres + radii), families)


def window_for(
    radii: np.ndarray, image_shape: tuple[int, ...], space: TransformSpace, fill: Fill = 0.0
) -> int:
    """The window that holds the reads of every pixel, for cells of these half-widths."""
    turn, shift = math.radians(radii[0]), math.hypot(radii[1], radii[2])
    others = (radii * space.is_geometric)[3:].sum()
    # Only reads within the frame matter, so this is their greatest distance from the centre.
    lever = max(image_shape[:2]) / 2 + 2 + shift
    if isinstance(fill, str):  # Then all reads do.
        lever = math.hypot(*image_shape[:2]) / 2 + math.hypot(*space.high[1:3]) + shift
    reach = space.stretch * (shift + lever * (turn + turn**2 / 2 + others))
    return 3 + math.floor(2 * reach + 0.01)


def _adjusted(
    low: tf.Tensor, high: tf.Tensor, cells: Sequence[tf.Tensor], families: Sequence[Transform]
) -> tuple[tf.Tensor, tf.Tensor]:
    """The ranges after the families that are not geometric, which may enlarge any rounding."""
    later = after_resampling(families)
    if not later:
        return low, high
    for family, columns in later:
        low, high = low - PIXEL_SLACK, high + PIXEL_SLACK
        ends = [end[:, columns] for end in cells]
        if isinstance(family, BuiltIn):
            low, high = family.ranges(low, high, *ends)
            low, high = low - ADJUSTMENT_SLACK, high + ADJUSTMENT_SLACK
        else:
            limits = np.array(list(family.limits.values()), np.float32).T
            ends = [tf.clip_by_value(end, *limits) for end in ends]
            low, high = family.ranges(*(tf.clip_by_value(e, 0.0, 1.0) for e in (low, high)), *ends)
    # Written so that a NaN from a user's ranges becomes the whole range.
    low, high = tf.where(low > 0, low, 0.0), tf.where(high < 1, high, 1.0)
    return tf.minimum(low, 1.0), tf.maximum(high, 0.0)


def _spans(
    moves: list[tuple[Matrix, Matrix]], height: int, width: int, margin: int, fill: Fill
) -> tuple[tf.Tensor, ...]:
    """For each pixel, the first framed pixel that it may read, and its reads' ends from there."""
    u = tf.range(-margin, width + margin, dtype=tf.float32) - (width - 1) / 2
    v = tf.range(-margin, height + margin, dtype=tf.float32)[:, None] - (height - 1) / 2
    reach_u, reach_v, slack = 0.0, 0.0, POSITION_SLACK / 2 * max(height, width)
    for matrix, drift in moves:
        u, v = mapped(matrix, u, v)
        first, second = ((abs(row[0]), abs(row[1]), 0) for row in matrix)
        reach_u, reach_v = mapped((first, second), reach_u, reach_v)
        drift_u, drift_v = mapped(drift, abs(u) + reach_u, abs(v) + reach_v)
        reach_u, reach_v = reach_u + drift_u + slack, reach_v + drift_v + slack
    if not isinstance(fill, str):
        # A pixel that reads only the fill is constant, however far its source position moves.
        reads_image = (abs(u) - reach_u < (width + 1) / 2) & (abs(v) - reach_v < (height + 1) / 2)
        reach_u, reach_v = tf.where(reads_image, reach_u, 0.0), tf.where(reads_image, reach_v, 0.0)
    column, *across = _span(u, reach_u, width, fill)
    row, *along = _span(v, reach_v, height, fill)
    return row * (width + 2) + column, *across, *along


def _extremes(reads: tf.Tensor, *spans: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    pixels, window = tf.unstack(reads, axis=3), math.isqrt(reads.shape[3])
    across, along = spans[:2], spans[2:]
    rows = [_knots(pixels[i * window : (i + 1) * window], *across) for i in range(window)]
    values = [value for line in zip(*rows, strict=True) for value in _knots(line, *along)]
    fits = tf.maximum(across[1], along[1]) <= window - 1
    low, high = (functools.reduce(extreme, values) for extreme in (tf.minimum, tf.maximum))
    return tf.where(fits, low, 0.0), tf.where(fits, high, 1.0)


def _span(place: tf.Tensor, reach: tf.Tensor, size: int, fill: Fill) -> tuple[tf.Tensor, ...]:
    """The first framed pixel that a read may touch, and the reads' two ends measured from it."""
    place += (size - 1) / 2
    if fill == "reflect":  # A mirror brings no two reads farther apart.
        place, fill = mirrored(place, size), "edge"
    start, end = (folded(place + offset, size, fill) for offset in (-reach, reach))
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
