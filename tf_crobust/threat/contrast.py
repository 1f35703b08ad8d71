"""Contrast: each pixel is multiplied by 1 + c, as by a camera's gain."""

from collections.abc import Sequence

from tf_crobust.threat.family import Monotone
from tf_crobust.threat.late import Tensor


class Contrast(Monotone):
    """It comes after the hue. The image is clipped only after the brightness."""

    setting, order = "max_contrast", 9
    summary, wording = "contrast ±{:g}", "change its contrast by up to {percent:g}%"
    labels, unit = {"contrast": "Contrast"}, "%"

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [5]  # Half of the brightness's, as it moves mid-grey half as far.

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images * (1 + parameters[:, :, None, None])
