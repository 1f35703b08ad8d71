"""Which threats a witness lies within, judged from its pixels with SciPy's warp and not ours."""

import numpy as np
from scipy import ndimage

from tf_crobust.attacks.witnesses import Witnesses
from tf_crobust.data.arrays import as_unit
from tf_crobust.threat import THREATS, ThreatModel


def reference_warp(image: np.ndarray, transform: np.ndarray, fill: float) -> np.ndarray:
    """T(image) in float64."""
    height, width, _ = image.shape
    theta, dx, dy = transform.astype(np.float64)
    cos, sin = np.cos(np.radians(theta)), np.sin(np.radians(theta))
    centre_x, centre_y = (width - 1) / 2, (height - 1) / 2
    across, down = np.meshgrid(np.arange(width) - centre_x - dx, np.arange(height) - centre_y - dy)
    source = [centre_y + sin * across + cos * down, centre_x + cos * across - sin * down]
    planes = [
        ndimage.map_coordinates(plane, source, np.float64, 1, "grid-constant", fill)
        for plane in np.moveaxis(image, 2, 0)
    ]
    return np.stack(planes, axis=2)


def within(found: Witnesses, images: np.ndarray, threat: ThreatModel) -> dict[str, np.ndarray]:
    """For each threat, whether each witness is one of the images that it allows."""
    # A float32 coordinate is off by a share of the side, and so is a pixel read there.
    warp_slack = 1e-6 + 4e-7 * max(images.shape[1:3])
    inside = {name: np.zeros(len(found.example), bool) for name in THREATS}
    for row, (example, transform, image) in enumerate(zip(*found, strict=True)):
        if not ((image >= 0) & (image <= 1)).all():
            continue
        clean = as_unit(images[example]).astype(np.float64)
        inside["linf"][row] = np.abs(image - clean).max() <= threat.epsilon + 1e-7
        if (np.abs(transform) <= threat.limits).all():
            noise = np.abs(image - reference_warp(clean, transform, threat.fill)).max()
            inside["rt"][row] = noise <= warp_slack
            inside["composition"][row] = noise <= threat.epsilon + warp_slack
    inside["union"] = inside["linf"] | inside["rt"]
    inside["composition"] |= inside["union"]
    return inside
