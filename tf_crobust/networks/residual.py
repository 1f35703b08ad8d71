"""Pre-activation residual networks."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from tf_crobust.errors import UserError


def wide_resnet(
    input_shape: Sequence[int], num_classes: int, depth: int = 34, width: int = 10
) -> keras.Model:
    """WRN-depth-width. The default is the paper's CIFAR-10 network.

    wide_resnet((32, 32, 3), 10, depth=16, width=4)
    """
    if not (10 <= depth <= 202 and (depth - 4) % 6 == 0 and 1 <= width <= 32):
        raise UserError(
            "A wide ResNet's depth is 10, 16, 22, … 202 and its width 1 to 32; "
            f"got depth {depth} and width {width}."
        )
    images = keras.Input(tuple(input_shape))
    widths = (16 * width, 32 * width, 64 * width)
    logits = _trunk(_convolution(images, 16), widths, (depth - 4) // 6, num_classes)
    return keras.Model(images, logits, name=f"wrn_{depth}_{width}")


def compact_resnet(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """Three blocks behind a strided stem: small enough to learn CIFAR-10 on a CPU."""
    images = keras.Input(tuple(input_shape))
    logits = _trunk(_convolution(images, 32, stride=2), (32, 64, 128), 1, num_classes)
    return keras.Model(images, logits, name="compact_resnet")


def _trunk(hidden: Any, widths: Sequence[int], blocks: int, num_classes: int) -> Any:
    for filters, stride in zip(widths, (1, 2, 2), strict=True):
        for block in range(blocks):
            hidden = _block(hidden, filters, stride if block == 0 else 1)
    pooled = layers.GlobalAveragePooling2D()(_activate(hidden))
    return layers.Dense(num_classes, dtype="float32")(pooled)


def _block(shortcut: Any, filters: int, stride: int) -> Any:
    activated = _activate(shortcut)
    if shortcut.shape[-1] != filters:
        shortcut = _convolution(activated, filters, stride, kernel=1)
    hidden = _convolution(_activate(_convolution(activated, filters, stride)), filters)
    return layers.Add()([shortcut, hidden])


def _activate(hidden: Any) -> Any:
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(hidden))


def _convolution(hidden: Any, filters: int, stride: int = 1, kernel: int = 3) -> Any:
    if stride > 1 and kernel > 1:  # "same" would pad the right and the bottom only.
        hidden = layers.ZeroPadding2D(1)(hidden)
    return layers.Conv2D(
        filters,
        kernel,
        stride,
        "same" if stride == 1 else "valid",
        use_bias=False,
        kernel_initializer=keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal"),
    )(hidden)
