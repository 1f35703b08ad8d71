"""Blur: a Gaussian of σ pixels with the border mirrored, as by SciPy's `gaussian_filter`."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tf_crobust.threat import fill
from tf_crobust.threat.affine import AffineImages
from tf_crobust.threat.family import BuiltIn
from tf_crobust.threat.late import Tensor, tf

_TRUNCATION = 4  # The kernel ends at the whole pixel nearest to so many σ.
_SHARP = 0.1  # Up to this σ, the kernel is one pixel.
_ROUNDING = 1e-6  # A share of σ, as the kernel grows by a step; and a value for each of its taps.
_PIECES = 32  # A range of σ is cut into so many, to bound how far a tail strays from its chord.


@dataclasses.dataclass(frozen=True)
class Blur(BuiltIn):
    """It comes after the cover. `radius` is that of the widest kernel that it needs."""

    radius: int = 0
    setting, order = "max_blur", 5
    summary, wording = "blur up to {:g} px", "blur it by up to {:g} px"
    labels, unit = {"blur": "Blur (px)"}, " px"
    is_signed = treats_places_alike = False

    def sized_for(self, limit: float) -> "Blur":
        return Blur(int(_TRUNCATION * limit + 0.501))

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [2]

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        tails = self._tails(parameters)
        for axis in (1, 2) if tails else ():
            images = tf.custom_gradient(lambda *x, axis=axis: self._along(axis, *x))(images, *tails)
        return images

    def ranges(
        self, low: Tensor, high: Tensor, least: Tensor, greatest: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A blur rises with each pixel, and each tail of its kernel grows with σ."""
        tails = self._tails(least * (1 - _ROUNDING)), self._tails(greatest * (1 + _ROUNDING))

        def bound(images: Tensor, extreme: Tensor) -> Tensor:
            for axis in (1, 2):
                steps = zip(*tails, self._steps(images, axis), strict=True)
                images = sum((extreme(a * step, b * step) for a, b, step in steps), images)
            return images

        slack = _ROUNDING * self.radius
        return bound(low, tf.minimum) - slack, bound(high, tf.maximum) + slack

    def affine(self, images: AffineImages, centres: Tensor, radii: Tensor) -> AffineImages:
        """Each tail grows with σ, so over a piece it lies between its values at the two ends."""
        places = tf.linspace(-1.0, 1.0, _PIECES + 1)
        below, above = (
            [tf.reshape(tail, [-1, _PIECES + 1]) for tail in self._tails(sigmas)]
            for share in (1 - _ROUNDING, 1 + _ROUNDING)
            for sigmas in [tf.reshape((centres + radii * places) * share, [-1, 1])]
        )
        lines = []
        for least, most in zip(below, above, strict=True):
            middle, rate = (most[:, -1:] + least[:, :1]) / 2, (most[:, -1:] - least[:, :1]) / 2
            chord = middle + rate * places
            strays = tf.maximum(most[:, 1:] - chord[:, :-1], chord[:, 1:] - least[:, :-1])
            stray = tf.reduce_max(strays, 1, keepdims=True) + _ROUNDING
            lines.append([part[..., None, None] for part in (middle, rate, stray)])
        for axis in (1, 2) if lines else ():
            images = self._affine_along(axis, images, *zip(*lines, strict=True))
        return images

    def _affine_along(self, axis: int, images: AffineImages, *lines: Any) -> AffineImages:
        def weighed(tails: Any, steps: Iterable[Tensor]) -> Tensor:
            return sum(tail * step for tail, step in zip(tails, steps, strict=True))

        def blurred(values: Tensor) -> Tensor:
            return values + weighed(middles, self._steps(values, axis))

        (middles, rates, strays), steps = lines, list(self._steps(images.centre, axis))
        slopes, radius = images.carried(blurred), blurred(images.radius)
        slopes["blur"] = slopes.get("blur", 0) + weighed(rates, steps)
        changes = [rate + stray for rate, stray in zip(rates, strays, strict=True)]
        radius += weighed(changes, self._steps(images.reach, axis, 1))
        radius += weighed(strays, map(abs, steps))
        return AffineImages(blurred(images.centre), slopes, radius)

    def _along(self, axis: int, images: Tensor, *tails: Tensor) -> tuple[Tensor, Any]:
        """The blur along one axis, and its gradient. TensorFlow's own takes four times as long."""

        def blurred(images: Tensor, steps: Iterable[Tensor]) -> Tensor:
            return sum((tail * step for tail, step in zip(tails, steps, strict=True)), images)

        def backward(slope: Tensor) -> list[Tensor]:
            slope = tf.ensure_shape(slope, images.shape)
            of_tails = (tf.reduce_sum(slope * step, (1, 2, 3), True) for step in steps)
            # Between mirrors, one pixel gives another as much as it takes from it.
            return [blurred(slope, self._steps(slope, axis)), *of_tails]

        steps = list(self._steps(images, axis))
        return blurred(images, steps), backward

    def _tails(self, sigma: Tensor) -> list[Tensor]:
        """For each distance from 1, the kernel's weight on one side from there on: [N, 1, 1, 1]."""
        distance = tf.range(1, self.radius + 1, dtype=sigma.dtype)
        weights = tf.exp(-0.5 * (distance / tf.maximum(sigma, _SHARP)) ** 2)
        weights *= tf.cast(distance <= _TRUNCATION * sigma + 0.5, sigma.dtype)
        tails = tf.cumsum(weights, 1, reverse=True) / (1 + 2 * tf.reduce_sum(weights, 1, True))
        return [tails[:, tap, None, None, None] for tap in range(self.radius)]

    def _steps(self, images: Tensor, axis: int, sign: int = -1) -> Iterator[Tensor]:
        """For each distance from 1, by how much the two pixels there exceed the next inner two.

        With a `sign` of 1, it is the sum of all four.
        """
        wide, size = fill.padded(images, self.radius, "reflect", (axis,)), images.shape[axis]
        inner = 2 * images
        for distance in range(1, self.radius + 1):
            before, after = (self.radius + side * distance for side in (-1, 1))
            outer = fill.cut(wide, axis, before, size) + fill.cut(wide, axis, after, size)
            yield outer + inner if sign > 0 else outer - inner
            inner = outer
