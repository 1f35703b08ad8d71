"""Put the scale of pixels that a network was made for in front of it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tf_crobust.config import ModelConfig
from tf_crobust.errors import UserError

_SCALE, _ORDER = "stated_input_scale", "stated_channel_order"


def with_input_scale(
    network: keras.Model, input_shape: Sequence[int], name: str | None = None, **options: Any
) -> keras.Model:
    """A network from pixels in [0, 1], around one that takes another scale or order of colours.

        with_input_scale(network, (32, 32, 3), input_range=255)

    Args:
        **options: `input_range`, `input_mean`, `input_std` and `channel_order`; see `ModelConfig`.
    """
    config, channels = ModelConfig(**options), input_shape[2]
    mean, std = np.array(config.input_mean or [0.0]), np.array(config.input_std or [1.0])
    if not {mean.size, std.size} <= {1, channels}:
        raise UserError("--input_mean and --input_std take one value, or one for each channel.")
    if config.channel_order == "bgr" and channels != 3:
        raise UserError("--channel_order=bgr needs images of three channels.")
    pixels = values = keras.Input(input_shape)
    if config.channel_order == "bgr":
        reverse = keras.layers.Dense(3, use_bias=False, trainable=False, name=_ORDER)
        values = reverse(values)
        reverse.set_weights([np.eye(3)[::-1]])
    elif config.channel_order:
        values = keras.layers.Identity(name=_ORDER)(values)
    if config.states_scale:
        scale, offset = ((config.input_range or 1) / std).squeeze(), (-mean / std).squeeze()
        values = keras.layers.Rescaling(scale.tolist(), offset.tolist(), name=_SCALE)(values)
    return keras.Model(pixels, network(values), name=name)


def stated_for(network: keras.Model) -> ModelConfig:
    """A config that states 0 to 1, or RGB, if `with_input_scale` added the layer that converts."""
    names = {layer.name for layer in network.layers}
    return ModelConfig(
        1 if _SCALE in names else None, channel_order="rgb" if _ORDER in names else None
    )
