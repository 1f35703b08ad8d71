"""Images over a box of transforms, to first order in its parameters."""

from collections.abc import Callable
from typing import NamedTuple

from tf_crobust.threat.late import Tensor, tf


class AffineImages(NamedTuple):
    """Each pixel lies within `radius` of centre + Σ slope · δ. All three are [N, H, W, C].

    Args:
        slopes: by the name of a parameter, whose δ runs from −1 to 1 across the box.
    """

    centre: Tensor
    slopes: dict[str, Tensor]
    radius: Tensor

    @property
    def reach(self) -> Tensor:
        """How far a pixel can lie from its centre."""
        return sum((abs(slope) for slope in self.slopes.values()), self.radius)

    def carried(self, linear: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """The slopes after a linear map of the images."""
        return {name: linear(slope) for name, slope in self.slopes.items()}

    def near_line(self, gain: Tensor, rests: list[Tensor]) -> "AffineImages":
        """After a function of each pixel, which less gain · pixel stays among the `rests`."""
        low, high = tf.reduce_min(rests, 0), tf.reduce_max(rests, 0)
        centre, radius = gain * self.centre + (low + high) / 2, abs(gain) * self.radius
        return AffineImages(centre, self.carried(gain.__mul__), radius + (high - low) / 2)

    def clipped(self) -> "AffineImages":
        """After clipping to [0, 1]."""
        ends = self.centre - self.reach, self.centre + self.reach
        low, high = (tf.clip_by_value(end, 0.0, 1.0) for end in ends)
        gain = tf.math.divide_no_nan(high - low, ends[1] - ends[0])
        points = *ends, *(tf.minimum(tf.maximum(kink, ends[0]), ends[1]) for kink in (0.0, 1.0))
        return self.near_line(gain, [tf.clip_by_value(x, 0.0, 1.0) - gain * x for x in points])
