"""Bounds on each pixel over a cell, which is a box of transforms: a range, and a plane."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.proofs.rounding import ADJUSTMENT_SLACK, PIXEL_SLACK, POSITION_SLACK
from tf_crobust.runtime import hardware
from tf_crobust.threat import Transform, TransformSpace
from tf_crobust.threat.affine import AffineImages
from tf_crobust.threat.family import (
    BuiltIn,
    Matrix,
    after_resampling,
    in_reading_order,
    mapped,
)
from tf_crobust.threat.fill import Fill

# A cell that reads more source pixels along an axis is halved first, as its bounds are too loose.
MAX_WINDOW = 4
# For the rounding of a plane's own sums.
_PLANE_SLACK = 2 * PIXEL_SLACK
_Pair = tuple[Any, Any]
# A geometric family's matrix at a cell's centre, and its drift over the cell.
_Move = tuple[Matrix, Matrix]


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
    reads, spans = _reads(images, _moves(centres, radii, families), fill, window, margin)
    return _ranges(reads, spans, centres, radii, families)


def ranges_and_planes(
    images: tf.Tensor,
    centres: tf.Tensor,
    radii: tf.Tensor,
    fill: Fill,
    window: int,
    families: Sequence[Transform],
    margin: int = 0,
    varying: Sequence[str] = (),
) -> tuple[_Pair, AffineImages]:
    """`pixel_ranges`, and planes in `varying` from the same reads. All families are ours."""
    moves, (height, width) = _moves(centres, radii, families), images.shape[1:3]
    at, within = (tf.unstack(rows[..., None, None], axis=1) for rows in (centres, radii))
    tangents = [
        dict(zip(family.parameters, family.tangents(at[own], within[own]), strict=True))
        for family, own in in_reading_order(families)
    ]
    paths = hardware.compiled(_paths)(moves, tangents, height, width, margin, tuple(varying))
    reads, spans = _reads(images, moves, fill, window, margin)
    found = hardware.compiled(_secant_plane)(reads, spans, *paths)
    later = after_resampling(families)
    for family, own in later:
        assert isinstance(family, BuiltIn)
        found = found._replace(radius=found.radius + PIXEL_SLACK)
        found = hardware.compiled(_after)(family, found, centres[:, own], radii[:, own])
    found = hardware.compiled(AffineImages.clipped)(found) if later else found
    return _ranges(reads, spans, centres, radii, families), found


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


def _ranges(
    reads: tf.Tensor,
    spans: list[tf.Tensor],
    centres: tf.Tensor,
    radii: tf.Tensor,
    families: Sequence[Transform],
) -> _Pair:
    low, high = hardware.compiled(_extremes)(reads, *spans)
    return _adjusted(low, high, (centres - radii, centres + radii), families)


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


def _after(family: BuiltIn, images: AffineImages, *cells: tf.Tensor) -> AffineImages:
    centre, slopes, radius = family.affine(images, *cells)
    return AffineImages(centre, slopes, radius + ADJUSTMENT_SLACK)


def _moves(centres: tf.Tensor, radii: tf.Tensor, families: Sequence[Transform]) -> list[_Move]:
    at, within = (tf.unstack(rows[..., None, None], axis=1) for rows in (centres, radii))
    return [
        (family.matrix(*at[columns]), family.drift(at[columns], within[columns]))
        for family, columns in in_reading_order(families)
    ]


def _reads(
    images: tf.Tensor, moves: list[_Move], fill: Fill, window: int, margin: int
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Each pixel's window of source pixels, and the ends of its reads from the window's corner."""
    _, height, width, channels = images.shape
    # Compiled as one, XLA would work out each cosine and each position again for every read.
    corners, *spans = hardware.compiled(_spans)(moves, height, width, margin, fill, window)
    rows, columns = (_corners(size, fill, window) for size in (height, width))
    framed = images
    for axis, (size, count) in enumerate(((height, rows), (width, columns)), 1):
        beyond = window, count - size - 1
        if isinstance(fill, str):
            lines = np.pad(np.arange(size), beyond, "symmetric" if fill == "reflect" else "edge")
            framed = tf.gather(framed, lines, axis=axis)
        else:
            padding = [beyond if each == axis else (0, 0) for each in range(4)]
            framed = tf.pad(framed, padding, constant_values=fill)
    moved = [framed[:, i : i + rows, j : j + columns] for i, j in np.ndindex(window, window)]
    count = tf.shape(corners)[0]
    first = (tf.range(count) // (count // tf.shape(images)[0]))[:, None, None] * (rows * columns)
    windows = tf.reshape(tf.stack(moved, 3), [-1, window**2, channels])
    return tf.gather(windows, first + corners), spans


def _corners(size: int, fill: Fill, window: int) -> int:
    """How many windows differ along an axis. The first lies wholly before the image."""
    return 2 * size if fill == "reflect" else size + window + 1


def _positions(
    moves: list[_Move], height: int, width: int, margin: int
) -> Iterator[tuple[_Pair, _Pair, _Pair]]:
    """After each move: where pixels read from, and their reach without its drift and with it."""
    u = tf.range(-margin, width + margin, dtype=tf.float32) - (width - 1) / 2
    v = tf.range(-margin, height + margin, dtype=tf.float32)[:, None] - (height - 1) / 2
    reach, slack = (0.0, 0.0), POSITION_SLACK / 2 * max(height, width)
    for matrix, drift in moves:
        (u, v), before = mapped(matrix, u, v), mapped(_sizes(matrix), *reach)
        more = mapped(drift, abs(u) + before[0], abs(v) + before[1])
        reach = before[0] + more[0] + slack, before[1] + more[1] + slack
        yield (u, v), before, reach


def _sizes(matrix: Matrix, offset: int = 0) -> Matrix:
    first, second = ((abs(row[0]), abs(row[1]), abs(row[2]) if offset else 0) for row in matrix)
    return first, second


def _spans(
    moves: list[_Move], height: int, width: int, margin: int, fill: Fill, window: int
) -> tuple[tf.Tensor, ...]:
    """For each pixel, the number of its window, and its reads' ends from that window's corner."""
    *_, ((u, v), _, (reach_u, reach_v)) = _positions(moves, height, width, margin)
    if not isinstance(fill, str):
        # A pixel that reads only the fill is constant, however far its source position moves.
        reads_image = (abs(u) - reach_u < (width + 1) / 2) & (abs(v) - reach_v < (height + 1) / 2)
        reach_u, reach_v = tf.where(reads_image, reach_u, 0.0), tf.where(reads_image, reach_v, 0.0)
    column, *across = _span(u, reach_u, width, fill, window)
    row, *along = _span(v, reach_v, height, fill, window)
    return row * _corners(width, fill, window) + column, *across, *along


def _paths(
    moves: list[_Move],
    tangents: list[dict[str, Matrix]],
    height: int,
    width: int,
    margin: int,
    varying: tuple[str, ...],
) -> tuple[dict[str, _Pair], _Pair]:
    """How each parameter moves a pixel's source position, and how far that strays from them all."""
    slopes, stray = dict[str, _Pair](), (0.0, 0.0)
    steps = zip(moves, tangents, _positions(moves, height, width, margin), strict=True)
    for (matrix, _), own, ((u, v), before, reach) in steps:
        linear: Any = [(*row[:2], 0) for row in matrix]
        slopes = {name: mapped(linear, *slope) for name, slope in slopes.items()}
        slopes |= {name: mapped(own[name], u, v) for name in own if name in varying}
        straight = [mapped(_sizes(tangent, 1), abs(u), abs(v)) for tangent in own.values()]
        first, second = (
            kept + reach[axis] - before[axis] - sum(part[axis] for part in straight)
            for axis, kept in enumerate(mapped(_sizes(matrix), *stray))
        )
        stray = first, second
    return {name: (x + 0 * u, y + 0 * u) for name, (x, y) in slopes.items()}, stray


def _at_knots(reads: tf.Tensor, spans: Sequence[tf.Tensor]) -> tuple[list[Any], tf.Tensor]:
    """The surface at each knot across and each knot along, and whether the window holds all."""
    pixels, window = tf.unstack(reads, axis=3), math.isqrt(reads.shape[3])
    across, along = spans[:2], spans[2:]
    rows = [_knots(pixels[i * window : (i + 1) * window], *across) for i in range(window)]
    values = [_knots(line, *along) for line in zip(*rows, strict=True)]
    return values, tf.maximum(across[1], along[1]) <= window - 1


def _least_and_greatest(values: list[tf.Tensor], fits: tf.Tensor) -> _Pair:
    low, high = (functools.reduce(extreme, values) for extreme in (tf.minimum, tf.maximum))
    return tf.where(fits, low, 0.0), tf.where(fits, high, 1.0)


def _extremes(reads: tf.Tensor, *spans: tf.Tensor) -> _Pair:
    values, fits = _at_knots(reads, spans)
    return _least_and_greatest([value for line in values for value in line], fits)


def _secant_plane(
    reads: tf.Tensor, spans: list[tf.Tensor], paths: dict[str, _Pair], stray: _Pair
) -> AffineImages:
    """Less a plane through its corners, the surface is still extreme only at the knots."""
    values, fits = _at_knots(reads, spans)
    (first, *_, last), gains, heights = values, [], []
    rises = last[0] + last[-1] - first[0] - first[-1], first[-1] + last[-1] - first[0] - last[0]
    for rise, (start, end) in zip(rises, (spans[:2], spans[2:]), strict=True):
        gains.append(tf.where(fits, tf.math.divide_no_nan(rise, 2 * (end - start)), 0.0))
        knots = [tf.minimum(tf.maximum(float(k), start), end) for k in range(len(values))]
        heights.append([gains[-1] * (knot - (start + end) / 2) for knot in knots])
    rests = [
        values[i][j] - heights[0][i] - heights[1][j]
        for i, j in np.ndindex(len(values), len(values))
    ]
    low, high = _least_and_greatest(rests, fits)
    slopes = {
        name: gains[0] * x[..., None] + gains[1] * y[..., None] for name, (x, y) in paths.items()
    }
    bend = abs(gains[0]) * stray[0][..., None] + abs(gains[1]) * stray[1][..., None]
    return AffineImages((low + high) / 2, slopes, (high - low) / 2 + bend + _PLANE_SLACK)


def _span(
    place: tf.Tensor, reach: tf.Tensor, size: int, fill: Fill, window: int
) -> tuple[tf.Tensor, ...]:
    """The number of the window that a read starts in, and the reads' two ends from its corner."""
    start, end = (place + (size - 1) / 2 + offset for offset in (-reach, reach))
    first, count = tf.floor(start), _corners(size, fill, window)
    number = tf.cast(first, tf.int32) + window
    # An image and its mirror image repeat, and any other fill stays the same beyond the frame.
    number = number % count if fill == "reflect" else tf.clip_by_value(number, 0, count - 1)
    return number, (start - first)[..., None], (end - first)[..., None]


def _knots(line: Sequence[tf.Tensor], start: tf.Tensor, end: tf.Tensor) -> list[tf.Tensor]:
    """A line of pixels at both ends of a span and at each pixel within: where it is extreme."""
    values, reached = [line[0] + start * (line[1] - line[0])], line[0]
    for place in range(1, len(line)):
        share = tf.clip_by_value(end - (place - 1), 0.0, 1.0)
        reached += share * (line[place] - line[place - 1])
        values.append(reached)
    return values
