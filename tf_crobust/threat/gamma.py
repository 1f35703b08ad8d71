"""Gamma: each pixel v becomes v to the power 2^g."""

import math
from collections.abc import Sequence

from tf_crobust.threat.family import Monotone
from tf_crobust.threat.late import Tensor, tf

_BLACK = 1e-18  # At 0 the slope would be infinite.


class Gamma(Monotone):
    """It comes after the brightness, and takes the image clipped to [0, 1]."""

    setting, order = "max_gamma", 11
    summary, wording = "gamma ±{:g}", "change its gamma by up to {:g} stops"
    labels = {"gamma": "Gamma (stops)"}

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [2.5]  # It moves mid-grey a quarter as far as the brightness does.

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        power = tf.exp(math.log(2) * parameters[:, :, None, None])
        return tf.exp(power * tf.math.log(tf.clip_by_value(images, _BLACK, 1.0)))
