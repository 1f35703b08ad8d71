"""Saturation: the chroma is multiplied by 1 + s."""

from collections.abc import Sequence

import numpy as np

from tf_crobust.threat import yiq
from tf_crobust.threat.family import BuiltIn
from tf_crobust.threat.late import Tensor, tf


class Saturation(BuiltIn):
    """It comes after the white balance."""

    setting, order = "max_saturation", 7
    summary, wording = "saturation ±{percent:g}%", "change its saturation by up to {percent:g}%"
    labels, unit, channels = {"saturation": "Saturation"}, "%", (3,)

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [2]

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return yiq.recoloured(images, _matrix(parameters))

    def ranges(
        self, low: Tensor, high: Tensor, least: Tensor, greatest: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A pixel is linear in s, so it is extreme at one of the two ends."""
        first, last = (yiq.recoloured_ranges(low, high, _matrix(s)) for s in (least, greatest))
        return tf.minimum(first[0], last[0]), tf.maximum(first[1], last[1])


def _matrix(change: Tensor) -> Tensor:
    return yiq.matrices((tf.ones_like(change), np.eye(3)), (change, yiq.CHROMA))
