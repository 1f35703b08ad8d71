"""Hue: the chroma is turned by h degrees, from I towards Q."""

import math
from collections.abc import Sequence

import numpy as np

from tf_crobust.threat import yiq
from tf_crobust.threat.family import BuiltIn
from tf_crobust.threat.late import Tensor, tf


class Hue(BuiltIn):
    """It comes after the saturation."""

    setting, order = "max_hue", 8
    summary, wording = "hue ±{:g}°", "turn its hue by up to {:g}°"
    labels, unit, channels = {"hue": "Hue (°)"}, "°", (3,)
    curvature = math.radians(1) ** 2 * float(np.hypot(yiq.CHROMA, yiq.TURNED_CHROMA).max())

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [math.radians(2)]

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return yiq.recoloured(images, _matrix(parameters))

    def ranges(
        self, low: Tensor, high: Tensor, least: Tensor, greatest: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A further turn by a adds sin a of the turned chroma, less 1 − cos a of the chroma."""
        matrix, turn = _matrix((least + greatest) / 2), (greatest - least) * (math.pi / 360)
        reach = 0.0
        for share, part in ((turn, yiq.TURNED_CHROMA), (turn**2 / 2, yiq.CHROMA)):
            ends = yiq.recoloured_ranges(low, high, yiq.matrices((share, part)) @ matrix)
            reach += tf.maximum(-ends[0], ends[1])
        low, high = yiq.recoloured_ranges(low, high, matrix)
        return low - reach, high + reach


def _matrix(degrees: Tensor) -> Tensor:
    angle = degrees * (math.pi / 180)
    turn = (tf.cos(angle) - 1, yiq.CHROMA), (tf.sin(angle), yiq.TURNED_CHROMA)
    return yiq.matrices((tf.ones_like(angle), np.eye(3)), *turn)
