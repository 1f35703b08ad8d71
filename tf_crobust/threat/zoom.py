"""Zoom about the image's centre: the picture grows by a factor of 1 + z."""

from collections.abc import Sequence

from tf_crobust.threat.family import Geometric, Matrix
from tf_crobust.threat.late import Tensor


class Zoom(Geometric):
    """It comes after the shear and before the rotation."""

    setting, order = "max_zoom", 1
    summary, wording = "zoom ±{:g}", "zoom in or out by up to {percent:g}%"
    labels, unit = {"zoom": "Zoom"}, "%"

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [side / 2]

    def stretch(self, limit: float) -> float:
        return 1 / (1 - limit)

    def matrix(self, *parameters: Tensor) -> Matrix:
        scale = 1 / (1 + parameters[0])
        return (scale, 0, 0), (0, scale, 0)

    def drift(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> Matrix:
        """From z to z′, a source position changes by a share |z − z′| / (1 + z′) of itself."""
        share = radii[0] / (1 + parameters[0] - radii[0])
        return (share, 0, 0), (0, share, 0)

    def tangents(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> list[Matrix]:
        share = -radii[0] / (1 + parameters[0])
        return [((share, 0, 0), (0, share, 0))]
