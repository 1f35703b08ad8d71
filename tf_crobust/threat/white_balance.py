"""White balance: red is multiplied by 1 + r, and blue by 1 + b."""

from collections.abc import Sequence

from tf_crobust.threat.family import Monotone
from tf_crobust.threat.late import Tensor, tf


class WhiteBalance(Monotone):
    """It comes after the blur."""

    setting, order = "max_white_balance", 6
    summary = "white balance ±{percent:g}%"
    wording = "change its red and its blue by up to {percent:g}%"
    labels = {"red_gain": "Gain of red", "blue_gain": "Gain of blue"}
    unit, channels = "%", (3,)

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [5, 5]

    def in_words(self, *values: float) -> str:
        return f"red {self.amount(values[0], '+')}, blue {self.amount(values[1], '+')}"

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        red, blue = tf.unstack(parameters, num=2, axis=1)
        return images * (1 + tf.stack([red, 0 * red, blue], axis=1)[:, None, None])
