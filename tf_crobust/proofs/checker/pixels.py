"""The checker's own reading of the transforms: bounds on pixels over cells, in float64."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import ndimage

from tf_crobust.proofs.checker.adjustments import adjusted_ranges
from tf_crobust.proofs.checker.first_order import FirstOrder, adjusted_planes
from tf_crobust.proofs.rounding import PIXEL_SLACK, POSITION_SLACK
from tf_crobust.threat import TransformSpace
from tf_crobust.threat.family import BuiltIn, with_columns
from tf_crobust.threat.fill import Fill

# A cell that reads more pixels along an axis gets the whole range. The prover stops at half.
_MAX_KNOTS = 8
_MODES = {"reflect": "reflect", "edge": "nearest"}
_Columns = dict[str, Any]


class _Reads(NamedTuple):
    """Source positions [2, N, H, W], as (y, x) from the image's centre.

    Args:
        places: at a cell's centre, and `reach` how far they can move from there.
        slopes: how each parameter moves them, and `stray` how far they can lie from that.
    """

    places: np.ndarray
    reach: np.ndarray
    slopes: _Columns
    stray: np.ndarray


def cell_bounds(
    image: np.ndarray,
    centres: np.ndarray,
    radii: np.ndarray,
    fill: Fill,
    space: TransformSpace,
    margin: int = 0,
    sloped: tuple[str, ...] = (),
) -> tuple[np.ndarray, FirstOrder | None]:
    """The range [2, N, H, W, C] of every pixel over each cell, and its plane in the `sloped` names.

    With a `margin`, so many pixels beyond each edge of the frame are bounded too.
    """
    # Our parameters come first, and a user's may have the name of one that the threat lacks.
    ours = [name for f in space.families if isinstance(f, BuiltIn) for name in f.parameters]
    at, within = (
        collections.defaultdict(float, zip(ours, rows.T[..., None, None], strict=False))
        for rows in (centres, radii)
    )
    reads = _reads(image.shape, at, within, margin)
    surfaces = [_surface(plane, reads, fill) for plane in image.astype(float).transpose(2, 0, 1)]
    low, high, *gains, below, above = np.stack(surfaces, axis=-1)
    cell = {name: (at[name] + [[[[-1]]], [[[1]]]] * within[name])[..., None] for name in ours}
    low, high = adjusted_ranges(low, high, cell)
    for family, columns in with_columns(space.families):
        if not isinstance(family, BuiltIn):
            ends = *_widened(low, high), *((centres + s * radii)[:, columns] for s in (-1, 1))
            low, high = np.array(family.ranges(*(tf.constant(e, tf.float32) for e in ends)), float)
            low, high = np.nan_to_num(low, nan=0).clip(0, 1), np.nan_to_num(high, nan=1).clip(0, 1)
    if not sloped:
        return np.array([low, high]), None
    slopes = {
        name: (gains * move[..., None]).sum(0)
        for name, move in reads.slopes.items()
        if name in sloped
    }
    radius = (above - below) / 2 + (np.abs(gains) * reads.stray[..., None]).sum(0)
    return np.array([low, high]), adjusted_planes(
        FirstOrder((below + above) / 2, slopes, radius), cell
    )


def _reads(shape: tuple[int, ...], at: _Columns, within: _Columns, margin: int) -> _Reads:
    height, width, _ = shape
    slack = POSITION_SLACK / 2 * max(height, width)
    theta, turn = np.radians(at["rotation"]), np.radians(within["rotation"])
    cos, sin = np.cos(theta), np.sin(theta)
    right, down = within["shift_right"], within["shift_down"]
    x = np.arange(-margin, width + margin) - (width - 1) / 2 - at["shift_right"]
    y = np.arange(-margin, height + margin)[:, None] - (height - 1) / 2 - at["shift_down"]
    places = np.array([sin * x + cos * y, cos * x - sin * y])
    slopes = {
        "rotation": np.array([places[1], -places[0]]) * np.sin(turn),
        "shift_right": np.array([-sin, -cos]) * right + 0 * places,
        "shift_down": np.array([-cos, sin]) * down + 0 * places,
    }
    shifts = abs(slopes["shift_right"]) + abs(slopes["shift_down"])
    far = abs(places) + shifts
    reach = shifts + far[::-1] * turn + far * turn**2 / 2 + slack
    # A position is farthest from the centre where the picture is smallest.
    size, smallest = 1 + at["zoom"], 1 + at["zoom"] - within["zoom"]
    places, reach = places / size, (abs(places) + reach) / smallest - abs(places) / size
    slopes = {name: move / size for name, move in slopes.items()}
    slopes["zoom"] = -places * within["zoom"] / size
    stray = reach - sum(map(abs, slopes.values()))
    stray[1] += abs(at["shear"]) * stray[0] + within["shear"] * reach[0]
    reach[1] += abs(at["shear"]) * reach[0] + within["shear"] * (abs(places[0]) + reach[0])
    for move in (places, *slopes.values()):
        move[1] += at["shear"] * move[0]
    slopes["shear"] = np.array([0 * places[0], within["shear"] * places[0]])
    return _Reads(places, reach, slopes, stray)


def _widened(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (low - PIXEL_SLACK / 2).clip(0, 1), (high + PIXEL_SLACK / 2).clip(0, 1)


def _surface(channel: np.ndarray, reads: _Reads, fill: Fill) -> np.ndarray:
    """Over each box of reads: its range, a secant's two slopes, and the range of what that leaves.

    Less any plane, a bilinear surface is extreme only at the box's corners and where the lines
    through pixel centres cross it. SciPy reads it there.
    """
    sizes, reach = np.reshape(channel.shape, (2, 1, 1, 1)), reads.reach
    middle = reads.places + (sizes - 1) / 2
    beyond = {"mode": _MODES.get(str(fill), "grid-constant")}
    if not isinstance(fill, str):
        beyond["cval"] = fill  # type: ignore[assignment]
        reach = reach * (abs(reads.places) - reach < (sizes + 1) / 2).all(axis=0)
    found = np.zeros((6, *middle.shape[1:]))
    knots = int((np.ceil(middle + reach) - np.floor(middle - reach)).max()) + 1
    if knots > _MAX_KNOTS:
        found[[1, 5]] = 1
        return found
    # On a plain background there is nothing to read.
    side = 2 * math.ceil(reach.max() + 0.5) + 1
    least, most = (
        f(channel, side, **beyond) for f in (ndimage.minimum_filter, ndimage.maximum_filter)
    )
    nearest: Any = {"order": 0, "mode": "reflect" if fill == "reflect" else "nearest"}
    found[[0, 1, 4, 5]] = ndimage.map_coordinates(least, middle, **nearest)
    uneven = ndimage.map_coordinates(least < most, middle, **nearest)
    middle, reach = middle[:, uneven, None], reach[:, uneven, None]
    lines = np.clip(np.floor(middle - reach) + np.arange(knots), middle - reach, middle + reach)
    values = ndimage.map_coordinates(
        channel, np.broadcast_arrays(lines[0, ..., None], lines[1, :, None]), order=1, **beyond
    )
    first, last = values[:, [0, -1]][..., [0, -1]].transpose(1, 2, 0)
    left, right = values[:, [0, -1]][..., [0, -1]].T
    gains = np.array([(last - first).sum(0), (right - left).sum(0)]) / np.maximum(
        4 * reach[..., 0], 1e-300
    )
    heights = gains[..., None] * (lines - middle)
    rests = values - heights[0, ..., None] - heights[1, :, None]
    found[:, uneven] = (
        values.min((1, 2)),
        values.max((1, 2)),
        *gains,
        rests.min((1, 2)),
        rests.max((1, 2)),
    )
    return found
