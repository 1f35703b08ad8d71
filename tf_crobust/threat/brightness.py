"""Brightness: the same amount is added to each pixel."""

from collections.abc import Sequence

from tf_crobust.threat.family import BuiltIn
from tf_crobust.threat.late import Tensor


class Brightness(BuiltIn):
    """It comes after the contrast."""

    setting = "max_brightness"
    summary, wording = "brightness ±{:g}", "change its brightness by up to {:.3g}"
    labels = {"brightness": "Brightness"}

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [10]  # A tenth of the grey scale counts as one pixel.

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images + parameters[:, :, None, None]

    def ranges(
        self, low: Tensor, high: Tensor, least: Tensor, greatest: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.apply(low, least), self.apply(high, greatest)
