"""Brightness: the same amount is added to each pixel."""

from collections.abc import Sequence

from tf_crobust.threat.family import Monotone
from tf_crobust.threat.late import Tensor


class Brightness(Monotone):
    """It comes after the contrast."""

    setting, order = "max_brightness", 10
    summary, wording = "brightness ±{:g}", "change its brightness by up to {:.3g}"
    labels, unit = {"brightness": "Brightness"}, "%"

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [10]  # A tenth of the grey scale counts as one pixel.

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images + parameters[:, :, None, None]
