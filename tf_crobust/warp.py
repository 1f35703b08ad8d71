"""Apply transforms to images. All that moves pixels is done in one bilinear resampling."""

import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crobust.errors import check_choice
from tf_crobust.threat import ThreatModel, Transform
from tf_crobust.threat.family import (
    BuiltIn,
    after_resampling,
    check_channels,
    in_reading_order,
    mapped,
)
from tf_crobust.threat.fill import FILL_MODES, Fill, folded, grey_level
from tf_crobust.threat.model import ROTATION_AND_TRANSLATION
from tf_crobust.threat.translation import farthest_half_pixel

Families = Sequence[Transform]
_HOST_MODES: dict[Fill, str] = {"reflect": "REFLECT", "edge": "NEAREST"}


def warp(images: tf.Tensor, transforms: tf.Tensor, fill: Fill = 0.0) -> tf.Tensor:
    """Turns each image counter-clockwise by θ degrees, then moves it dx right and dy down.

        warp(images, [[15.0, 2.0, -1.0]])

    It is differentiable in both arguments, and compiles under XLA.

    Args:
        images: [N, H, W, C].
        transforms: [N, 3], as (θ, dx, dy).
        fill: what lies outside the image: a grey level, "reflect" or "edge".
    """
    return warp_many(images, tf.cast(transforms, tf.float32)[:, None], fill)[:, 0]


def transformed(images: tf.Tensor, transforms: tf.Tensor, threat: ThreatModel) -> tf.Tensor:
    """As `warp`, for rows [N, P] with a column for each name in `threat.space.names`."""
    return warp_exactly(images, tf.cast(transforms, tf.float32), threat.fill, threat.families)


def warp_exactly(
    images: tf.Tensor, transforms: tf.Tensor, fill: Fill, families: Families
) -> tf.Tensor:
    """As `warp_in_range`, with the same result on any machine, but for its last rounding.

    JPEG and gamma can enlarge float32's rounding without bound, so this works in float64 where
    more than a plain resampling is asked for.
    """
    is_adjusted = any(isinstance(family, BuiltIn) for family, _ in after_resampling(families))
    dtype = tf.float64 if is_adjusted or isinstance(fill, str) else tf.float32
    return warp_in_range(images, tf.cast(transforms, dtype), fill, families)


def warp_in_range(
    images: tf.Tensor, transforms: tf.Tensor, fill: Fill, families: Families
) -> tf.Tensor:
    """One transform of each image, clipped: rounding can leave a blend a hair outside [0, 1]."""
    warped = _warp_many(images, tf.expand_dims(transforms, 1), fill, families)
    return tf.clip_by_value(tf.squeeze(warped, 1), 0.0, 1.0)


def warp_many(
    images: tf.Tensor,
    transforms: tf.Tensor,
    fill: Fill = 0.0,
    families: Families = ROTATION_AND_TRANSLATION,
) -> tf.Tensor:
    """K transforms [N, K, P] of each image, without K copies of it: [N, K, H, W, C]."""
    return _warp_many(images, tf.cast(transforms, tf.float32), fill, families)


def _warp_many(
    images: tf.Tensor, transforms: tf.Tensor, fill: Fill, families: Families
) -> tf.Tensor:
    """It works in the dtype of the transforms, and returns float32."""
    if isinstance(fill, str):
        check_choice("fill", fill, FILL_MODES)
    dtype = transforms.dtype
    images = tf.cast(tf.cast(images, tf.float32), dtype)
    _, height, width, channels = images.shape
    across, down = tf.range(width, dtype=dtype), tf.range(height, dtype=dtype)[:, None]
    column, row = _source(transforms, families, across, down, height, width)
    # A frame of fill catches every read outside the image, so no corner needs a mask.
    column, row = folded(column, width, fill), folded(row, height, fill)
    framed = tf.pad(images, [[0, 0], [1, 2], [1, 2], [0, 0]], constant_values=grey_level(fill))
    stride = width + 3
    pixels = tf.reshape(framed, [-1, channels])
    left, top = tf.floor(column), tf.floor(row)
    first_pixel = tf.range(tf.shape(images)[0])[:, None, None, None] * ((height + 3) * stride)
    corner = tf.cast(top, tf.int32) * stride + tf.cast(left, tf.int32) + (first_pixel + stride + 1)
    rightward, downward = tf.expand_dims(column - left, -1), tf.expand_dims(row - top, -1)

    def along_row(start: tf.Tensor) -> tf.Tensor:
        near = tf.gather(pixels, start)
        return near + rightward * (tf.gather(pixels, start + 1) - near)

    upper = along_row(corner)
    return adjusted(upper + downward * (along_row(corner + stride) - upper), transforms, families)


