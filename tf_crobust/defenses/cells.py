"""The boxes of images that the certified defence trains on: a cell of transforms, and noise."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.defenses.search import warped_candidates
from tf_crobust.networks import CentredWindow
from tf_crobust.proofs.prover import pixels
from tf_crobust.runtime import hardware
from tf_crobust.threat import ThreatModel

# Draws of a window's place cover this many times its range and are clipped, so many lie at an end.
_PLACE_SPREAD = 2.0


class Cells(NamedTuple):
    """K cells for each of N images.

    Args:
        centres: [N, K, P].
        size: [N], the share of the full half-width that each image's cells have.
        noise: [N], the ε of each image.
        may_move: [N], whether its cells may be shifted by a fraction of a pixel.
    """

    centres: tf.Tensor
    size: tf.Tensor
    noise: tf.Tensor
    may_move: tf.Tensor


def boxes(
    images: tf.Tensor,
    cells: Cells,
    half_width: float,
    threat: ThreatModel,
    window: CentredWindow | None,
    seed: tf.Tensor,
) -> tf.Tensor:
    """The lowest and the highest image of each cell, or of one of its windows: [2, N · K, ...]."""
    shape, space, draws = tuple(images.shape[1:]), threat.space, cells.centres.shape[1]
    centres = tf.reshape(cells.centres, [-1, len(space.names)])
    size, noise, may_move = (tf.repeat(part, draws)[:, None] for part in cells[1:])
    noise, offsets = noise[..., None, None], None
    if window:
        warped = warped_candidates(images, cells.centres, threat)
        span = hardware.compiled(_centre_span)(window, tf.reshape(warped, [-1, *shape]), noise)
        centres, offsets = _far_window(centres, span[0], span[1], may_move, threat, seed)
    turn = math.degrees(half_width / (0.4 * max(shape[:2])))
    radii = np.array([turn, *half_width / space.pixels_per_unit(shape)[1:]], np.float32)
    radii = np.minimum(radii, space.radius)
    reads = threat.fill, pixels.window_for(radii, shape, space, threat.fill), space.families
    low, high = pixels.pixel_ranges(images, centres, size * radii, *reads)
    return hardware.compiled(_with_noise)(low, high, noise, window, offsets)


def _with_noise(
    low: tf.Tensor,
    high: tf.Tensor,
    noise: tf.Tensor,
    window: CentredWindow | None,
    offsets: tf.Tensor | None,
) -> tf.Tensor:
    ends = [tf.maximum(low - noise, 0.0), tf.minimum(high + noise, 1.0)]
    if window:
        offsets = tf.clip_by_value(offsets, -window.reach, window.reach)
        ends = [window.cut(end, offsets) for end in ends]
    return tf.stack(ends)


def _centre_span(window: CentredWindow, images: tf.Tensor, noise: tf.Tensor) -> list[tf.Tensor]:
    """About the least and the greatest centre of mass that noise can give: two [N, 2]."""
    steps = np.arange(-window.reach - 1, window.reach + 1) + 0.5

    def root(moments: tf.Tensor) -> tf.Tensor:
        shares = moments[..., :-1] / tf.maximum(moments[..., :-1] - moments[..., 1:], 1e-6)
        return steps[0] + tf.reduce_sum(tf.clip_by_value(shares, 0.0, 1.0), axis=-1)

    return [
        root(moments) for moments in window.moment_bounds(images - noise, images + noise, steps)
    ]


def _far_window(
    centres: tf.Tensor,
    least: tf.Tensor,
    greatest: tf.Tensor,
    may_move: tf.Tensor,
    threat: ThreatModel,
    seed: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The cells, shifted so that rounding often puts a window as far off as it can be, and offsets.

    A proof needs every window, and a plain draw seldom meets the farthest.
    """
    draw = tf.random.stateless_uniform(tf.shape(least), seed, -_PLACE_SPREAD, _PLACE_SPREAD)
    place = (least + greatest + tf.clip_by_value(draw, -1.0, 1.0) * (greatest - least + 1)) / 2
    offsets, shifts = tf.round(place), centres[:, 2:0:-1]
    moved = shifts + may_move * (offsets - place)
    moved = tf.clip_by_value(moved, -threat.max_translation, threat.max_translation)
    ends = (
        tf.round(end + moved - shifts + hair) for end, hair in ((least, -1e-3), (greatest, 1e-3))
    )
    offsets = tf.cast(tf.clip_by_value(offsets, *ends), tf.int32)
    return tf.concat([centres[:, :1], moved[:, ::-1], centres[:, 3:]], axis=1), offsets
