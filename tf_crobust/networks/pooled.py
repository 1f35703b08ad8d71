"""The default network for photographs."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

# The stem halves the image until its shorter side is below this.
_STEM_SIDE = 32


def pooled_resnet(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """A thin stem, and then wide layers on small maps, where a CPU computes fastest.

    It averages before it shrinks a map, so that a small shift changes its features little.
    """
    return _pooled(input_shape, num_classes, 64, ((160, 2), (320, 1)), "pooled_resnet")


def small_pooled_resnet(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """`pooled_resnet` at an eighth of the arithmetic, for runs of a few minutes on a CPU."""
    return _pooled(input_shape, num_classes, 32, ((64, 1), (128, 1)), "small_pooled_resnet")


def _pooled(
    input_shape: Sequence[int],
    num_classes: int,
    stem_filters: int,
    stages: Sequence[tuple[int, int]],
    name: str,
) -> keras.Model:
    images = keras.Input(tuple(input_shape))
    hidden = layers.Rescaling(4.0, -2.0)(images)
    halvings = max(1, (min(input_shape[:2]) // _STEM_SIDE).bit_length())
    for left in reversed(range(halvings)):
        hidden = _unit(hidden, max(16, stem_filters >> left), kernel=4, stride=2)
    for filters, depth in stages:
        hidden = shortcut = _unit(layers.AveragePooling2D(2, padding="same")(hidden), filters)
        for _ in range(depth):
            hidden = _unit(hidden, filters)
        hidden = layers.Add()([shortcut, hidden])
    logits = layers.Dense(num_classes, dtype="float32")(layers.GlobalAveragePooling2D()(hidden))
    return keras.Model(images, logits, name=name)


def _unit(hidden: Any, filters: int, kernel: int = 3, stride: int = 1) -> Any:
    # Behind batch norm, small kernels learn faster.
    small = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
    options = {"use_bias": False, "kernel_initializer": small}
    hidden = layers.Conv2D(filters, kernel, stride, "same", **options)(hidden)
    return layers.Activation("swish")(layers.BatchNormalization(momentum=0.8, epsilon=1e-5)(hidden))
