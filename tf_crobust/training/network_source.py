"""Make the network that a run names: one of ours, or a user's file, function or Hub model."""

import importlib.util
import inspect
import os
from typing import Any

import keras
import numpy as np

from tf_crobust import networks, user_code
from tf_crobust.config import (
    KERAS_SUFFIXES,
    WIDE_RESNET,
    ModelConfig,
    TrainConfig,
    is_users_network,
)
from tf_crobust.defenses import named
from tf_crobust.defenses.adapting import adapted, weight_counts
from tf_crobust.errors import UserError
from tf_crobust.models import hub
from tf_crobust.models.adapter import Adapter
from tf_crobust.models.keras import keras_files
from tf_crobust.models.loading import load
from tf_crobust.models.protocol import Loaded
from tf_crobust.runtime import compat
from tf_crobust.store import files, saving
from tf_crobust.training import recipes

# Frozen weights up to this share of all are fixed filters, and no base.
_FIXED_SHARE = 0.01
_SLOWEST_MOMENTUM = 0.9


def make_network(
    config: TrainConfig, image_shape: tuple[int, ...], num_classes: int, trained: bool = False
) -> keras.Model:
    """A built float32 network from pixels to logits, checked against the data.

    Args:
        trained: give it the weights of `init_from`.
    """
    network = bare_network(config, image_shape, num_classes)
    if trained and config.init_from and (start := source_of(config.init_from)) != config.network:
        copy_weights(start, network, named(config.defense).revives_units)
    # One of our runs holds the scaling of the model that it began from.
    is_ours = _record_of(str(config.network))
    if is_users_network(str(config.network)) and not is_ours and not config.keep_frozen:
        _ready_for_training(network)
    network = adapted(network, ModelConfig() if is_ours else config.model_config, image_shape)
    if (count := network(np.zeros((1, *image_shape), np.float32)).shape[1]) < num_classes:
        raise UserError(
            f"{config.network} returns {count} scores, but the data has {num_classes} classes."
        )
    return compat.with_precision(network, "float32")


def users_model(config: TrainConfig) -> Loaded | None:
    """The model that a run starts from, unless that is built to suit the data."""
    name = source_of(config.init_from) if config.init_from else config.network
    if not name or not is_users_network(name) or (not config.init_from and _takes_shape(name)):
        return None
    keras.utils.set_random_seed(0)  # A function may draw some weights, which identify the model.
    model = load(name)
    if model.module is not None and name == config.init_from == config.network:
        if not (compat.KERAS_3 and importlib.util.find_spec("safetensors")):
            raise UserError(f"To train {name}, install Keras 3 and safetensors.")
    elif model.network is None:
        cause = (
            model.why_no_network
            or "it is no Keras model, nor a PyTorch module that --init_from alone names"
        )
        raise UserError(f"{name} can be evaluated, but not trained: {cause}.")
    return model


def drop_in_source(config: TrainConfig) -> str | None:
    """The file or the function of the user's own model, which the run gives back in its form."""
    name = str(config.network)
    if not is_users_network(name) or _takes_shape(name):
        return None
    if not _record_of(name):
        return name
    earlier = files.join(os.path.dirname(name), saving.DROP_IN_FILE)
    return earlier if files.gfile.exists(earlier) else None


def drop_in_flags(config: TrainConfig) -> ModelConfig:
    """What that model takes and returns."""
    earlier = _record_of(str(config.network))
    return ModelConfig(**earlier["drop_in"]) if earlier else config.model_config


def drop_in(name: str, network: keras.Model) -> keras.Model:
    """The user's own model, with the weights of this network."""
    original = _keras_model(name)
    # The layers that convert pixels come first.
    original.set_weights(network.get_weights()[-len(original.weights) :])
    return original


def bare_network(
    config: TrainConfig, image_shape: tuple[int, ...], num_classes: int
) -> keras.Model:
    """The config's network as its author made it."""
    compat.refuse_other_backend()
    name, threat = str(config.network), config.threat
    # The interval networks flatten pixels within ε of black or white, which helps only under ℓ∞.
    epsilon = threat.epsilon if threat.norm == "linf" else 0.0
    if is_users_network(name):
        network = _users_network(config, image_shape, num_classes)
    elif size := WIDE_RESNET.fullmatch(name):
        network = networks.wide_resnet(image_shape, num_classes, *map(int, size.groups()))
    elif name == "small_cnn":
        network = networks.small_cnn(image_shape, num_classes, recipes.dropout_rate(config))
    elif name in ("interval_cnn", "wide_interval_cnn"):
        network = getattr(networks, name)(image_shape, num_classes, epsilon)
    elif name == "centred_interval_cnn":
        shift = threat.max_translation
        network = networks.centred_interval_cnn(image_shape, num_classes, epsilon, shift)
    else:
        network = getattr(networks, name)(image_shape, num_classes)
    return network


