"""The checker's own planes through the families that follow the resampling, in float64.

A parameter is given as its two ends [2, N, 1, 1, 1].
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tf_crobust.proofs.checker import adjustments
from tf_crobust.proofs.rounding import PIXEL_SLACK

_BLUR_PIECES, _STEEPEST_GAMMA = 32, 8.0
# The most that v^(2^g) bends in g, for any v from 0 to 1, is (ln 2)² times 0.31.
_GAMMA_BEND = 0.149


class FirstOrder(NamedTuple):
    """Pixels [N, H, W, C] within `radius` of centre + Σ slope · δ, for each δ from −1 to 1."""

    centre: np.ndarray
    slopes: dict[str, np.ndarray]
    radius: np.ndarray

    @property
    def reach(self) -> np.ndarray:
        """How far a pixel can lie from its centre."""
        return sum(map(abs, self.slopes.values()), self.radius)

    def through(self, linear: Callable, sizes: Callable | None = None) -> "FirstOrder":
        """After a linear map. `sizes` is that of its entries' sizes, if any is below zero."""
        slopes = {name: linear(slope) for name, slope in self.slopes.items()}
        return FirstOrder(linear(self.centre), slopes, (sizes or linear)(self.radius))

    def plus(self, low: np.ndarray, high: np.ndarray, **slopes: np.ndarray) -> "FirstOrder":
        """With anything from `low` to `high` added to it, and further slopes."""
        slopes = {name: self.slopes.get(name, 0) + slope for name, slope in slopes.items()}
        return FirstOrder(
            self.centre + (low + high) / 2, self.slopes | slopes, self.radius + (high - low) / 2
        )


def adjusted_planes(images: FirstOrder, ends: Mapping[str, np.ndarray]) -> FirstOrder:
    """The planes after those of our families that have parameters in `ends`."""
    if ends.keys() <= adjustments.GEOMETRIC:
        return images
    images = images._replace(radius=images.radius + PIXEL_SLACK / 2)
    if "cover" in ends:
        least, most = adjustments.covered_shares(images.centre.shape[1:3], ends)
        doubt = (most - least) / 2 * (abs(images.centre - 0.5) + images.reach)
        share = (least + most) / 2
        images = images.through((1 - share).__mul__).plus(share / 2 - doubt, share / 2 + doubt)
    if "blur" in ends:
        images = _blurred(images, ends["blur"])
    identity = np.eye(images.centre.shape[-1])
    if "red_gain" in ends:
        images = _recoloured(
            images, ends, red_gain=np.diag([1, 0, 0]), blue_gain=np.diag([0, 0, 1])
        )
    if "saturation" in ends:
        images = _recoloured(images, ends, saturation=adjustments.CHROMA.real)
    if "hue" in ends:
        images = _turned(images, np.radians(ends["hue"]))
    if "contrast" in ends:
        images = _recoloured(images, ends, contrast=identity)
    if "brightness" in ends:
        middle, half = _middle_and_half(ends["brightness"])
        images = images.plus(middle, middle, brightness=half + 0 * images.centre)
    if "gamma" in ends:
        images = _powered(_clipped(images), ends["gamma"])
    return _clipped(images)


def _middle_and_half(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 2


def _by_matrix(images: FirstOrder, matrix: np.ndarray, rates: dict[str, np.ndarray]) -> FirstOrder:
    """Each colour times matrix + Σ rate · δ, which are [N, 1, C, C]."""

    def times(matrix: np.ndarray) -> Callable:
        return lambda colours: colours @ matrix.swapaxes(-1, -2)

    doubt = times(np.abs([*rates.values()]).sum(axis=0))(images.reach)
    slopes = {name: times(rate)(images.centre) for name, rate in rates.items()}
    return images.through(times(matrix), times(abs(matrix))).plus(-doubt, doubt, **slopes)


def _recoloured(
    images: FirstOrder, ends: Mapping[str, np.ndarray], **parts: np.ndarray
) -> FirstOrder:
    """Each parameter adds so many times a part of the colour to it."""
    matrix, rates = np.eye(images.centre.shape[-1]), {}
    for name, part in parts.items():
        middle, half = _middle_and_half(ends[name])
        matrix, rates[name] = matrix + middle * part, half * part
    return _by_matrix(images, matrix, rates)


def _turned(images: FirstOrder, angles: np.ndarray) -> FirstOrder:
    middle, half = _middle_and_half(angles)
    turned, sizes = np.exp(1j * middle) * adjustments.CHROMA, abs(images.centre) + images.reach
    bend = half**2 / 2 * abs(adjustments.CHROMA).max() * sizes.sum(axis=-1, keepdims=True)
    matrix = np.eye(3) + (turned - adjustments.CHROMA).real
    return _by_matrix(images, matrix, {"hue": -np.sin(half) * turned.imag}).plus(-bend, bend)


def _blurred(images: FirstOrder, sigmas: np.ndarray) -> FirstOrder:
    """A tail of the kernel grows with σ, which bounds how far it strays from its chord."""
    places = np.linspace(-1, 1, _BLUR_PIECES + 1)[:, None, None, None, None]
    middle, half = _middle_and_half(sigmas)
    least, most = adjustments.blur_tails(np.array([middle + half * places] * 2))
    middles, rates = (most[:, -1] + least[:, 0]) / 2, (most[:, -1] - least[:, 0]) / 2
    chords = middles[:, None] + rates[:, None] * places
    strays = np.maximum(most[:, 1:] - chords[:, :-1], chords[:, 1:] - least[:, :-1]).max(axis=1)
    for axis in (1, 2):

        def steps(values: np.ndarray, sign: int = -1, axis: int = axis) -> np.ndarray:
            rings = adjustments.rings(values, axis, len(middles))
            return rings[1:] + sign * rings[:-1]

        at_centre = steps(images.centre)
        doubt = (strays * abs(at_centre) + (rates + strays) * steps(images.reach, 1)).sum(0)
        images = images.through(
            lambda values, steps=steps: values + (middles * steps(values)).sum(0)
        )
        images = images.plus(-doubt, doubt, blur=(rates * at_centre).sum(0))
    return images


def _clipped(images: FirstOrder) -> FirstOrder:
    low, high = images.centre - images.reach, images.centre + images.reach
    gain = (high.clip(0, 1) - low.clip(0, 1)) / np.maximum(high - low, 1e-300)
    points = np.array([low, high, np.clip(0, low, high), np.clip(1, low, high)])
    rests = points.clip(0, 1) - gain * points
    return images.through(gain.__mul__).plus(rests.min(0), rests.max(0))


def _powered(images: FirstOrder, stops: np.ndarray) -> FirstOrder:
    """A power bends one way, so beyond the middle it stays on one side of a line through it."""
    low, high = (images.centre - images.reach).clip(0, 1), (images.centre + images.reach).clip(0, 1)
    points = np.array([low, (low + high) / 2, high])
    values = points**2 ** stops[:, None]
    gain = np.minimum(
        (values[:, 2] - values[:, 0]).mean(0) / np.maximum(high - low, 1e-300), _STEEPEST_GAMMA
    )
    slope = (values[1, 1] - values[0, 1]) / 2
    rests = values - gain * points - np.array([-slope, slope])[:, None]
    rests = np.concatenate([rests[:, ::2], 2 * rests[:, 1:2] - rests[:, ::2]])
    bend = _GAMMA_BEND / 2 * _middle_and_half(stops)[1] ** 2
    return images.through(gain.__mul__).plus(
        rests.min((0, 1)) - bend, rests.max((0, 1)) + bend, gamma=slope
    )
