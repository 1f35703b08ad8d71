"""Open a model of any kind: a SavedModel, a Keras file, a run, a Keras model or a function."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_crobust import compat, files, hardware, saving
from tf_crobust.defenses import Defense
from tf_crobust.errors import UserError, first_line


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A model as its author made it.

    Args:
        call: from one batch of its own kind of input to whatever it returns.
        spec: that input, where the model declares it.
        record: the record of the run that made the model, if it is ours.
        network: the Keras model, if its layers are known.
    """

    call: Callable[[Any], Any]
    spec: tf.TensorSpec | None = None
    path: str | None = None
    fingerprint: str | None = None
    record: dict[str, Any] | None = None
    network: keras.Model | None = None

    @property
    def name(self) -> str:
        return self.path or "The model"

    def run_setting(self, name: str) -> Any:
        return (self.record or {}).get("settings", {}).get(name)

    @property
    def training(self) -> dict[str, Any] | None:
        """How the model was trained, with its data known by fingerprint and not by path."""
        record = self.record or {}
        if "started_with" not in record:
            return None
        settings = {name: value for name, value in record["settings"].items() if name != "data"}
        return {
            **settings,
            "precision": record["started_with"]["precision"],
            "data_fingerprint": record["data"]["data_fingerprint"],
            **record.get("trained", {}),
        }

    @property
    def class_names(self) -> list[str] | None:
        return (self.record or {}).get("data", {}).get("class_names")


def load(model: Any, signature: str | None = None, with_layers: bool = False) -> Loaded:
    """`with_layers` takes a run's Keras file in place of its SavedModel."""
    if isinstance(model, Loaded):
        return model
    if isinstance(model, str | os.PathLike):
        in_run = files.join(model, saving.KERAS_FILE)
        is_run = with_layers and files.gfile.exists(in_run)
        return _load_path(in_run if is_run else os.fspath(model), signature)
    if isinstance(model, Defense):
        return dataclasses.replace(_of_keras(model.network), record=model.record())
    if isinstance(model, keras.Model):
        return _of_keras(model)
    if getattr(model, "signatures", None):
        return _of_signature(model, signature, "The model")
    if callable(model):
        return Loaded(model)
    raise UserError(f"model must be a path, a Keras model or a function; got {model!r}.")


def _load_path(path: str, signature: str | None) -> Loaded:
    if not files.gfile.exists(path):
        raise UserError(f"There is no model at {path}: check --model.")
    path = files.absolute(path).removesuffix("/saved_model.pb")
    inner = files.join(path, saving.SAVED_MODEL)
    if path.endswith(".keras"):
        loaded = _of_keras(saving.load_keras(path))
    elif path.lower().endswith((".h5", ".hdf5")):
        loaded = _of_keras(saving.load_hdf5(path))
    elif path.lower().endswith((".tflite", ".lite")):
        raise UserError(
            f"{path} is a TFLite model, which has no gradients to attack: evaluate the SavedModel "
            "or the Keras file that it was converted from."
        )
    elif saving.is_saved_model(path):
        loaded = _load_saved_model(path, signature)
    elif saving.is_saved_model(inner):
        loaded = _load_saved_model(inner, signature)
    elif files.gfile.exists(files.join(path, saving.RUN_RECORD)):
        raise UserError(f"The run in {path} has not finished: resume it, or use `crobust export`.")
    elif served := _served_versions(path):
        return _load_path(files.join(path, max(served, key=int)), signature)
    else:
        raise UserError(f"{path} is not a SavedModel, a Keras file or a run: check --model.")
    return dataclasses.replace(loaded, path=path, record=saving.record_of_model(path))


def _served_versions(path: str) -> list[str]:
    """TensorFlow Serving keeps each version in a numbered folder, and serves the highest."""
    numbered = filter(str.isdecimal, files.names_in(path))
    return [name for name in numbered if saving.is_saved_model(files.join(path, name))]


def _of_keras(network: keras.Model) -> Loaded:
    def call(images: tf.Tensor) -> Any:
        with compat.in_float32(network):
            return network(images, training=False)

    inputs = getattr(network, "inputs", None) or []
    if len(inputs) > 1:
        raise UserError(f"The model has {len(inputs)} inputs; it must take images alone.")
    spec = tf.TensorSpec(inputs[0].shape, inputs[0].dtype) if inputs else None
    weights = network.get_weights()
    return Loaded(call, spec, network=network, fingerprint=f"weights:{files.fingerprint(*weights)}")


def _load_saved_model(path: str, signature: str | None) -> Loaded:
    try:
        restored = tf.saved_model.load(
            path, options=tf.saved_model.LoadOptions(**hardware.io_options())
        )
    except Exception as error:
        raise UserError(
            f"TensorFlow {tf.__version__} cannot load {path}: {first_line(error)}."
        ) from error
    variables = files.join(path, "variables")
    parts = [files.join(path, "saved_model.pb")]
    parts += [files.join(variables, name) for name in files.names_in(variables)]
    digest = files.fingerprint(*(files.fingerprint(files.read_bytes(part)) for part in parts))
    bare = not restored.signatures and callable(restored)
    loaded = Loaded(restored) if bare else _of_signature(restored, signature, path)
    return dataclasses.replace(loaded, fingerprint=f"files:{digest}")


def _of_signature(restored: Any, wanted: str | None, name: str) -> Loaded:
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
