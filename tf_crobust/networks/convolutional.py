"""Networks for digits and other small, plain images."""

import functools
from collections.abc import Sequence

import keras
from keras import layers

from tf_crobust.errors import UserError

_convolution = functools.partial(layers.Conv2D, kernel_initializer="he_normal")


def half_width_cnn(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """SmallCNN with half its filters and no dropout, for a quarter of the arithmetic."""
    return small_cnn(input_shape, num_classes, dropout=0.0, width=16, name="half_width_cnn")


def small_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    dropout: float = 0.5,
    width: int = 32,
    name: str = "small_cnn",
) -> keras.Model:
    """The SmallCNN of TRADES, with `width` filters at first: 312,202 parameters on MNIST.

    small_cnn((28, 28, 1), 10)
    """
    if min(input_shape[:2]) < 16:
        raise UserError(f"{name} needs images of 16×16 or more; got {tuple(input_shape)}.")
    hidden = images = keras.Input(tuple(input_shape))
    for filters in (width, 2 * width):
        hidden = _convolution(filters, 3, activation="relu")(hidden)
        hidden = _convolution(filters, 3)(hidden)
        # ReLU commutes with the maximum, and after it has a quarter of the pixels to do.
        hidden = layers.ReLU()(layers.MaxPooling2D()(hidden))
    hidden = layers.Dense(200, activation="relu")(layers.Flatten()(hidden))
    if dropout:
        hidden = layers.Dropout(dropout)(hidden)
    hidden = layers.Dense(200, activation="relu")(hidden)
    logits = layers.Dense(num_classes, kernel_initializer="zeros", dtype="float32")(hidden)
    return keras.Model(images, logits, name=name)


def strided_cnn(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """Two strided convolutions and a hidden layer, for a sixth of SmallCNN's arithmetic."""
    hidden = images = keras.Input(tuple(input_shape))
    for filters, kernel in ((32, 5), (64, 3)):
        hidden = _convolution(filters, kernel, 2, "same", activation="relu")(hidden)
    hidden = layers.Dense(128, activation="relu")(layers.Flatten()(hidden))
    logits = layers.Dense(num_classes, dtype="float32")(hidden)
    return keras.Model(images, logits, name="strided_cnn")
