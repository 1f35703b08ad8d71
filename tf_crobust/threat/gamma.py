"""Gamma: each pixel v becomes v to the power 2^g."""

import math
from collections.abc import Sequence

from tf_crobust.threat.affine import AffineImages
from tf_crobust.threat.family import Monotone
from tf_crobust.threat.late import Tensor, tf

_BLACK = 1e-18  # At 0 the slope would be infinite.
_STEEPEST = 8.0  # A steeper line would enlarge the rounding too much.


class Gamma(Monotone):
    """It comes after the brightness, and takes the image clipped to [0, 1]."""

    setting, order = "max_gamma", 11
    summary, wording = "gamma ±{:g}", "change its gamma by up to {:g} stops"
    labels = {"gamma": "Gamma (stops)"}
    curvature = 0.15  # The second derivative in g is (ln 2)² (s² − s) exp(−s), for s = −2^g ln v.

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [2.5]  # It moves mid-grey a quarter as far as the brightness does.

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        power = tf.exp(math.log(2) * parameters[:, :, None, None])
        return tf.exp(power * tf.math.log(tf.clip_by_value(images, _BLACK, 1.0)))

    def affine(self, images: AffineImages, centres: Tensor, radii: Tensor) -> AffineImages:
        """A power is convex or concave, so it strays from a chord by twice its middle's at most."""
        images = images.clipped()
        points = [tf.clip_by_value(images.centre + s * images.reach, 0.0, 1.0) for s in (-1, 1)]
        points.append((points[0] + points[1]) / 2)
        first, last = ([self.apply(x, centres + s * radii) for x in points] for s in (-1, 1))
        rise, slope = (first[1] + last[1] - first[0] - last[0]) / 2, (last[2] - first[2]) / 2
        gain = tf.minimum(tf.math.divide_no_nan(rise, points[1] - points[0]), _STEEPEST)
        rests = []
        for values, side in ((first, -slope), (last, slope)):
            low, high, middle = (y - gain * x - side for x, y in zip(points, values, strict=True))
            rests += [low, high, 2 * middle - low, 2 * middle - high]
        centre, slopes, radius = images.near_line(gain, rests)
        bend = self.curvature / 2 * radii[:, :, None, None] ** 2
        return AffineImages(centre, slopes | {"gamma": slope}, radius + bend)
