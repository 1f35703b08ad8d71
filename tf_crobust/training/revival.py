"""Put a trained network's dead units back to work, without changing what it computes.

Training on interval bounds would silence most of a network's units for good.
"""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tf_crobust.defenses.layer_calls import Call, calls_of

_BATCH = 32
_IDLE_SHARE = 0.01
_WEIGHTED = (keras.layers.Dense, keras.layers.Conv2D)
# These treat every channel alike, and keep the channels as the fastest axis.
_CHANNELWISE = (keras.layers.ReLU, keras.layers.MaxPooling2D, keras.layers.Flatten)


def revive_dead_units(network: keras.Model, images: np.ndarray, seed: int) -> None:
    """Turns each hidden unit that is zero on all `images` into a copy of an active one.

    The two split the active unit's outgoing weights at random, so the logits stay as they were
    and the two get different gradients.
    """
    calls, rng = calls_of(network), np.random.default_rng(seed)
    sizes = _summed_sizes(calls, images)
    for writer, reader in _neighbours(calls):
        activity = sizes[reader.sources[0]].reshape(-1, writer.layer.kernel.shape[-1]).sum(axis=0)
        kernel = np.abs(reader.layer.get_weights()[0])
        outgoing = kernel.reshape(-1, len(activity), kernel.shape[-1]).sum(axis=(0, 2))
        influence = activity * (outgoing + 1e-30)
        _split_busiest(writer.layer, reader.layer, influence, rng)


def revive_idle_units(network: keras.Model, optimizer: Any, seed: int) -> None:
    """As `revive_dead_units`, in mid-run, for the units whose biases get next to no gradient.

    It reads only what a checkpoint holds, so every worker and every resumed run does the same.
    """
    adam, rng = getattr(optimizer, "inner_optimizer", optimizer), np.random.default_rng(seed)
    for writer, reader in _neighbours(calls_of(network)):
        if writer.layer.use_bias:
            gradient = np.sqrt(adam.mean_square_gradient(writer.layer.bias))
            size = np.abs(writer.layer.get_weights()[0]).reshape(-1, len(gradient)).sum(axis=0)
            load = gradient * size
            load[load < _IDLE_SHARE * load.mean()] = 0
            _split_busiest(writer.layer, reader.layer, load, rng)


def _summed_sizes(calls: list[Call], images: np.ndarray) -> list[np.ndarray]:
    """The absolute value of the input and of each call's output, summed over the images."""
    sizes = [np.zeros(())] * (len(calls) + 1)
    for start in range(0, len(images), _BATCH):
        values = [images[start : start + _BATCH]]
        for layer, sources in calls:
            inputs = [values[source] for source in sources]
            values.append(layer(inputs if len(inputs) > 1 else inputs[0]))
        sizes = [
            size + np.abs(value).sum(axis=0) for size, value in zip(sizes, values, strict=True)
        ]
    return sizes


def _neighbours(calls: list[Call]) -> Iterator[tuple[Call, Call]]:
    """Pairs of trainable layers in which the second is the only reader of the first's units."""
    sources = [source for call in calls for source in call.sources]
    layers = [call.layer for call in calls]

    def is_free(call: Call) -> bool:
        is_weighted = isinstance(call.layer, _WEIGHTED) and getattr(call.layer, "groups", 1) == 1
        return is_weighted and call.layer.trainable and layers.count(call.layer) == 1

    for reader in filter(is_free, calls):
        call = reader
        while (place := call.sources[0]) and sources.count(place) == 1:
            call = calls[place - 1]
            if is_free(call):
                yield call, reader
            if not isinstance(call.layer, _CHANNELWISE):
                break


def _split_busiest(
    writer: keras.layers.Layer,
    reader: keras.layers.Layer,
    influence: np.ndarray,
    rng: np.random.Generator,
) -> None:
    incoming, (kernel, *bias) = writer.get_weights(), reader.get_weights()
    outgoing = kernel.reshape(-1, len(influence), kernel.shape[-1])
    for dead in np.flatnonzero(influence == 0) if influence.any() else ():
        busiest = influence.argmax()
        influence[[busiest, dead]] = influence[busiest] / 2
        for array in incoming:
            array[..., dead] = array[..., busiest]
        outgoing[:, dead] = outgoing[:, busiest] * (rng.random(outgoing[:, dead].shape) < 0.5)
        outgoing[:, busiest] -= outgoing[:, dead]
    writer.set_weights(incoming)
    reader.set_weights([outgoing.reshape(kernel.shape), *bias])
