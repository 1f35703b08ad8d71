"""The checker's own reading of `CentredWindow`: the bounds of every window that a cell can get."""

import numpy as np
from scipy import ndimage

from tf_crobust.networks import CentredWindow
from tf_crobust.networks.window import FULL_INK, SPREAD
from tf_crobust.proofs.cells import CellBatch
from tf_crobust.proofs.rounding import TINY, worst_share


def window_boxes(
    window: CentredWindow, low: np.ndarray, high: np.ndarray, cells: CellBatch, margin: int
) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """For each window that is still open: its cell, its offset, and its lowest and highest pixels.

    `low` and `high` [N, H, W, 1] lie on a canvas that reaches `margin` past each edge of the frame.
    """
    box, shifts = np.array([low[..., 0], high[..., 0]]), cells.shifts[:, ::-1]
    sides = np.subtract(low.shape[1:3], 2 * margin)
    for axis, side in enumerate(sides):
        places = np.expand_dims(np.arange(side + 2 * margin) - margin, 1 - axis)
        first, last = shifts[:, axis].T[..., None, None]
        is_lost = (places + first < 0) | (places + last >= side)
        is_never_in = (places + last < 0) | (places + first >= side)
        np.minimum(box[0], 0, out=box[0], where=is_lost)
        box *= ~is_never_in
    ink = ((box - window.black) / (FULL_INK - window.black)).clip(0, 1)
    ink = np.pad(ink, [(0, 0)] * 2 + [(SPREAD // 2,) * 2] * 2)
    ink = ndimage.maximum_filter(ink, (1, 1, SPREAD, SPREAD), mode="constant")
    rounding = worst_share(int(sides.sum()) + 2 * SPREAD + 4)
    allowed = [
        _offsets(ink.sum(3 - axis), shifts[:, axis], window.reach, margin, rounding)
        for axis in (0, 1)
    ]
    places = np.arange(-window.reach - margin, window.reach + margin + 1)
    is_open = (places >= cells.offsets[:, 0, :, None]) & (places <= cells.offsets[:, 1, :, None])
    rows, columns = (allowed[axis] & is_open[:, axis] for axis in (0, 1))
    owners, down, right = np.nonzero(rows[:, :, None] & columns[:, None])
    padded = np.pad(box, [(0, 0)] * 2 + [(window.reach,) * 2] * 2)
    views = np.lib.stride_tricks.sliding_window_view(padded, window.size, axis=(2, 3))
    top, left = (sides - window.size) // 2
    low, high = views[:, owners, top + down, left + right, ..., None]
    return owners, np.stack([places[down], places[right]], axis=1), (low, high)


def _offsets(
    profiles: np.ndarray, shifts: np.ndarray, reach: int, margin: int, rounding: float
) -> np.ndarray:
    """Along one axis, whether each offset can occur, from −(reach + margin) upwards."""
    (faint, full), length = profiles, profiles.shape[2]
    offsets = np.arange(-reach - margin, reach + margin + 1)
    arms = np.arange(length)[:, None] - (length - 1) / 2 - (offsets + 0.5)
    short, long = arms - rounding * abs(arms), arms + rounding * abs(arms)
    is_surely_past = faint @ short.clip(min=0) + full @ short.clip(max=0) > TINY / 2
    may_be_past = full @ long.clip(min=0) + faint @ long.clip(max=0) > 0
    ends = []
    # In the frame, the layer counts the steps within its reach that the centre is past.
    for is_past, shift in ((is_surely_past, shifts[:, 1:]), (may_be_past, shifts[:, :1])):
        counted = (offsets + shift >= -reach) & (offsets + shift < reach)
        ends.append((is_past & counted).sum(1, keepdims=True) - reach - shift)
    return (offsets >= ends[0]) & (offsets <= ends[1])
