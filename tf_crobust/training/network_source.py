"""Make the network that a run names: one of ours, a `.keras` file, or a user's function."""

import inspect

import keras
import numpy as np

from tf_crobust import networks, user_code
from tf_crobust.config import WIDE_RESNET
from tf_crobust.errors import UserError, first_line
from tf_crobust.runtime import compat
from tf_crobust.store import files, keras_files, saving
from tf_crobust.threat import ThreatModel


def make_network(
    name: str, image_shape: tuple[int, ...], num_classes: int, dropout: float, threat: ThreatModel
) -> keras.Model:
    """A built float32 network, checked against the data."""
    compat.refuse_other_backend()
    # The interval networks flatten pixels within ε of black or white, which helps only under ℓ∞.
    epsilon = threat.epsilon if threat.norm == "linf" else 0.0
    if name.endswith(".keras"):
        network = keras_files.load_network(name)
    elif user_code.NAME.fullmatch(name):
        network = _call_factory(name, image_shape, num_classes)
    elif size := WIDE_RESNET.fullmatch(name):
        network = networks.wide_resnet(image_shape, num_classes, *map(int, size.groups()))
    elif name == "small_cnn":
        network = networks.small_cnn(image_shape, num_classes, dropout)
    elif name in ("interval_cnn", "wide_interval_cnn"):
        network = getattr(networks, name)(image_shape, num_classes, epsilon)
    elif name == "centred_interval_cnn":
        shift = threat.max_translation
        network = networks.centred_interval_cnn(image_shape, num_classes, epsilon, shift)
    else:
        network = getattr(networks, name)(image_shape, num_classes)
    try:
        shape = tuple(network(np.zeros((1, *image_shape), np.float32)).shape)
    except Exception as error:
        raise UserError(
            f"{name} cannot take images of shape {image_shape} ({first_line(error)}): "
            "see --image_size and --channels."
        ) from error
    if len(shape) != 2 or shape[1] < num_classes:
        raise UserError(
            f"{name} returns {shape[1:]} values, but the data has {num_classes} classes."
        )
    return compat.with_precision(network, "float32")


def keras_file_of(model: str) -> str:
    """The `.keras` file for an `--init_from`, which names that file or a finished run."""
    path = model if model.endswith(".keras") else files.join(model, saving.KERAS_FILE)
    if not files.gfile.exists(path):
        raise UserError(
            f"--init_from needs a .keras file or a finished run, and {path} is missing."
        )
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
