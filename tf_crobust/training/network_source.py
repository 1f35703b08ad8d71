"""Make the network that a run names: one of ours, a `.keras` file, or a user's function."""

import inspect
import os

import keras
import numpy as np

from tf_crobust import networks, user_code
from tf_crobust.config import KERAS_SUFFIXES, WIDE_RESNET, TrainConfig
from tf_crobust.defenses import named
from tf_crobust.defenses.adapting import adapted
from tf_crobust.errors import UserError
from tf_crobust.models.keras import keras_files
from tf_crobust.runtime import compat
from tf_crobust.store import files, saving
from tf_crobust.training import recipes


def make_network(
    config: TrainConfig, image_shape: tuple[int, ...], num_classes: int, trained: bool = False
) -> keras.Model:
    """A built float32 network from pixels to logits, checked against the data.

    Args:
        trained: give it the weights of `init_from`.
    """
    network = _bare_network(config, image_shape, num_classes)
    if trained and config.init_from and keras_file_of(config.init_from) != config.network:
        copy_weights(keras_file_of(config.init_from), network, named(config.defense).revives_units)
    network = adapted(network, config.model_config, image_shape)
    if (count := network(np.zeros((1, *image_shape), np.float32)).shape[1]) < num_classes:
        raise UserError(
            f"{config.network} returns {count} scores, but the data has {num_classes} classes."
        )
    return compat.with_precision(network, "float32")


def drop_in(config: TrainConfig, network: keras.Model) -> keras.Model | None:
    """The user's own model that the run began from, if any, with the weights of this network."""
    if (path := users_file(config)) is None:
        return None
    original = keras_files.load_network(path)
    # The layers that convert pixels come first.
    original.set_weights(network.get_weights()[-len(original.weights) :])
    return original


def users_file(config: TrainConfig) -> str | None:
    """The Keras file of that model."""
    path = str(config.network)
    if not path.endswith(KERAS_SUFFIXES):
        return None
    if not saving.record_of_model(path):
        return path
    earlier = files.join(os.path.dirname(path), saving.DROP_IN_FILE)
    return earlier if files.gfile.exists(earlier) else None


def _bare_network(
    config: TrainConfig, image_shape: tuple[int, ...], num_classes: int
) -> keras.Model:
    compat.refuse_other_backend()
    name, threat = str(config.network), config.threat
    # The interval networks flatten pixels within ε of black or white, which helps only under ℓ∞.
    epsilon = threat.epsilon if threat.norm == "linf" else 0.0
    if name.endswith(KERAS_SUFFIXES):
        network = keras_files.load_network(name)
    elif user_code.NAME.fullmatch(name):
        network = _call_factory(name, image_shape, num_classes)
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


def keras_file_of(model: str) -> str:
    """The `.keras` file for an `--init_from`, which names that file or a finished run."""
    path = model if model.endswith(KERAS_SUFFIXES) else files.join(model, saving.KERAS_FILE)
    if not files.gfile.exists(path):
        raise UserError(f"--init_from needs a Keras file or a finished run, and {path} is missing.")
    return path


def copy_weights(path: str, network: keras.Model, may_widen: bool) -> None:
    """Starts a network from a `.keras` file. With `may_widen`, its extra units start dead."""
    weights, wanted = keras_files.load_network(path).get_weights(), network.get_weights()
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


def _call_factory(name: str, image_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    factory = user_code.imported(name, "network")
    network = (
        factory(image_shape, num_classes) if inspect.signature(factory).parameters else factory()
    )
    if not isinstance(network, keras.Model):
        raise UserError(f"{name} must return a Keras model; got {type(network).__name__}.")
    return network