def adjusted(warped: tf.Tensor, transforms: tf.Tensor, families: Families) -> tf.Tensor:
    """Resampled images [N, K, H, W, C], under the families that are not geometric."""
    later = after_resampling(families)
    if not later:
        return tf.cast(warped, tf.float32)
    check_channels(families, warped.shape[4])
    images = tf.reshape(warped, [-1, *warped.shape[2:]])
    rows = tf.reshape(transforms, [-1, transforms.shape[2]])
    for family, columns in later:
        if isinstance(family, BuiltIn):
            images = family.apply(images, rows[:, columns])
        else:
            images = _by_own(family, _clipped(images), tf.cast(rows[:, columns], tf.float32))
    images = tf.reshape(_clipped(images), tf.shape(warped))
    return tf.ensure_shape(images, warped.shape)


def _clipped(images: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(tf.cast(images, tf.float32), 0.0, 1.0)


def _by_own(family: Transform, images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
    """A user's transform. Where it has no gradient, that of the image passes straight through."""

    @tf.custom_gradient
    def applied(*inputs: tf.Tensor) -> Any:
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            result = family.apply(*inputs)

        def backward(slope: tf.Tensor, variables: Any = None) -> Any:
            try:
                of_images, of_parameters = tape.gradient(result, inputs, slope)
            except LookupError:  # An op that has no gradient registered.
                of_images = of_parameters = None
            slopes = (
                slope if of_images is None else of_images,
                tf.zeros_like(parameters) if of_parameters is None else of_parameters,
            )
            return slopes if variables is None else (slopes, [None] * len(variables))

        return tf.ensure_shape(result, images.shape), backward

    return applied(images, parameters)


def warp_on_host(
    images: tf.Tensor,
    transforms: tf.Tensor,
    fill: Fill = 0.0,
    families: Families = ROTATION_AND_TRANSLATION,
) -> tf.Tensor:
    """`warp_many` for tf.data: by tensorflow-addons where it is installed, else by its core op."""
    _, height, width, channels = images.shape
    count = transforms.shape[1]
    copies = tf.repeat(images, count, axis=0)
    # The ops take an affine map, which follows from where three points read from.
    points = tf.constant([float(width), 0, 0]), tf.constant([0, float(height), 0])
    column, row = (
        tf.reshape(p, [-1, 3]) for p in _source(transforms, families, *points, height, width)
    )
    rows = [
        tf.concat([(p[:, :2] - p[:, 2:]) / [width, height], p[:, 2:]], 1) for p in (column, row)
    ]
    matrices = tf.pad(tf.concat(rows, axis=1), [[0, 0], [0, 2]])
    mode, grey = _HOST_MODES.get(fill, "CONSTANT"), grey_level(fill)
    if has_addons():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It announces its end of life on import.
            import tensorflow_addons as tfa
        warped = tfa.image.transform(copies, matrices, "bilinear", mode, fill_value=grey)
    else:
        warped = tf.raw_ops.ImageProjectiveTransformV3(
            images=copies,
            transforms=matrices,
            output_shape=[height, width],
            fill_value=grey,
            fill_mode=mode,
            interpolation="BILINEAR",
        )
    warped = tf.reshape(warped, [images.shape[0] or -1, count, height, width, channels])
    return adjusted(warped, transforms, families)


def has_addons() -> bool:
    """Whether tensorflow-addons is installed beside a TensorFlow that it can run on."""
    return tf.__version__.startswith("2.15.") and bool(
        importlib.util.find_spec("tensorflow_addons")
    )


def _source(
    transforms: tf.Tensor, families: Families, x: tf.Tensor, y: tf.Tensor, height: int, width: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """The column and the row that output positions read from, for transforms [N, K, P]."""
    count = sum(len(family.parameters) for family in families)
    parameters = tf.unstack(transforms[..., None, None], num=count, axis=2)
    x, y = x - (width - 1) / 2, y - (height - 1) / 2
    for family, columns in in_reading_order(families):
        x, y = mapped(family.matrix(*parameters[columns]), x, y)
    return x + (width - 1) / 2, y + (height - 1) / 2


def sample_transforms(
    threat: ThreatModel,
    seed: tf.Tensor,
    batch_size: int | tf.Tensor,
    count: int,
    spread: float = 1.0,
) -> tf.Tensor:
    """`count` draws for each image: [batch_size, count, P].

    They are uniform within `spread` times the limits, and then clipped to the limits.
    """
    shape = [batch_size, count, len(threat.space.names)]
    shares = tf.random.stateless_uniform(shape, seed, -spread, spread)
    return tf.clip_by_value(shares, -1.0, 1.0) * threat.space.radius + threat.space.at(0)


def blurring(transforms: tf.Tensor, threat: ThreatModel, chosen: tf.Tensor) -> tf.Tensor:
    """Transforms [N, K, P], with those of the `chosen` images moved to where a warp blurs most.

    That is nearly upright, and half a pixel off the grid on both axes. Uniform draws seldom get
    there. Nothing moves if the threat allows no such shift.
    """
    farthest = farthest_half_pixel(threat.max_translation)
    if farthest < 0.5:
        return transforms
    shifts = tf.clip_by_value(tf.floor(transforms[..., 1:3]) + 0.5, -farthest, farthest)
    moved = tf.concat([transforms[..., :1] / 20, shifts, transforms[..., 3:]], -1)
    return tf.where(chosen[:, None, None], moved, transforms)
