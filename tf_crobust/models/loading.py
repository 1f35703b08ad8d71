"""Open a model of any kind: by its file, by its name, or as an object of its library."""

import dataclasses
import inspect
import os
import sys
from typing import Any

import keras
import tensorflow as tf

from tf_crobust import user_code
from tf_crobust.errors import UserError, first_line
from tf_crobust.models import hub, shipped
from tf_crobust.models.protocol import Loaded
from tf_crobust.runtime import compat, hardware
from tf_crobust.store import files, keras_files, saving

_PICKLES = (".pt", ".pth", ".pt2", ".pkl", ".ckpt", ".bin", ".pth.tar")
_BUILD = """
    def build():
        network = MyNetwork()
        network.load_state_dict(torch.load({path!r}, weights_only=True))
        return network
"""


def load(
    model: Any,
    signature: str | None = None,
    with_layers: bool = False,
    output_key: str | None = None,
) -> Loaded:
    """Anything that `evaluate` takes.

    Args:
        with_layers: take a run's Keras file in place of its SavedModel.
    """
    if isinstance(model, Loaded):
        return model
    if hub.is_name(model):
        return hub.load(model)
    if isinstance(model, str) and not files.exists(model):
        if model in shipped.names():
            return load_shipped(model)
        if user_code.NAME.fullmatch(model):
            return dataclasses.replace(
                load(_built(model), signature, with_layers, output_key), path=model
            )
    if isinstance(model, str | os.PathLike):
        in_run = files.join(model, saving.KERAS_FILE)
        is_run = with_layers and files.gfile.exists(in_run)
        return _load_path(in_run if is_run else os.fspath(model), signature, output_key)
    if isinstance(model, keras.Model):
        return _of_keras(model)
    torch = sys.modules.get("torch")  # Whoever has a module has imported PyTorch.
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        from tf_crobust.models.torch import backend as torch_backend

        return torch_backend.of_module(model, output_key)
    if getattr(model, "signatures", None):
        return _of_signature(model, signature, "The model")
    if callable(model):
        return Loaded(model)
    raise UserError(
        f"model must be a path, a Keras or PyTorch model, or a function; got {model!r}."
    )


def load_shipped(name: str, fingerprint: str | None = None) -> Loaded:
    """One of the models that come with the package, or the earlier one of that fingerprint."""
    loaded = _of_keras(shipped.load_earlier(fingerprint) or shipped.load(name))
    return dataclasses.replace(loaded, path=name, record=shipped.record(name))


def _built(name: str) -> Any:
    build = user_code.imported(name, "model")
    try:
        inspect.signature(build).bind()
    except (TypeError, ValueError):
        build = None
    if not (inspect.isroutine(build) or inspect.isclass(build)):
        raise UserError(f"{name} must be a function of no arguments that returns a model.")
    return build()


def _load_path(path: str, signature: str | None, output_key: str | None) -> Loaded:
    if not files.gfile.exists(path):
        raise UserError(
            f"There is no model at {path}: check --model. "
            f"The models that ship with tf_crobust are {', '.join(shipped.names())}."
        )
    path = files.absolute(path).removesuffix("/saved_model.pb")
    inner = files.join(path, saving.SAVED_MODEL)
    if path.lower().endswith((".keras", ".h5", ".hdf5")):
        loaded = _of_keras(keras_files.load_whole(path))
    elif path.lower().endswith(".onnx"):
        loaded = _load_onnx(path, output_key)
    elif path.lower().endswith((*_PICKLES, ".safetensors")):
        raise UserError(
            f"{path} is not opened: a PyTorch file can run any code as it loads, or holds weights "
            f"alone. Load it yourself, in a file such as my_model.py,\n{_BUILD.format(path=path)}\n"
            "and give --model=my_model:build."
        )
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
        return _load_path(files.join(path, max(served, key=int)), signature, output_key)
    else:
        raise UserError(
            f"{path} is not a SavedModel, a Keras or ONNX file, or a run: check --model."
        )
    return dataclasses.replace(
        loaded, path=path, record=saving.record_of_model(path) or loaded.record
    )


def _load_onnx(path: str, output_key: str | None) -> Loaded:
    try:
        from tf_crobust.models.onnx import backend as onnx_backend
    except ImportError as error:
        raise UserError(
            'ONNX models need the onnx extra: pip install ".[onnx]" in the checkout.'
        ) from error
    return onnx_backend.of_file(path, output_key)


def _served_versions(path: str) -> list[str]:
    """TensorFlow Serving keeps each version in a numbered folder, and serves the highest."""
    numbered = filter(str.isdecimal, files.names_in(path))
    return [name for name in numbered if saving.is_saved_model(files.join(path, name))]


def _of_keras(network: keras.Model) -> Loaded:
    compat.refuse_other_backend()
    if hasattr(network, "has_threat"):  # A defence, or one that was saved whole.
        return dataclasses.replace(_of_keras(network.network), record=network.record())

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
