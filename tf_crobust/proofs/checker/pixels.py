"""The checker's own reading of each family of transforms: pixel ranges over cells, in float64."""

import collections

import numpy as np
import tensorflow as tf
from scipy import ndimage

from tf_crobust.proofs.checker.adjustments import adjusted_ranges
from tf_crobust.proofs.rounding import PIXEL_SLACK, POSITION_SLACK
from tf_crobust.threat import TransformSpace
from tf_crobust.threat.family import BuiltIn, with_columns
from tf_crobust.threat.fill import Fill

# A cell that reads more pixels along an axis gets the whole range. The prover stops at half.
_MAX_KNOTS = 8
_Columns = dict[str, np.ndarray]


def cell_ranges(
    image: np.ndarray,
    centres: np.ndarray,
    radii: np.ndarray,
    fill: Fill,
    space: TransformSpace,
    margin: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """The range of every pixel over each cell, by SciPy's reads where the surface is extreme.

    With a `margin`, so many pixels beyond each edge of the frame are bounded too.
    """
    # Our parameters come first, and a user's may have the name of one that the threat lacks.
    ours = [name for f in space.families if isinstance(f, BuiltIn) for name in f.parameters]
    at, within = (
        collections.defaultdict(float, zip(ours, rows.T[..., None, None], strict=False))
        for rows in (centres, radii)
    )
    places, reach = _reads(image.shape, at, within, margin)  # type: ignore[arg-type]
    sizes = np.array(image.shape[:2])[:, None, None, None]
    first, last = (places + (sizes - 1) / 2 + end for end in (-reach, reach))
    if fill == "reflect":  # The image and its mirror image repeat.
        first, last = first % (2 * sizes), first % (2 * sizes) + 2 * reach
    else:
        first, last = np.clip(first, -1, sizes), np.clip(last, -1, sizes)
    knots = int((np.ceil(last) - np.floor(first)).max()) + 1
    if knots > _MAX_KNOTS:
        black = np.zeros((*first.shape[1:], image.shape[2]))
        return black, black + 1
    planes = [_plane_ranges(plane, first, last, knots, fill) for plane in np.moveaxis(image, 2, 0)]
    low, high = np.stack(planes, axis=-1)
    cell = {name: np.array([at[name] - within[name], at[name] + within[name]]) for name in ours}
    low, high = adjusted_ranges(low, high, {name: pair[..., None] for name, pair in cell.items()})
    for family, columns in with_columns(space.families):
        if not isinstance(family, BuiltIn):
            ends = *_widened(low, high), *((centres + s * radii)[:, columns] for s in (-1, 1))
            low, high = np.array(family.ranges(*(tf.constant(e, tf.float32) for e in ends)), float)
            low, high = np.nan_to_num(low, nan=0).clip(0, 1), np.nan_to_num(high, nan=1).clip(0, 1)
    return low, high


def _reads(
    shape: tuple[int, ...], at: _Columns, within: _Columns, margin: int
) -> tuple[np.ndarray, np.ndarray]:
    """Where each pixel reads from at a cell's centre, as (y, x), and how far that can move."""
    height, width, _ = shape
    slack = POSITION_SLACK / 2 * max(height, width)
    theta, turn = np.radians(at["rotation"]), np.radians(within["rotation"])
    cos, sin = np.cos(theta), np.sin(theta)
    right, down = within["shift_right"], within["shift_down"]
    x = np.arange(-margin, width + margin) - (width - 1) / 2 - at["shift_right"]
    y = np.arange(-margin, height + margin)[:, None] - (height - 1) / 2 - at["shift_down"]
    places = np.array([sin * x + cos * y, cos * x - sin * y])
    shifts = np.array([abs(sin) * right + abs(cos) * down, abs(cos) * right + abs(sin) * down])
    far = abs(places) + shifts
    reach = shifts + far[::-1] * turn + far * turn**2 / 2 + slack
    # A position is farthest from the centre where the picture is smallest.
    size, smallest = 1 + at["zoom"], 1 + at["zoom"] - within["zoom"]
    places, reach = places / size, (abs(places) + reach) / smallest - abs(places) / size
    reach[1] += abs(at["shear"]) * reach[0] + within["shear"] * (abs(places[0]) + reach[0])
    places[1] += at["shear"] * places[0]
    return places, reach


def _widened(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (low - PIXEL_SLACK / 2).clip(0, 1), (high + PIXEL_SLACK / 2).clip(0, 1)


def _plane_ranges(
    plane: np.ndarray, first: np.ndarray, last: np.ndarray, knots: int, fill: Fill
) -> np.ndarray:
    plane = plane.astype(np.float64)
    if fill == "reflect":
        framed = np.pad(plane, [(1, size + knots) for size in plane.shape], "symmetric")
    elif fill == "edge":
        framed = np.pad(plane, (1, knots), "edge")
    else:
        framed = np.pad(plane, (1, knots), constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(framed, (knots, knots))
    corner = tuple(np.floor(first).astype(int) + 1)
    ranges = np.array([windows.min((2, 3))[corner], windows.max((2, 3))[corner]])
    uneven = ranges[0] < ranges[1]  # Elsewhere, as on a plain background, there is nothing to read.
    start, end = first[:, uneven, None], last[:, uneven, None]
    rows, columns = np.clip(np.floor(start) + np.arange(knots), start, end) + 1
    places = np.broadcast_arrays(rows[:, :, None], columns[:, None])
    reads = ndimage.map_coordinates(framed, places, order=1)
    ranges[:, uneven] = reads.min((1, 2)), reads.max((1, 2))
    return ranges
