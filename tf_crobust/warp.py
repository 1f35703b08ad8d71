"""T(x; θ, dx, dy): rotate about the centre, then shift, in one bilinear resampling."""

import importlib.util
import math
import warnings

import tensorflow as tf

from tf_crobust.threat import ThreatModel, farthest_half_pixel


def warp(images: tf.Tensor, transforms: tf.Tensor, fill: float = 0.0) -> tf.Tensor:
    """Turns each image counter-clockwise by θ degrees, then moves it dx right and dy down.

        warp(images, [[15.0, 2.0, -1.0]])

    It is differentiable in both arguments, and compiles under XLA.

    Args:
        images: [N, H, W, C].
        transforms: [N, 3], as (θ, dx, dy).
        fill: what lies outside the image.
    """
    transforms = tf.cast(transforms, tf.float32)
    return warp_many(images, transforms[:, None], fill)[:, 0]


def warp_in_range(images: tf.Tensor, transforms: tf.Tensor, fill: float) -> tf.Tensor:
    """`warp`, clipped to [0, 1]: rounding can leave a blend of pixels a hair outside."""
    return tf.clip_by_value(warp(images, transforms, fill), 0.0, 1.0)


def warp_many(images: tf.Tensor, transforms: tf.Tensor, fill: float = 0.0) -> tf.Tensor:
    """K warps of each image, for transforms [N, K, 3], without K copies of it: [N, K, H, W, C]."""
    images = tf.cast(images, tf.float32)
    _, height, width, channels = images.shape
    theta, dx, dy = tf.unstack(transforms[..., None, None], num=3, axis=2)
    cos, sin = tf.cos(theta * (math.pi / 180)), tf.sin(theta * (math.pi / 180))
    centre_x, centre_y = (width - 1) / 2, (height - 1) / 2
    across = tf.range(width, dtype=tf.float32) - centre_x - dx
    down = tf.range(height, dtype=tf.float32)[:, None] - centre_y - dy
    # A frame of fill catches every read outside the image, so no corner needs a mask.
    column = tf.clip_by_value(centre_x + cos * across - sin * down, -1.0, float(width))
    row = tf.clip_by_value(centre_y + sin * across + cos * down, -1.0, float(height))
    framed = tf.pad(images, [[0, 0], [1, 2], [1, 2], [0, 0]], constant_values=fill)
    stride = width + 3
    pixels = tf.reshape(framed, [-1, channels])
    left, top = tf.floor(column), tf.floor(row)
    first_pixel = tf.range(tf.shape(images)[0])[:, None, None, None] * ((height + 3) * stride)
    corner = first_pixel + (tf.cast(top, tf.int32) + 1) * stride + tf.cast(left, tf.int32) + 1
    rightward, downward = (column - left)[..., None], (row - top)[..., None]

    def along_row(start: tf.Tensor) -> tf.Tensor:
        near = tf.gather(pixels, start)
        return near + rightward * (tf.gather(pixels, start + 1) - near)

    upper = along_row(corner)
    return upper + downward * (along_row(corner + stride) - upper)


def warp_on_host(images: tf.Tensor, transforms: tf.Tensor, fill: float = 0.0) -> tf.Tensor:
    """`warp_many` for tf.data: by tensorflow-addons where it is installed, else by its core op."""
    _, height, width, channels = images.shape
    count = transforms.shape[1]
    copies = tf.repeat(images, count, axis=0)
    matrices = _projective_matrices(tf.reshape(transforms, [-1, 3]), height, width)
    if has_addons():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It announces its end of life on import.
            import tensorflow_addons as tfa
        warped = tfa.image.transform(copies, matrices, "bilinear", fill_value=fill)
    else:
        warped = tf.raw_ops.ImageProjectiveTransformV3(
            images=copies,
            transforms=matrices,
            output_shape=[height, width],
            fill_value=fill,
            interpolation="BILINEAR",
        )
    return tf.reshape(warped, [images.shape[0] or -1, count, height, width, channels])


def has_addons() -> bool:
    """Whether tensorflow-addons is installed beside a TensorFlow that it can run on."""
    return tf.__version__.startswith("2.15.") and bool(
        importlib.util.find_spec("tensorflow_addons")
    )


def _projective_matrices(transforms: tf.Tensor, height: int, width: int) -> tf.Tensor:
    theta, dx, dy = tf.unstack(transforms, num=3, axis=1)
    cos, sin = tf.cos(theta * (math.pi / 180)), tf.sin(theta * (math.pi / 180))
    centre_x, centre_y = (width - 1) / 2, (height - 1) / 2
    column = centre_x - cos * (centre_x + dx) + sin * (centre_y + dy)
    row = centre_y - sin * (centre_x + dx) - cos * (centre_y + dy)
    zero = tf.zeros_like(theta)
    return tf.stack([cos, -sin, column, sin, cos, row, zero, zero], axis=1)


def sample_transforms(
    threat: ThreatModel,
    seed: tf.Tensor,
    batch_size: int | tf.Tensor,
    count: int,
    spread: float = 1.0,
) -> tf.Tensor:
    """`count` draws of (θ, dx, dy) for each image: [batch_size, count, 3].

    They are uniform within `spread` times the limits, and then clipped to the limits.
    """
    shares = tf.random.stateless_uniform([batch_size, count, 3], seed, -spread, spread)
    return tf.clip_by_value(shares, -1.0, 1.0) * threat.limits


def blurring(transforms: tf.Tensor, threat: ThreatModel, chosen: tf.Tensor) -> tf.Tensor:
    """Transforms [N, K, 3], with those of the `chosen` images moved to where a warp blurs most.

    That is nearly upright, and half a pixel off the grid on both axes. Uniform draws seldom get
    there. Nothing moves if the threat allows no such shift.
    """
    farthest = farthest_half_pixel(threat.max_translation)
    if farthest < 0.5:
        return transforms
    shifts = tf.clip_by_value(tf.floor(transforms[..., 1:]) + 0.5, -farthest, farthest)
    moved = tf.concat([transforms[..., :1] / 20, shifts], -1)
    return tf.where(chosen[:, None, None], moved, transforms)
