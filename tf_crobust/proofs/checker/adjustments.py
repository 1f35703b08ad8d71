"""The checker's own reading of the families that follow the resampling, in float64.

Bounds are a pair of images [2, N, H, W, C], and a parameter is its two ends [2, N, 1, 1, 1].
"""

import itertools
from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from tf_crobust.proofs.rounding import PIXEL_SLACK

# The chroma I + iQ of each channel. What a chroma gives a channel is the real part of a product.
_CHROMA = np.array([0.5959 + 0.2115j, -0.2746 - 0.5227j, -0.3213 + 0.3112j])
_COLOUR = np.linalg.inv(np.array([[0.299, 0.587, 0.114], _CHROMA.real, _CHROMA.imag])) @ np.array(
    [0, 1, -1j]
)
# Its real part takes a colour to its chroma. Times a complex number, it scales and turns that.
CHROMA = np.outer(_COLOUR, _CHROMA)
GEOMETRIC = {"rotation", "shift_right", "shift_down", "zoom", "shear"}
_SIGMA_ROUNDING = 2e-7


def adjusted_ranges(
    low: np.ndarray, high: np.ndarray, ends: Mapping[str, np.ndarray]
) -> np.ndarray:
    """The bounds after those of our families that have parameters in `ends`."""
    bounds = np.array([low, high])
    slack = np.reshape([-PIXEL_SLACK / 2, PIXEL_SLACK / 2], (2, 1, 1, 1, 1))
    if ends.keys() <= GEOMETRIC:
        return bounds
    bounds = (bounds + slack).clip(0, 1)
    if "cover" in ends:
        shares = covered_shares(bounds.shape[2:4], ends)
        bounds = _hull(*((1 - share) * bounds + share / 2 for share in shares))
    if "blur" in ends:
        bounds = _blurred(bounds, ends["blur"])
    if "red_gain" in ends:
        gains = ends["red_gain"], 0 * ends["red_gain"], ends["blue_gain"]
        bounds = _hull(*(bounds * (1 + gain) for gain in np.concatenate(gains, axis=-1)))
    if "saturation" in ends:
        bounds = _hull(*(_with_chroma(bounds, change, 1) for change in ends["saturation"]))
    if "hue" in ends:
        bounds = _turned(bounds, np.radians(ends["hue"]))
    bounds = _hull(*(bounds * (1 + gain) for gain in ends.get("contrast", [0])))
    bounds = (bounds + ends.get("brightness", 0)).clip(0, 1)
    return bounds**2 ** ends["gamma"][::-1] if "gamma" in ends else bounds


def _hull(*bounds: np.ndarray) -> np.ndarray:
    return np.array([np.min(bounds, axis=(0, 1)), np.max(bounds, axis=(0, 1))])


def covered_shares(sizes: tuple[int, ...], ends: Mapping[str, np.ndarray]) -> np.ndarray:
    """The least and the most of each pixel that a cover hides.

    An edge is linear in the side and in the place, so it is extreme at their ends.
    """
    shares = ends["cover"]
    places = (ends["cover_y"], ends["cover_x"])
    areas = np.ones((2, 1, 1, 1, 1))
    for size, place, shape in zip(sizes, places, ((-1, 1, 1), (-1, 1)), strict=True):
        corners = itertools.product(shares * min(sizes), place)
        edges = np.array(
            [[(size + at * (size - s) + way * s) / 2 for way in (-1, 1)] for s, at in corners]
        )
        starts = np.array([edges[:, 0].max(axis=0), edges[:, 0].min(axis=0)])
        stops = np.array([edges[:, 1].min(axis=0), edges[:, 1].max(axis=0)])
        pixels = np.arange(size).reshape(shape)
        areas = areas * ((stops - pixels).clip(0, 1) - (starts - pixels).clip(0, 1)).clip(0)
    return areas


def blur_tails(sigmas: np.ndarray) -> np.ndarray:
    """For the least and the greatest σ [2, ...], the kernel's weight from each distance on.

    That is [2, distances, ...], on one side and from a distance of 1.
    """
    sigmas = np.array([sigmas[0] * (1 - _SIGMA_ROUNDING), sigmas[1] * (1 + _SIGMA_ROUNDING)])
    radius = int(4 * sigmas.max() + 1)
    impulse = np.eye(2 * radius + 1)[radius]
    values, places = np.unique(sigmas, return_inverse=True)
    kernels = np.array([ndimage.gaussian_filter(impulse, s, mode="constant") for s in values])
    tails = kernels[:, :radius].cumsum(axis=1)[:, ::-1]
    return np.moveaxis(tails[places.reshape(sigmas.shape)], -1, 1)


def rings(images: np.ndarray, axis: int, radius: int) -> np.ndarray:
    """For each distance from 0, the sum of the two pixels that lie so far along an axis."""
    pairs = (np.bincount([0, 2 * distance]) for distance in range(radius + 1))
    return np.array([ndimage.correlate1d(images, pair, axis, mode="reflect") for pair in pairs])


def _blurred(bounds: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """Summed by parts, a blur is linear in its kernel's weight beyond each distance."""
    tails = blur_tails(sigmas)[:, :, None]
    for axis in (2, 3):
        changes = tails * np.diff(rings(bounds, axis, tails.shape[1]), axis=0)
        bounds = bounds + [changes[:, :, 0].min(0).sum(0), changes[:, :, 1].max(0).sum(0)]
    return bounds


def _with_chroma(bounds: np.ndarray, factor: np.ndarray, kept: float) -> np.ndarray:
    """Bounds on `kept` times the colour, plus its chroma times a complex factor."""
    matrix = kept * np.eye(3) + (factor[..., None] * CHROMA).real
    terms = np.sort(bounds[..., None, :] * matrix, axis=0)
    return terms.sum(axis=-1)


def _turned(bounds: np.ndarray, angles: np.ndarray) -> np.ndarray:
    middle, turn = np.exp(1j * angles.mean(axis=0)), (angles[1] - angles[0]) / 2
    parts = (_with_chroma(bounds, middle * factor, 0) for factor in (1j * turn, turn**2 / 2))
    reach = sum(abs(part).max(axis=0) for part in parts)
    return _with_chroma(bounds, middle - 1, 1) + np.array([-reach, reach])
