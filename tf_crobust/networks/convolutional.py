"""Networks for digits and other small, plain images."""

from collections.abc import Sequence

import keras
from keras import layers

from tf_crobust.errors import UserError


def small_cnn(input_shape: Sequence[int], num_classes: int, dropout: float = 0.5) -> keras.Model:
    """The SmallCNN of TRADES: 312,202 parameters on MNIST.

    small_cnn((28, 28, 1), 10)
    """
    if min(input_shape[:2]) < 16:
        raise UserError(f"small_cnn needs images of 16×16 or more; got {tuple(input_shape)}.")
    hidden = images = keras.Input(tuple(input_shape))
    for filters in (32, 64):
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
    return keras.Model(images, logits, name="small_cnn")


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
