"""The checker's own reading of `CentredWindow`: the bounds of every window that a cell can get."""

import numpy as np
from scipy import ndimage

from tf_crobust.networks import CentredWindow
from tf_crobust.networks.window import FULL_INK, SPREAD
from tf_crobust.proofs.rounding import TINY, worst_share


def in_frame(planes: np.ndarray, shifts: np.ndarray, margin: int) -> np.ndarray:
    """Planes [2, 1 + P, N, H, W, 1] on a canvas, where each of the whole shifts may cut pixels off.

    The canvas reaches `margin` past each edge of the frame.
    """
    planes = planes.copy()
    for axis, side in enumerate(np.subtract(planes.shape[3:5], 2 * margin)):
        places = np.expand_dims(np.arange(side + 2 * margin) - margin, (1 - axis, 2))
        first, last = shifts[:, 1 - axis].T[..., None, None, None]
        planes[0] *= (places + first >= 0) & (places + last < side)
        planes[1] *= (places + last >= 0) & (places + first < side)
    return planes


def possible(
    window: CentredWindow, box: np.ndarray, shifts: np.ndarray, margin: int
) -> tuple[np.ndarray, np.ndarray]:
    """The cell and the offset of each window that pixels within `box` [2, N, H, W] can get."""
    sides, shifts = np.subtract(box.shape[2:], 2 * margin), shifts[:, ::-1]
    ink = ((box - window.black) / (FULL_INK - window.black)).clip(0, 1)
    ink = np.pad(ink, [(0, 0)] * 2 + [(SPREAD // 2,) * 2] * 2)
    ink = ndimage.maximum_filter(ink, (1, 1, SPREAD, SPREAD), mode="constant")
    rounding = worst_share(int(sides.sum()) + 2 * SPREAD + 4)
    allowed = [
        _offsets(ink.sum(3 - axis), shifts[:, axis], window.reach, margin, rounding)
        for axis in (0, 1)
    ]
    owners, *places = np.nonzero(allowed[0][:, :, None] & allowed[1][:, None])
    return owners, np.transpose(places) - window.reach - margin


def cut(
    window: CentredWindow, planes: np.ndarray, cells: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Those windows of those cells' canvases."""
    padded = np.pad(planes[..., 0], [(0, 0)] * 3 + [(window.reach,) * 2] * 2)
    views = np.lib.stride_tricks.sliding_window_view(padded, window.size, axis=(3, 4))
    down, right = (offsets + np.array(views.shape[3:5]) // 2).T
    return views[:, :, cells, down, right]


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
