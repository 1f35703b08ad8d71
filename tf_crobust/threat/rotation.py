"""Rotation about the image's centre, counter-clockwise as it is displayed, in degrees."""

import math
from collections.abc import Sequence

from tf_crobust.threat.family import Geometric, Matrix
from tf_crobust.threat.late import Tensor, tf


class Rotation(Geometric):
    """The first column of every row of transforms."""

    setting, order = "max_rotation", 2
    summary, wording = "±{:g}°", "turn the image by up to {:g}°"
    labels, unit = {"rotation": "Rotation (°, counter-clockwise)"}, "°"

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [math.radians(side / 2)]

    def matrix(self, *parameters: Tensor) -> Matrix:
        angle = parameters[0] * (math.pi / 180)
        cos, sin = tf.cos(angle), tf.sin(angle)
        return (cos, -sin, 0), (sin, cos, 0)

    def drift(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> Matrix:
        """A turn by a moves x by at most |y| sin a + |x| (1 − cos a)."""
        turn = radii[0] * (math.pi / 180)
        return (turn**2 / 2, turn, 0), (turn, turn**2 / 2, 0)

    def tangents(self, parameters: Sequence[Tensor], radii: Sequence[Tensor]) -> list[Matrix]:
        sine = tf.sin(radii[0] * (math.pi / 180))
        return [((0, -sine, 0), (sine, 0, 0))]
