"""A second reading of each family of transforms, by SciPy and Pillow, in float64."""

import collections
import io
import math

import numpy as np
from PIL import Image
from scipy import ndimage

from tf_crobust.threat import ThreatModel
from tf_crobust.threat.cover import GREY
from tf_crobust.threat.fill import Fill
from tf_crobust.threat.jpeg import ROUNDS_UP_FROM

_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.5959, -0.2746, -0.3213], [0.2115, -0.5227, 0.3112]])
_MODES: dict[Fill, str] = {"reflect": "reflect", "edge": "nearest"}


def reference_warp(image: np.ndarray, transform: np.ndarray, threat: ThreatModel) -> np.ndarray:
    """T(image), for one image [H, W, C] and one row of the threat's space."""
    # Our parameters come first, and a user's may have the name of one that the threat lacks.
    row = iter(transform.tolist())
    value = collections.defaultdict(
        float, {name: next(row) for family in threat.built_in for name in family.parameters}
    )
    image = _resampled(image, value, threat.fill)
    if value["cover"]:
        image = _covered(image, value["cover"], value["cover_y"], value["cover_x"])
    image = ndimage.gaussian_filter(image, [value["blur"], value["blur"], 0], mode="reflect")
    if value["red_gain"] or value["blue_gain"]:
        image = image * [1 + value["red_gain"], 1, 1 + value["blue_gain"]]
    if value["saturation"] or value["hue"]:
        image = _recoloured(image, value["saturation"], value["hue"])
    image = (
        ((1 + value["contrast"]) * image + value["brightness"]).clip(0, 1) ** 2 ** value["gamma"]
    )
    if value["jpeg"] > 0:
        image = _saved(image, 101 - math.ceil(value["jpeg"]))
    for family in threat.transforms:
        parameters = np.array([next(row) for _ in family.parameters])
        image = np.clip(family.reference(image, parameters), 0, 1)
    return image


def _resampled(image: np.ndarray, value: dict[str, float], fill: Fill) -> np.ndarray:
    height, width, _ = image.shape
    cos, sin = np.cos(np.radians(value["rotation"])), np.sin(np.radians(value["rotation"]))
    # What happens to a point (x, y), with y down. The image is read through the inverse.
    forward = (
        np.array([[cos, sin], [-sin, cos]])
        @ ((1 + value["zoom"]) * np.eye(2))
        @ np.array([[1, -value["shear"]], [0, 1]])
    )
    centre = np.array([width - 1, height - 1]) / 2
    places = np.dstack(np.meshgrid(np.arange(width), np.arange(height)))
    places = places - centre - [value["shift_right"], value["shift_down"]]
    x, y = np.moveaxis(places @ np.linalg.inv(forward).T + centre, 2, 0)
    outside = (_MODES[fill],) if fill in _MODES else ("grid-constant", fill)
    planes = [
        ndimage.map_coordinates(plane, [y, x], np.float64, 1, *outside)
        for plane in np.moveaxis(image, 2, 0)
    ]
    return np.stack(planes, axis=2)


def _covered(image: np.ndarray, share: float, *place: float) -> np.ndarray:
    sizes = np.array(image.shape[:2])
    side = share * sizes.min()
    middles = (sizes + np.array(place) * (sizes - side)) / 2
    lengths = [
        np.diff(np.arange(size + 1).clip(middle - side / 2, middle + side / 2))
        for size, middle in zip(sizes, middles, strict=True)
    ]
    area = np.outer(*lengths)[..., None]
    return (1 - area) * image + area * GREY


def _recoloured(image: np.ndarray, saturation: float, hue: float) -> np.ndarray:
    luma, i, q = np.moveaxis(image @ _TO_YIQ.T, 2, 0)
    chroma = (i + 1j * q) * (1 + saturation) * np.exp(1j * np.radians(hue))
    return np.dstack([luma, chroma.real, chroma.imag]) @ np.linalg.inv(_TO_YIQ).T


def _saved(image: np.ndarray, quality: int) -> np.ndarray:
    levels, file = np.floor(255 * image + (1 - ROUNDS_UP_FROM)).astype(np.uint8), io.BytesIO()
    picture = Image.fromarray(levels[..., 0] if image.shape[2] == 1 else levels)
    picture.save(file, "JPEG", quality=quality)
    return np.reshape(np.asarray(Image.open(file)), image.shape) / 255
