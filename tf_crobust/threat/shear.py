"""Shear: each row moves right by s times its height above the image's centre."""

from collections.abc import Sequence

from tf_crobust.threat.family import Geometric, Matrix
from tf_crobust.threat.late import Tensor


class Shear(Geometric):
    """It comes before every other transform."""

    setting, order = "max_shear", 0
    summary, wording = "shear ±{:g}", "shear it by up to {:g}"
    labels = {"shear": "Shear (top to the right)"}

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [side / 2]

    def stretch(self, limit: float) -> float:
        return 1 + limit

    def matrix(self, *parameters: Tensor) -> Matrix:
        return (1, parameters[0], 0), (0, 1, 0)

    def drift(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> Matrix:
        return (0, radii[0], 0), (0, 0, 0)

    def tangents(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> list[Matrix]:
        return [self.drift(parameters, radii)]
