"""JPEG: a real round trip at a whole quality, with 4:2:0 chroma."""

import math
from collections.abc import Sequence

from tf_crobust.threat.family import BuiltIn
from tf_crobust.threat.late import Tensor, tf

# A shift by half a pixel leaves many values halfway between two levels. They all round up.
ROUNDS_UP_FROM = 0.499
_NONE = 101


class Jpeg(BuiltIn):
    """It comes last of ours. Its parameter counts steps: 0 is no JPEG, and up to 1 is quality 100.

    Each quality has an equal share of the range. The gradient passes straight through.
    """

    setting, order = "min_jpeg_quality", 12
    budget, noun = "jpeg", "JPEG"
    summary, wording = "JPEG down to {:g}", "save it as a JPEG of quality down to {:g}"
    labels, channels = {"jpeg": "JPEG (101 less its quality)"}, (1, 3)
    is_signed = treats_places_alike = compiles = False
    is_discrete, unprovable = True, "its rounding has no useful bounds"

    def limit_of(self, setting: float) -> float:
        return float(setting and _NONE - setting)

    def setting_for(self, limit: float) -> float:
        return limit and _NONE - math.ceil(limit)

    def pixels_per_unit(self, side: int) -> Sequence[float]:
        return [0.1]

    def stops(self, limit: float, image_shape: Sequence[int]) -> tuple[int, ...]:
        return (round(limit) + 1,)

    def amount(self, value: float, sign: str = "") -> str:
        return f"quality {self.setting_for(value)}" if value else "none"

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        def round_trip(inputs: tuple[Tensor, Tensor]) -> Tensor:
            file = tf.raw_ops.EncodeJpegVariableQuality(images=inputs[0], quality=inputs[1])
            # These are Pillow's settings. TensorFlow's default is a coarser transform.
            return tf.io.decode_jpeg(file, images.shape[3], dct_method="INTEGER_ACCURATE")

        images = tf.clip_by_value(images, 0.0, 1.0)
        steps = tf.cast(tf.math.ceil(parameters[:, 0]), tf.int32)
        levels = tf.cast(255 * images + (1 - ROUNDS_UP_FROM), tf.uint8)
        qualities = tf.clip_by_value(_NONE - steps, 1, 100)
        saved = tf.map_fn(round_trip, (levels, qualities), fn_output_signature=tf.uint8)
        change = tf.cast(tf.ensure_shape(saved, images.shape), images.dtype) / 255 - images
        return images + tf.stop_gradient(
            change * tf.cast(steps > 0, images.dtype)[:, None, None, None]
        )
