"""Open a Keras model, a SavedModel, or a run, which holds one of each."""

import contextlib
import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tf_crobust.errors import UserError, first_line
from tf_crobust.models.keras import keras_2, keras_files
from tf_crobust.models.protocol import Loaded
from tf_crobust.runtime import compat, hardware
from tf_crobust.store import files, saving


def of_network(network: Any) -> Loaded:
    """A model of Keras or of `tf_keras`. The latter runs as it is if Keras 3 cannot rebuild it."""
    compat.refuse_other_backend()
    if hasattr(network, "has_threat"):  # A defence, or one that was saved whole.
        return dataclasses.replace(of_network(network.network), record=network.record())
    inputs = getattr(network, "inputs", None) or []
    if len(inputs) > 1:
        raise UserError(f"The model has {len(inputs)} inputs; it must take images alone.")
    spec = tf.TensorSpec(inputs[0].shape, inputs[0].dtype) if inputs else None
    twin, cause = None, None
    try:
        network = twin = (
            network if isinstance(network, keras.Model) else keras_2.in_keras_3(network)
        )
    except UserError as error:
        cause = str(error)

    def call(images: tf.Tensor) -> Any:
        with compat.in_float32(twin) if twin else contextlib.nullcontext():
            return network(images, training=False)

    fingerprint = f"weights:{files.fingerprint(*network.get_weights())}"
    return Loaded(call, spec, fingerprint=fingerprint, network=twin, why_no_network=cause)


def of_run(folder: str) -> Loaded:
    """A run's Keras file, whose layers proofs and training need. It is known by its SavedModel."""
    exported, path = files.join(folder, saving.SAVED_MODEL), files.join(folder, saving.KERAS_FILE)
    network = keras_files.load_network(path)
    try:
        stored = tf.compat.v1.train.NewCheckpointReader(f"{exported}/variables/variables")
        names = [name for name in stored.get_variable_to_shape_map() if name.endswith("VALUE")]
        digests = {files.fingerprint(stored.get_tensor(name)) for name in names}
    except (tf.errors.OpError, ValueError) as error:
        raise UserError(f"{exported} is damaged: {first_line(error)}.") from error
    if not digests >= set(map(files.fingerprint, network.get_weights())):
        raise UserError(f"{path} was replaced, as it has other weights than {exported}.")
    loaded, record = of_network(network), saving.record_of_model(folder)
    if shape := (record or {}).get("data", {}).get("image_shape"):  # A wrapped network has none.
        loaded = dataclasses.replace(loaded, spec=tf.TensorSpec([None, *shape]))
    return dataclasses.replace(loaded, path=folder, fingerprint=_digest(exported), record=record)


def of_saved_model(path: str, signature: str | None) -> Loaded:
    """A SavedModel's folder."""
    try:
        restored = tf.saved_model.load(
            path, options=tf.saved_model.LoadOptions(**hardware.io_options())
        )
    except Exception as error:
        raise UserError(
            f"TensorFlow {tf.__version__} cannot load {path}: {first_line(error)}."
        ) from error
    bare = not restored.signatures and callable(restored)
    loaded = Loaded(restored) if bare else of_signature(restored, signature, path)
    return dataclasses.replace(loaded, fingerprint=_digest(path))


def _digest(saved_model: str) -> str:
    variables = files.join(saved_model, "variables")
    parts = [files.join(saved_model, "saved_model.pb")]
    parts += [files.join(variables, name) for name in files.names_in(variables)]
    return f"files:{files.fingerprint(*(files.fingerprint(files.read_bytes(p)) for p in parts))}"


def of_signature(restored: Any, wanted: str | None, name: str) -> Loaded:
    """One signature of a SavedModel that is in memory."""
    known = list(restored.signatures)
    key = wanted or (known[0] if len(known) == 1 else "serving_default")
    if key not in known:
        choices = ", ".join(known) or "none, so export it again with one"
        raise UserError(f"Choose a signature of {name} with --signature; it has {choices}.")
    inputs = restored.signatures[key].structured_input_signature[1]
    if len(inputs) != 1:
        raise UserError(f"{key} of {name} has {len(inputs)} inputs; it must take images alone.")
    [(argument, spec)] = inputs.items()
    # Going through `restored` keeps its variables alive.
    return Loaded(lambda images: restored.signatures[key](**{argument: images}), spec)
