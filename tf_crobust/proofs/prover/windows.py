"""Which windows a `CentredWindow` can cut, over a cell and a set of whole-pixel shifts.

A whole-pixel shift moves the ink and the window alike, so it changes only which pixels leave the
frame. A cell is therefore bounded once, on a canvas that holds the frame under every such shift.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.networks import CentredWindow
from tf_crobust.networks.window import SPREAD
from tf_crobust.proofs.rounding import TINY, worst_share


class Framed(NamedTuple):
    """Cells on their canvas, which is zero outside the frame.

    Args:
        always: [N, H, W, 1], whether all shifts keep a pixel in the frame; `ever`, if any does.
        first: [N, 2], the least offset of a window down and right, and `last` the greatest.
        cut_off: [N, 2], the summed pixels that only some of the shifts keep, across and down.
    """

    always: tf.Tensor
    ever: tf.Tensor
    first: tf.Tensor
    last: tf.Tensor
    cut_off: tf.Tensor


def _in_frame(shifts: tf.Tensor, shape: tuple[int, ...], margin: int) -> tuple[tf.Tensor, ...]:
    """Whether each row of the canvas is in the frame under all shifts, and any; then columns.

    Args:
        shifts: [N, 2, 2], the first and last shift to the right, and then downwards.
    """
    masks = []
    for axis, (ends, side) in enumerate(zip((shifts[:, 1], shifts[:, 0]), shape, strict=True)):
        moved = tf.range(-margin, side + margin) + ends[..., None]
        first, last = (tf.expand_dims(moved[:, end, :, None], 2 - axis) for end in (0, 1))
        masks += [(first >= 0) & (last < side), (last >= 0) & (first < side)]
    return tuple(masks)


def framed(
    window: CentredWindow, low: Any, high: Any, noise: tf.Tensor, shifts: tf.Tensor, margin: int
) -> Framed:
    """For pixel ranges on a canvas that reaches `margin` pixels past each edge of the frame."""
    shape = tuple(side - 2 * margin for side in low.shape[1:3])
    all_rows, any_row, all_columns, any_column = _in_frame(shifts, shape, margin)
    is_always_in, is_ever_in, noiseless = all_rows & all_columns, any_row & any_column, high
    low, high = tf.where(is_always_in, low - noise, 0), tf.where(is_ever_in, high + noise, 0)
    reach = window.reach + margin
    # A moment sums a row and then the rows, in the model and here. The canvas is the longer.
    rounding = worst_share(2 * (sum(shape) + 4 * margin + 2 * SPREAD + 8))
    least, greatest = window.moment_bounds(low, high, np.arange(-reach, reach) + 0.5, rounding)
    ends = [tf.reduce_sum(tf.cast(past, tf.int32), 2) for past in (least > TINY, greatest > 0)]
    # The layer keeps its window within reach of the frame's middle, which the shift moves.
    first, last = (
        tf.clip_by_value(end - reach, -window.reach - shift, window.reach - shift)
        for end, shift in zip(ends, (shifts[:, ::-1, 1], shifts[:, ::-1, 0]), strict=True)
    )
    doubtful = (is_ever_in & ~always for always in (all_columns, all_rows))
    cut_off = [tf.reduce_sum(tf.where(mask, noiseless, 0), [1, 2, 3]) for mask in doubtful]
    return Framed(is_always_in, is_ever_in, first, last, tf.stack(cut_off, 1))


def each_window(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cell [W] and the offset [W, 2] of every window."""
    sides = np.maximum(last - first + 1, 0)
    counts = sides.prod(axis=1)
    cells = np.arange(len(first), dtype=np.int32).repeat(counts)
    numbers = np.arange(len(cells)) - (np.cumsum(counts) - counts)[cells]
    offsets = first[cells] + np.stack(np.divmod(numbers, sides[cells, 1]), axis=1)
    return cells, offsets.astype(np.int32)


def cut(window: CentredWindow, canvas: np.ndarray, cells: Any, offsets: np.ndarray) -> np.ndarray:
    """Those windows [..., height, width, 1, W] of canvases [..., H, W, 1, N] that hold them."""
    *first, height, width, _, count = canvas.shape
    corners = np.subtract((height, width), window.size) // 2 + offsets
    within = np.arange(window.size[0])[:, None] * width + np.arange(window.size[1])
    places = (within[..., None, None] + corners @ [width, 1]) * count + cells
    return canvas.reshape(*first, -1).take(places, axis=-1)
