"""A network for light strokes on black that undoes a shift before it classifies."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from tf_crobust.errors import UserError, check_range

_BLACK = 0.3
_SHIFTS = np.arange(-5, 5.5, 0.5)
_PULL = 0.02
_WINDOW_SHARE, _WINDOW_PIXELS = 6 / 7, 22


def steep_centring_cnn(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """`centring_cnn` with full ink from 0.58 on, so that a stroke that a warp blurs stays solid."""
    return centring_cnn(input_shape, num_classes, white=0.58, leak=0.001, name="steep_centring_cnn")


def centring_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    white: float = 0.7,
    leak: float = 0.01,
    name: str = "centring_cnn",
) -> keras.Model:
    """Flattens pixels below 0.3 and above `white` to slope `leak`, centres the ink, and classifies.

    centring_cnn((28, 28, 1), 10)
    """
    check_range("white", white, _BLACK + 0.01, 1)
    height, width, channels = input_shape
    if channels != 1 or not 16 <= min(height, width) <= max(height, width) <= 64:
        raise UserError(
            f"{name} needs grey images of 16 to 64 pixels a side; got {tuple(input_shape)}."
        )
    images = keras.Input(tuple(input_shape))
    hidden = _centred(_ink(images, white, leak))
    # A few steps of PGD come nearer the worst case without the kinks of ReLU and max pooling.
    smooth = {"activation": "silu", "kernel_initializer": "he_normal"}
    for filters, kernel, stride in ((32, 6, 2), (96, 3, 1), (128, 3, 2)):
        hidden = layers.Conv2D(filters, kernel, stride, **smooth)(hidden)
    hidden = layers.Dense(256, **smooth)(layers.Flatten()(hidden))
    logits = layers.Dense(num_classes, kernel_initializer="zeros", dtype="float32")(hidden)
    return keras.Model(images, logits, name=name)


def _ink(images: Any, white: float, leak: float) -> Any:
    """Near 0 up to `_BLACK`, near 1 from `white` on, and linear between.

    The leak leaves every pixel a small gradient, which is all that PGD's signed steps need.
    """
    span = white - _BLACK
    blank = layers.LeakyReLU(leak)(layers.Rescaling(-1 / span, white / span)(images))
    return layers.LeakyReLU(leak)(layers.Rescaling(-1.0, 1.0)(blank))


def _centred(ink: Any) -> Any:
    """A window around the centre of mass, resampled by a matrix on either side of the image."""
    _, height, width, _ = ink.shape
    flat, (rows, columns) = layers.Flatten()(ink), np.indices((height, width))
    down, across = _resampler(flat, rows.ravel(), height), _resampler(flat, columns.ravel(), width)
    strip = layers.Dot((2, 1))([down, layers.Reshape((height, width))(ink)])
    window = layers.Dot((2, 2))([strip, across])
    return layers.Reshape((_WINDOW_PIXELS, _WINDOW_PIXELS, 1), name="window")(window)


def _resampler(flat: Any, places: np.ndarray, length: int) -> Any:
    """One axis's resampling matrix, blended over the shifts. `places` is each pixel's position."""
    centres = (length - 1) / 2 + _SHIFTS
    # A shift's score is minus the ink's squared distance from it, less what all shifts share.
    scores = _PULL * ((places[:, None] - (length - 1) / 2) ** 2 - (places[:, None] - centres) ** 2)
    hop = _WINDOW_SHARE * length / _WINDOW_PIXELS
    samples = centres[:, None] + hop * (np.arange(_WINDOW_PIXELS) - (_WINDOW_PIXELS - 1) / 2)
    reach = max(1.0, hop)
    tents = np.maximum(0, 1 - abs(np.arange(length) - samples[..., None]) / reach) / reach
    blend = _fixed(_fixed(flat, scores, "softmax"), tents.reshape(len(_SHIFTS), -1))
    return layers.Reshape((_WINDOW_PIXELS, length))(blend)


def _fixed(values: Any, kernel: np.ndarray, activation: str | None = None) -> Any:
    layer = layers.Dense(kernel.shape[1], activation, use_bias=False, trainable=False)
    result = layer(values)
    layer.set_weights([kernel.astype(np.float32)])
    return result