def source_of(model: str) -> str:
    """The file, function or Hub model of an `--init_from`, which may also name a finished run."""
    if _is_of_hub(model) or (user_code.NAME.fullmatch(model) and not files.gfile.exists(model)):
        return model
    path = model if model.endswith(KERAS_SUFFIXES) else files.join(model, saving.KERAS_FILE)
    if not files.gfile.exists(path):
        cause = (
            "a SavedModel has no layers" if saving.is_saved_model(model) else f"{path} is missing"
        )
        raise UserError(
            f"Cannot fine-tune {model}, as {cause}. --init_from takes a finished run, a Keras "
            "file, hf://NAME, or a module:function that builds a Keras model or a PyTorch module "
            "and loads its weights."
        )
    return path


def copy_weights(path: str, network: keras.Model, may_widen: bool) -> None:
    """Starts a network from another. With `may_widen`, its extra units start dead."""
    weights, wanted = _keras_model(path).get_weights(), network.get_weights()
    both_end_dense = all([a.ndim for a in part[-4:]] == [2, 1, 2, 1] for part in (weights, wanted))
    if widens := may_widen and both_end_dense and len(wanted[-2]) > len(weights[-2]):
        weights = _with_dead_units(weights, len(wanted[-2]))
    if [array.shape for array in weights] != [array.shape for array in wanted]:
        raise UserError(f"The weights of {path} do not fit --network: leave that flag out.")
    trained = {id(variable) for variable in network.trainable_weights}
    if widens and not trained >= set(map(id, network.weights[-4:])):
        raise UserError(
            f"--network is wider than {path}, and its new units could never learn, as one of its "
            "last two layers is frozen: make both trainable."
        )
    network.set_weights(weights)


def _with_dead_units(weights: list[np.ndarray], units: int) -> list[np.ndarray]:
    """Pads the last hidden layer with zeros up to `units`. The last two layers must be dense."""
    *earlier, incoming, bias, outgoing, last_bias = weights
    extra, none = (0, units - len(bias)), (0, 0)
    widened = np.pad(incoming, [none, extra]), np.pad(bias, extra), np.pad(outgoing, [extra, none])
    return [*earlier, *widened, last_bias]


def _takes_shape(name: str) -> bool:
    """Whether it is a function of the images' shape and the number of classes."""
    if name.endswith(KERAS_SUFFIXES) or _is_of_hub(name):
        return False
    return bool(inspect.signature(user_code.imported(name, "network")).parameters)


def _is_of_hub(name: str) -> bool:
    return hub.is_name(name) or (files.gfile.isdir(name) and hub.is_folder(name))


def _record_of(name: str) -> dict[str, Any] | None:
    return None if hub.is_name(name) else saving.record_of_model(name)


def _ready_for_training(network: keras.Model) -> None:
    """Thaws a frozen base, which could never become robust. The drop-in is built anew."""
    trained, whole = weight_counts(network)
    if trained < (1 - _FIXED_SHARE) * whole:
        network.trainable = False  # Keras passes the flag down only if it changes.
        network.trainable = True
    for layer in compat.all_layers(network):
        # The search and the drop-in use running statistics, which must keep up with the weights.
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = min(layer.momentum, _SLOWEST_MOMENTUM)


def _users_network(config: TrainConfig, shape: tuple[int, ...], num_classes: int) -> keras.Model:
    name = str(config.network)
    if name.endswith(KERAS_SUFFIXES) or name != config.init_from:
        return _keras_model(name, *(shape, num_classes) * _takes_shape(name))
    if (model := load(name)).network is not None:
        return model.network
    from tf_crobust.models.torch import trainable

    layout = Adapter.fitted(model, config.model_config, np.zeros((2, *shape), np.float32)).layout
    return trainable.as_network(model.module, layout.shape, name)


def _keras_model(name: str, *arguments: Any) -> keras.Model:
    if name.endswith(KERAS_SUFFIXES):
        return keras_files.load_network(name)
    network = user_code.imported(name, "network")(*arguments)
    if not isinstance(network, keras.Model):
        raise UserError(f"{name} must return a Keras model; got {type(network).__name__}.")
    return network
