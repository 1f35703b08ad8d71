"""Put a user's network behind what training needs: pixels from 0 to 1 in, and logits out."""

import logging
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust.config import ModelConfig
from tf_crobust.errors import UserError
from tf_crobust.models.adapter import Adapter
from tf_crobust.models.classifier import kind_of_head
from tf_crobust.models.keras import backend
from tf_crobust.models.outputs import by_key, key_of_scores
from tf_crobust.networks import Logits, with_input_scale
from tf_crobust.networks.input_scale import stated_for
from tf_crobust.networks.logits import input_shape_of

log = logging.getLogger(__name__)

_ADAPTED = "adapted_for_training"
_ANY_SIDE = 64  # For trying a network that takes images of any size.


def adapted(
    network: keras.Model, config: ModelConfig, image_shape: tuple[int, ...] | None = None
) -> keras.Model:
    """A network that shares the weights of this one, or this one itself if it needs no change."""
    if not isinstance(network, keras.Model):
        raise UserError(f"network must be a Keras model; got {type(network).__name__}.")
    if isinstance(network, Logits) or (network.name == _ADAPTED and config == ModelConfig()):
        return network
    declared = input_shape_of(network)
    image_shape = image_shape or _image_shape(declared, config)
    scale = {name: getattr(config, name) for name in ("input_range", "input_mean", "input_std")}
    if image_shape is None:
        if config.states_scale or config.channel_order:
            raise UserError("To state a network's pixels, build it with an Input of (H, W, C).")
        last = network.layers[-1] if network.layers else None
        activation = getattr(getattr(last, "activation", None), "__name__", "")
        is_soft = isinstance(last, keras.layers.Softmax) or activation in ("softmax", "sigmoid")
        is_flat = declared is not None and len(declared) == 1
        is_plain = not (is_soft or is_flat or config.threshold_logit)
        return (
            network
            if is_plain
            else Logits(network, is_soft, threshold_logit=config.threshold_logit)
        )
    sides = tuple(side or _ANY_SIDE for side in image_shape)
    pixels = np.random.default_rng(0).random((2, *sides), np.float32)
    adapter = Adapter.fitted(backend.of_network(network), config, pixels)
    inner = _as_logits(network, adapter, pixels)
    call = tf.function(lambda images: inner(images, training=False), autograph=False)
    graph = call.get_concrete_function(tf.TensorSpec([None, *image_shape]))
    if not stated_for(network).states_scale and adapter.lacks_255(graph):
        scale["input_range"] = 255
    if inner is network and not (any(scale.values()) or config.channel_order):
        return network
    options = {**scale, "channel_order": config.channel_order}
    return with_input_scale(inner, image_shape, name=_ADAPTED, **options)


def original_of(network: keras.Model) -> keras.Model:
    """The network that `adapted` was given."""
    inner = _behind_scaling(network)
    return inner.network if isinstance(inner, Logits) else inner


def as_given(network: keras.Model, logits: tf.Tensor) -> tf.Tensor:
    """An adapted network's logits, as the kind of scores that the original returns."""
    head = _behind_scaling(network)
    if not isinstance(head, Logits):
        return logits
    logits = head.with_threshold(logits, -1)
    scores = tf.nn.softmax(logits) if head.probabilities else logits
    return scores[:, 1:] if head.has_one_score else scores


def with_threshold(network: keras.Model, logits: tf.Tensor) -> tf.Tensor:
    """The original's logits, as those of the adapted network."""
    head = _behind_scaling(network)
    return head.with_threshold(logits) if isinstance(head, Logits) else logits


def deciding_scores(network: keras.Model, images: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The original's scores where these may tie, as saturated sigmoids do, and else the logits."""
    head = _behind_scaling(network)
    if (
        not (isinstance(head, Logits) and head.probabilities)
        or head.has_one_score
        or head.threshold_logit
    ):
        return logits
    return head.in_columns(head.scores(_scaled(network, images)))


def all_outputs(network: keras.Model, images: tf.Tensor) -> tuple[dict[Any, tf.Tensor], Any]:
    """The original's outputs in inference mode and the key of its scores, if it has several."""
    head = _behind_scaling(network)
    if not isinstance(head, Logits) or head.output_key is None:
        return {}, None
    return by_key(head.original_outputs(_scaled(network, images))), head.output_key


def _scaled(network: keras.Model, images: tf.Tensor) -> tf.Tensor:
    for layer in network.layers[1:-1] if network.name == _ADAPTED else ():
        images = layer(images)
    return images


def _behind_scaling(network: keras.Model) -> keras.Model:
    return network.layers[-1] if network.name == _ADAPTED else network


def _image_shape(declared: tuple[Any, ...] | None, config: ModelConfig) -> tuple[int, ...] | None:
    if declared is None or len(declared) not in (2, 3):
        return None
    if len(declared) == 2:
        declared = (*declared, 1)
    elif config.channels_first or (declared[0] in (1, 3) and (declared[2] or 5) > 4):
        declared = (*declared[1:], declared[0])
    return None if declared[2] is None else declared


def _as_logits(network: keras.Model, adapter: Adapter, pixels: np.ndarray) -> keras.Model:
    if adapter.input_dtype.is_integer:
        raise UserError(
            f"The network takes {adapter.input_dtype.name}, through which no gradient passes: "
            "build it with an Input of floats."
        )
    outputs, config, key = adapter.outputs(pixels), adapter.config, None
    if keyed := by_key(outputs):
        outputs = keyed[key := key_of_scores(keyed, config.output_key)]
    scores = np.asarray(outputs, np.float32).reshape(-1, adapter.num_outputs)
    # One column that happens to lie from 0 to 1 may well be a logit.
    is_soft = hasattr(outputs, "_keras_logits") or (
        scores.shape[1] > 1 and kind_of_head(scores) == "probabilities"
    )
    head = (
        is_soft,
        key,
        adapter.layout.channels_first,
        config.background_class,
        config.threshold_logit,
    )
    is_plain = key is None and not any(head) and adapter.layout.shape == adapter.image_shape
    is_plain &= outputs.shape[1:] == scores.shape[1:] != (1,)
    return network if is_plain else Logits(network, *head)


def weight_counts(network: keras.Model) -> tuple[int, int]:
    """How many numbers training may change, and how many the network's weights hold in all."""
    trained, whole = (
        sum(math.prod(w.shape) for w in part)
        for part in (network.trainable_weights, network.weights)
    )
    return trained, whole


def warn_if_frozen(network: keras.Model) -> None:
    """`fit` and `--keep_frozen` leave layers frozen, but a head alone learns little robustness."""
    trained, whole = weight_counts(network)
    if not trained:
        raise UserError("Every layer of the network is frozen, so it cannot learn.")
    if trained < whole / 2:
        log.warning(
            "%.0f%% of the network's weights are frozen, and stay so. It will gain far more if "
            "they are trained too.",
            100 - 100 * trained / whole,
        )
