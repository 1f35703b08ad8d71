"""Open a model of any kind: by its file, by its name, or as an object of its library."""

import contextlib
import dataclasses
import inspect
import os
import re
import sys
from typing import Any

import keras

from tf_crobust import user_code
from tf_crobust.config import KERAS_SUFFIXES
from tf_crobust.data.text_files import read_text
from tf_crobust.errors import UserError
from tf_crobust.models import hub, shipped
from tf_crobust.models.keras import backend as keras_backend
from tf_crobust.models.keras import keras_files
from tf_crobust.models.protocol import Loaded
from tf_crobust.store import files, saving

_PICKLES = (".pt", ".pth", ".pt2", ".pkl", ".ckpt", ".bin", ".pth.tar")
_BUILD = """
    def build():
        network = MyNetwork()
        network.load_state_dict(torch.load({path!r}, weights_only=True))
        return network
"""


def load(model: Any, signature: str | None = None, output_key: str | None = None) -> Loaded:
    """Anything that `evaluate` takes."""
    if isinstance(model, Loaded):
        return model
    if hub.is_name(model):
        return hub.load(model)
    if isinstance(model, str) and not files.exists(model):
        if model in shipped.names():
            return load_shipped(model)
        if user_code.NAME.fullmatch(model):
            return dataclasses.replace(load(_built(model), signature, output_key), path=model)
    if isinstance(model, str | os.PathLike):
        return _load_path(os.fspath(model), signature, output_key)
    if isinstance(model, keras.Model | sys.modules.get("tf_keras", keras).Model):
        return keras_backend.of_network(model)
    torch = sys.modules.get("torch")  # Whoever has a module has imported PyTorch.
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        from tf_crobust.models.torch import backend as torch_backend

        return torch_backend.of_module(model, output_key)
    if getattr(model, "signatures", None):
        return keras_backend.of_signature(model, signature, "The model")
    if callable(model):
        return Loaded(model)
    raise UserError(
        f"model must be a path, a Keras or PyTorch model, or a function; got {model!r}."
    )


def load_shipped(name: str, fingerprint: str | None = None) -> Loaded:
    """One of the models that come with the package, or the earlier one of that fingerprint."""
    file = shipped.file_of(name, fingerprint)
    loaded = keras_backend.of_network(keras_files.load_network(file))
    return dataclasses.replace(loaded, path=name, file=file, record=shipped.record(name))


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
    if path.lower().endswith(KERAS_SUFFIXES):
        loaded = keras_backend.of_network(keras_files.load_whole(path))
    elif path.lower().endswith(".onnx"):
        loaded = _load_onnx(path, output_key)
    elif hardened := _hardened_module(path):
        return hardened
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
        loaded = keras_backend.of_saved_model(path, signature)
    elif saving.is_saved_model(files.join(path, saving.SAVED_MODEL)):
        loaded = _load_run(path, signature)
    elif hub.is_folder(path):
        return hub.load(path)
    elif files.gfile.exists(files.join(path, saving.RUN_RECORD)):
        raise UserError(f"The run in {path} has not finished: resume it, or use `crobust export`.")
    elif served := [n for n in files.names_in(path) if _is_served(path, n)]:
        return _load_path(files.join(path, max(served, key=int)), signature, output_key)
    else:
        raise UserError(
            f"{path} is not a SavedModel, a Keras or ONNX file, or a run: check --model."
        )
    record = saving.record_of_model(path) or loaded.record
    names = record.get("data", {}).get("class_names") if record else _listed_classes(path)
    return dataclasses.replace(loaded, path=path, record=record, class_names=names)


def _hardened_module(path: str) -> Loaded | None:
    """The model in a PyTorch drop-in, or in its run, if the path is one of those."""
    file = files.join(path, saving.TORCH_DROP_IN_FILE) if files.gfile.isdir(path) else path
    is_weights = file.endswith(".safetensors") and files.gfile.exists(file)
    if not (is_weights and (base := saving.read_extra(file, saving.BASE_MODEL))):
        return None
    from tf_crobust.models.torch import drop_in

    if not (hub.is_name(name := base.decode()) or hub.is_folder(name)):
        raise UserError(
            f"{file} holds weights for the module of {name}, whose code we do not run unasked. "
            f"In a file such as hardened.py, build that module, call\n\n    module.load_state_dict("
            f"safetensors.torch.load_file({file!r}))\n\nand give --model=hardened:build."
        )
    return dataclasses.replace(hub.load(name, drop_in.read(file)), path=file)


def _load_run(path: str, signature: str | None) -> Loaded:
    """Its SavedModel serves where its Keras file holds code, or is of another Keras."""
    with contextlib.suppress(UserError):
        return keras_backend.of_run(path)
    return keras_backend.of_saved_model(files.join(path, saving.SAVED_MODEL), signature)


def _load_onnx(path: str, output_key: str | None) -> Loaded:
    try:
        from tf_crobust.models.onnx import backend as onnx_backend
    except ImportError as error:
        raise UserError(
            'ONNX models need the onnx extra: pip install ".[onnx]" in the checkout.'
        ) from error
    return onnx_backend.of_file(path, output_key)


def _is_served(folder: str, name: str) -> bool:
    """TensorFlow Serving keeps each version in a numbered folder, and serves the highest."""
    return name.isdecimal() and saving.is_saved_model(files.join(folder, name))


def _listed_classes(path: str) -> list[str] | None:
    """Teachable Machine puts a `labels.txt` beside its model, with lines such as "0 Class name"."""
    listing = files.join(os.path.dirname(path), "labels.txt")
    text = read_text(listing).strip() if files.gfile.exists(listing) else ""
    if not re.match(r"0[ \t]+\S", text):  # Other lists by that name are often a data set's.
        return None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    for number, line in enumerate(lines):
        if not re.match(rf"{number}\s", line):
            raise UserError(f"{listing} has {line!r} where {number} and a name are due: mend that.")
    return [line.split(maxsplit=1)[1] for line in lines]
