"""Contrast: each pixel is multiplied by 1 + c, as by a camera's gain."""

from collections.abc import Sequence

from tf_crobust.threat.family import BuiltIn
from tf_crobust.threat.late import Tensor


class Contrast(BuiltIn):
    """It comes after all that moves pixels. The image is clipped only after the brightness."""

    setting = "max_contrast"
    summary, wording = "contrast ±{:g}", "change its contrast by up to {percent:g}%"
    labels = {"contrast": "Contrast"}

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [5]  # Half of the brightness's, as it moves mid-grey half as far.

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images * (1 + parameters[:, :, None, None])

    def ranges(
        self, low: Tensor, high: Tensor, least: Tensor, greatest: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Neither the pixels nor the factor are negative, so the product rises with both."""
        return self.apply(low, least), self.apply(high, greatest)
