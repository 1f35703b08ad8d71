"""Networks for digits and other small, plain images."""

from collections.abc import Sequence

import keras
from keras import layers

from tf_crobust.errors import UserError


def small_cnn(input_shape: Sequence[int], num_classes: int, dropout: float = 0.5) -> keras.Model:
    """The SmallCNN of TRADES: 312,202 parameters on MNIST.

    small_cnn((28, 28, 1), 10)
    """
    return _four_convolutions("small_cnn", input_shape, num_classes, 32, dropout)


def half_width_cnn(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """SmallCNN with half its filters and no dropout, for a quarter of the arithmetic."""
    return _four_convolutions("half_width_cnn", input_shape, num_classes, 16, 0.0)


def _four_convolutions(
    name: str, input_shape: Sequence[int], num_classes: int, width: int, dropout: float
) -> keras.Model:
    if min(input_shape[:2]) < 16:
        raise UserError(f"{name} needs images of 16×16 or more; got {tuple(input_shape)}.")
    hidden = images = keras.Input(tuple(input_shape))
    for filters in (width, 2 * width):
        hidden = layers.Conv2D(filters, 3, activation="relu", kernel_initializer="he_normal")(
            hidden
        )
        hidden = layers.Conv2D(filters, 3, kernel_initializer="he_normal")(hidden)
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
        hidden = layers.Conv2D(
            filters, kernel, 2, "same", activation="relu", kernel_initializer="he_normal"
        )(hidden)
    hidden = layers.Dense(128, activation="relu")(layers.Flatten()(hidden))
    return keras.Model(
        images, layers.Dense(num_classes, dtype="float32")(hidden), name="strided_cnn"
    )
