"""Networks that interval bounds can prove robust once they are trained for them."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from tf_crobust.errors import UserError, check_range
from tf_crobust.networks.window import CentredWindow

_RAMPS = 2
# Intervals widen with the summed size of a unit's weights, so each starts with only a few.
_STARTING_INPUTS = 6
_MOST_BLACK = 0.45


def centred_interval_cnn(
    input_shape: Sequence[int], num_classes: int, epsilon: float = 0.3, max_translation: float = 3
) -> keras.Model:
    """For light strokes on black: undoes the shift in whole pixels, so that proofs need not.

        centred_interval_cnn((28, 28, 1), 10, epsilon=0.1)

    Args:
        epsilon: noise of this size on black leaves no ink.
        max_translation: the window follows the ink this far, and a little farther.
    """
    *sides, channels = input_shape
    if channels != 1 or not 16 <= min(sides) <= max(sides) <= 64:
        raise UserError(
            "centred_interval_cnn needs grey images of 16 to 64 pixels a side; "
            f"got {tuple(input_shape)}."
        )
    check_range("epsilon", epsilon, 0, 1)
    images, black = keras.Input(tuple(input_shape)), min(epsilon, _MOST_BLACK)
    size = [side - 2 * (side // 14) for side in sides]
    reach = math.ceil(max_translation) + max(sides) // 9
    hidden = _ramps(CentredWindow(size, black, reach)(images), black)
    for filters in (32, 96):
        hidden = _sparse(layers.Conv2D(filters, 4, 2, activation="relu"), hidden)
    hidden = _sparse(layers.Dense(768, "relu"), layers.Flatten()(hidden))
    return keras.Model(images, _head(hidden, num_classes), name="centred_interval_cnn")


def wide_interval_cnn(
    input_shape: Sequence[int], num_classes: int, epsilon: float = 0.3
) -> keras.Model:
    """`interval_cnn` with three times the hidden layer, for a long run."""
    return interval_cnn(input_shape, num_classes, epsilon, 768, name="wide_interval_cnn")


def interval_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    epsilon: float = 0.3,
    hidden_units: int = 256,
    name: str = "interval_cnn",
) -> keras.Model:
    """Fixed ramps, three convolutions and a hidden layer, small enough to bound many times over.

        interval_cnn((28, 28, 1), 10, epsilon=0.1)

    Args:
        epsilon: the ramps run from ε to 1 − ε, so that noise leaves black and white alone.
    """
    if not 4 <= min(input_shape[:2]) <= max(input_shape[:2]) <= 64:
        raise UserError(f"{name} needs 4 to 64 pixels a side; got {tuple(input_shape)}.")
    check_range("epsilon", epsilon, 0, 1)
    images = keras.Input(tuple(input_shape))
    padding = "valid" if min(input_shape[:2]) >= 24 else "same"
    hidden = _ramps(images, min(epsilon, _MOST_BLACK))
    for filters, kernel in ((16, 4), (64, 3)):
        hidden = _sparse(layers.Conv2D(filters, kernel, padding=padding), hidden)
        # ReLU commutes with the maximum, and after it has a quarter of the pixels to do.
        hidden = layers.ReLU()(layers.MaxPooling2D()(hidden))
    hidden = layers.Flatten()(_sparse(layers.Conv2D(128, 3, 1, padding, activation="relu"), hidden))
    hidden = _sparse(layers.Dense(hidden_units, "relu"), hidden)
    return keras.Model(images, _head(hidden, num_classes), name=name)


def _head(hidden: Any, num_classes: int) -> Any:
    small = keras.initializers.RandomNormal(stddev=0.01)
    return layers.Dense(num_classes, kernel_initializer=small, dtype="float32")(hidden)


def _ramps(images: Any, epsilon: float) -> Any:
    channels, width = images.shape[-1], (1 - 2 * epsilon) / _RAMPS
    starts = epsilon + width * np.arange(_RAMPS)
    layer = layers.Dense(channels * _RAMPS, trainable=False)
    spread = layer(images)
    layer.set_weights([np.tile(np.eye(channels), _RAMPS) / width, -starts.repeat(channels) / width])
    return layers.ReLU(max_value=1.0)(spread)


def _sparse(layer: keras.layers.Layer, inputs: Any) -> Any:
    outputs = layer(inputs)
    kernel, bias = layer.get_weights()
    fan_in = kernel.size // len(bias)
    kept = min(fan_in, _STARTING_INPUTS)
    values = np.random.normal(0, math.sqrt(2 / kept), kernel.shape)
    layer.set_weights([values * (np.random.random(kernel.shape) < kept / fan_in), bias])
    return outputs
