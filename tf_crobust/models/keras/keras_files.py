"""Read `.keras` and `.h5` files, without running any code that they hold."""

import importlib
import json
import os
import zipfile
from typing import Any

import h5py
import keras
import tensorflow as tf

from tf_crobust.errors import UserError, first_line
from tf_crobust.models.keras import keras_2
from tf_crobust.networks import CentredWindow, Logits
from tf_crobust.runtime import compat
from tf_crobust.store import files

Layout = dict[str, Any]
# These load a SavedModel or a pickle, or hold a function's code.
_RUNNING_CODE = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper")
_OTHER_STOCK = (
    "builtins.function",
    *(f"{k.__module__}.{k.__name__}" for k in (CentredWindow, Logits)),
)
# Keras 3 writes the ops of `preprocess_input` into an `.h5` file, but looks for them among layers.
_OPS = ("Add", "Subtract", "Multiply", "TrueDivide", "GetItem", "Stack")
_ELLIPSIS = json.dumps({"class_name": "__ellipsis__", "config": {}})  # It also decodes this twice.


class _SavedDefense(keras.Model):
    """Any defence that was saved whole, as by `ModelCheckpoint`. It only holds the network."""

    has_threat = True

    @classmethod
    def from_config(cls, config: Layout) -> "_SavedDefense":
        defense = cls()
        defense.network = keras.saving.deserialize_keras_object(config["network"])
        defense.stored_threat = json.dumps(config["threat"])
        return defense

    def call(self, images: Any, training: bool = False) -> Any:
        return self.network(images, training=training)

    def record(self) -> dict[str, Any]:
        return {"format": 1, "settings": {"threat": json.loads(self.stored_threat)}}


def load_network(path: files.PathLike) -> keras.Model:
    """The network in a file, for today's Keras, and without any defence around it."""
    model = load_whole(path)
    if isinstance(model, _SavedDefense):
        return model.network
    return model if isinstance(model, keras.Model) else keras_2.in_keras_3(model)


def load_whole(path: files.PathLike) -> Any:
    """The model in a file. Beside Keras 3, `tf_keras` opens one that Keras 2 wrote."""
    compat.refuse_other_backend()
    content = files.read_bytes(path)
    is_archive = content.startswith(b"PK")  # Before 2.13, Keras wrote HDF5 under either name.
    with files.scratch_folder() as scratch:
        local = os.path.join(scratch, "model.keras" if is_archive else "model.h5")
        with open(local, "wb") as file:
            file.write(content)
        if not (is_archive or h5py.is_hdf5(local)):
            raise UserError(f"{path} is not a .keras archive or an HDF5 file: save it again.")
        try:
            return _load(local, *(_read_archive if is_archive else _read_hdf5)(local))
        except UserError as error:
            raise UserError(f"Keras {keras.__version__} cannot open {path}: {error}.") from error
        except Exception as error:
            is_lambda = "`Lambda` layer whose" in str(error)  # Keras's own advice does not apply.
            cause = "its Lambda would run code from the file" if is_lambda else first_line(error)
            raise UserError(
                f"Cannot open {path}: {cause}. If you trust it, load it in a function "
                "of your own, and give that as module:function in place of the file."
            ) from error


def holds_only_stock_layers(path: files.PathLike) -> bool:
    """Whether a `.keras` file names no code but Keras's and ours, and no other file."""
    with files.gfile.GFile(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                json.loads(archive.read("config.json"), object_hook=_refuse_code)
        except (zipfile.BadZipFile, KeyError, ValueError):
            return False
    return True


def _read_archive(path: str) -> tuple[Layout, str]:
    """The layers, and the version of Keras that wrote them."""
    with zipfile.ZipFile(path) as archive:
        layout, about = (json.loads(archive.read(f"{n}.json")) for n in ("config", "metadata"))
    return layout | {"compile_config": None}, about["keras_version"]


def _read_hdf5(path: str) -> tuple[Layout, str]:
    """The same. It also marks the ops in our copy of the file, as some share a layer's name."""
    with h5py.File(path, "r+") as content:
        if (stored := content.attrs.get("model_config")) is None:
            raise ValueError("it holds weights alone")
        layout = json.loads(stored, object_hook=_refuse_code)
        version = tf.compat.as_text(content.attrs.get("keras_version", "2"))
        for entry in _objects(layout) if version >= "3" else ():
            if entry["class_name"] in _OPS and "trainable" not in entry["config"]:
                entry["class_name"] = f"op>{entry['class_name']}"
        content.attrs["model_config"] = json.dumps(layout).replace(_ELLIPSIS, '"op>..."')
    return layout, version


def _load(path: str, layout: Layout, version: str) -> Any:
    name = layout.get("registered_name", layout["class_name"])
    is_defense = name and "network" in layout["config"] and "threat" in layout["config"]
    stand_ins: Any = dict.fromkeys(
        (name, layout["class_name"]) if is_defense else (), _SavedDefense
    )
    library = keras
    if version < "3":
        objects = _objects(layout["config"] if is_defense else layout)
        unregistered = [entry for entry in objects if not _is_registered(entry)]
        # Classes that this process has registered belong to the Keras that it runs.
        if compat.KERAS_3 and len(unregistered) == len(objects):
            library = importlib.import_module("tf_keras")
        for entry in unregistered:
            keras_2.refuse_code(entry, library)
    elif compat.KERAS_3:
        stand_ins |= {f"op>{op}": getattr(keras.src.ops.numpy, op) for op in _OPS} | {"op>...": ...}
    else:
        raise UserError(f"Keras {version} wrote it, so export it there as a SavedModel")
    with library.utils.custom_object_scope(stand_ins):
        return library.models.load_model(path, compile=False, safe_mode=True)


def _objects(part: Any) -> list[Layout]:
    """Every entry of a layout that names a class or a function."""
    if isinstance(part, dict):
        return [part] * ("class_name" in part) + _objects(list(part.values()))
    return [entry for inner in part for entry in _objects(inner)] if isinstance(part, list) else []


def _is_registered(entry: Layout) -> bool:
    kind = entry["class_name"]
    name = entry["config"] if kind == "function" else entry.get("registered_name", kind)
    found = keras.saving.get_registered_object(name)
    return bool(found) and kind in ("function", name, found.__name__)


def _refuse_code(entry: Layout) -> Layout:
    kind, module = entry.get("class_name"), str(entry.get("module") or "keras")
    is_keras = module.split(".")[0] in ("keras", "tf_keras")
    if kind in _RUNNING_CODE or not (is_keras or f"{module}.{kind}" in _OTHER_STOCK):
        raise ValueError(f"its {kind} would run code from the file")
    return entry
