"""A layer that undoes a shift in whole pixels, and the offsets that a range of images can get."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust.errors import UserError, check_range
from tf_crobust.runtime import compat

# The name of the layer's last op, followed by its settings. The prover finds it in a graph by this.
OP_NAME = "centred_window"
FULL_INK = 0.5
# The side of the square over which ink spreads. It makes the centre steady under noise.
SPREAD = 7


@compat.register
class CentredWindow(keras.layers.Layer):
    """Cuts a window around the ink of grey images [N, H, W, 1], with zeros outside the frame.

    Ink rises from 0 at `black` to 1 at 0.5, and is dilated by a 7 × 7 maximum. Its centre of mass,
    rounded to a whole pixel, is the window's centre. An image with no ink gets the top left window.

    Args:
        size: the window's height and width. Each differs from the image's by an even number.
        reach: how far the window may lie from the middle of the image, in pixels.
    """

    def __init__(self, size: Sequence[int], black: float, reach: int, **kwargs: Any) -> None:
        # In half precision, a training step would see other windows than the exported model.
        super().__init__(**{**kwargs, "autocast": False})
        check_range("black", black, 0, FULL_INK - 0.01)
        check_range("reach", reach, 1, 1024)
        self.size, self.black, self.reach = tuple(size), float(black), int(reach)

    def build(self, input_shape: Sequence[int]) -> None:
        """Refuses images that it cannot cut a window from."""
        margins = np.subtract(input_shape[1:3], self.size)
        if tuple(input_shape[3:]) != (1,) or (margins < 0).any() or (margins % 2).any():
            raise UserError(
                f"A window of {self.size} needs grey images whose sides are that long, or longer "
                f"by an even number; got {tuple(input_shape[1:])}."
            )
        self.built = True

    def call(self, images: tf.Tensor) -> tf.Tensor:
        """The window of each image."""
        images = tf.cast(images, tf.float32)
        steps = np.arange(-self.reach, self.reach) + 0.5
        counts = [
            tf.reduce_sum(tf.cast(tf.matmul(ink, levers(ink.shape[1], steps)) > 0, tf.int32), 1)
            for ink in self.profiles(images)
        ]
        return self.cut(images, tf.stack(counts, axis=1) - self.reach)

    def compute_output_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        """Keras's hook for the shape of the windows."""
        return (input_shape[0], *self.size, 1)

    def get_config(self) -> dict[str, Any]:
        """What Keras stores of the layer."""
        return {**super().get_config(), "size": self.size, "black": self.black, "reach": self.reach}

    def profiles(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The dilated ink, summed in each row and in each column: [N, H + 6] and [N, W + 6]."""
        ink = (images[..., 0] - self.black) * (1 / (FULL_INK - self.black))
        ink = tf.pad(tf.clip_by_value(ink, 0.0, 1.0), [[0, 0], *[[SPREAD - 1] * 2] * 2])
        for step in (1, 2, 3):  # Each widens the maximum by so many pixels.
            ink = tf.maximum(ink[:, step:], ink[:, :-step])
            ink = tf.maximum(ink[:, :, step:], ink[:, :, :-step])
        return tf.reduce_sum(ink, axis=2), tf.reduce_sum(ink, axis=1)

    def moment_bounds(
        self, low: tf.Tensor, high: tf.Tensor, steps: np.ndarray, rounding: float = 0.0
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The least and the greatest moment about each step, of images from `low` to `high`.

        Both are [N, 2, steps], for rows and columns. The centre is past a step exactly if the
        moment about it is above 0. `rounding` is the slack, as a share of the moment's terms.
        """
        least, greatest = [], []
        for faint, full in zip(self.profiles(low), self.profiles(high), strict=True):
            arms = levers(faint.shape[1], steps)
            ahead, behind = np.maximum(arms, 0), np.minimum(arms, 0)
            less, more = np.float32(1 - rounding), np.float32(1 + rounding)
            least.append(faint @ (less * ahead) + full @ (more * behind))
            greatest.append(full @ (more * ahead) + faint @ (less * behind))
        return tf.stack(least, axis=1), tf.stack(greatest, axis=1)

    def cut(
        self, images: tf.Tensor, offsets: tf.Tensor, rows: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The windows that lie `offsets` [N, 2] down and right of the middle of these `rows`."""
        padded = tf.pad(images, [[0, 0], [self.reach] * 2, [self.reach] * 2, [0, 0]])
        _, height, width, _ = padded.shape
        rows = tf.range(tf.shape(images)[0]) if rows is None else rows
        top, left = np.subtract((height, width), self.size) // 2
        middle = (top + np.arange(self.size[0]))[:, None] * width + left + np.arange(self.size[1])
        moved = rows * (height * width) + offsets[:, 0] * width + offsets[:, 1]
        places = moved[:, None, None, None] + np.int32(middle[..., None])
        name = f"{OP_NAME}_{self.black!r}_{self.reach}_"
        return tf.gather(tf.reshape(padded, [-1]), places, name=name)


def levers(length: int, steps: np.ndarray) -> np.ndarray:
    """[length, steps]: how far each place of a profile lies past each step from the middle."""
    return (np.arange(length)[:, None] - (length - 1) / 2 - steps).astype(np.float32)
