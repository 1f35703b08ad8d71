"""Read `.keras` and `.h5` files, without running any code that they hold."""

import json
import os
import zipfile
from typing import Any

import h5py
import keras

from tf_crobust.errors import UserError, first_line
from tf_crobust.networks import CentredWindow, Logits
from tf_crobust.runtime import compat
from tf_crobust.store import files

Layout = dict[str, Any]
# These load a SavedModel or a pickle, or call a function by its name.
_RUNNING_CODE = ("Lambda", "__lambda__", "TFOpLambda", "TFSMLayer", "TorchModuleWrapper")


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
    """The network in a file, without any defence around it."""
    model = load_whole(path)
    return model.network if isinstance(model, _SavedDefense) else model


def load_whole(path: files.PathLike) -> keras.Model:
    """The model in a file. A `.keras` file is loaded in safe mode."""
    compat.refuse_other_backend()
    is_archive = os.fspath(path).lower().endswith(".keras")
    content = files.read_bytes(path)
    # Keras 2 would hand anything else to its HDF5 loader, which has no safe mode.
    if is_archive and not content.startswith(b"PK"):
        raise UserError(f"{path} is not a .keras archive: save it again with model.save().")
    with files.scratch_folder() as scratch:
        local = os.path.join(scratch, "model.keras" if is_archive else "model.h5")
        with open(local, "wb") as file:
            file.write(content)
        try:
            layout = _layout_of_archive(local) if is_archive else _updated_hdf5(local)
            is_defense = {"network", "threat"} <= set(layout["config"])
            names = {layout["class_name"], layout.get("registered_name") or layout["class_name"]}
            stand_ins = dict.fromkeys(names if is_defense else (), _SavedDefense)
            return keras.models.load_model(local, stand_ins, compile=False, safe_mode=True)
        except Exception as error:
            raise UserError(
                f"Keras {keras.__version__} cannot load {path} in safe mode "
                f"({first_line(error)}). Export it as a SavedModel, or build it in a function."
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


def _layout_of_archive(path: str) -> Layout:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("config.json"))


def _updated_hdf5(path: str) -> Layout:
    """Brings our copy of the file to the form that today's Keras reads."""
    with h5py.File(path, "r+") as content:
        if (stored := content.attrs.get("model_config")) is None:
            raise ValueError("it holds weights alone")
        layout = json.loads(stored, object_hook=lambda entry: _updated(_refuse_code(entry)))
        content.attrs["model_config"] = json.dumps(layout)
    return layout


def _refuse_code(entry: Layout) -> Layout:
    kind, module = entry.get("class_name"), str(entry.get("module") or "keras")
    is_keras = module.split(".")[0] == "keras" or (module, kind) == ("builtins", "function")
    is_ours = (module, kind) in [
        (ours.__module__, ours.__name__) for ours in (CentredWindow, Logits)
    ]
    if kind in _RUNNING_CODE or not (is_keras or is_ours):
        raise ValueError(f"its {kind} would run code from the file")
    return entry


def _updated(entry: Layout) -> Layout:
    """One object of a layout from Keras 2.2 or later, with what Keras has since dropped."""
    kind, config = entry.get("class_name"), entry.get("config")
    if kind == "Sequential":
        config = entry["config"] = config if isinstance(config, dict) else {"layers": config}
        first = config["layers"][0]
        shape = first["config"].get("batch_input_shape") or config.get("build_input_shape")
        if first["class_name"] != "InputLayer" and shape:
            settings = {"batch_input_shape": shape, "dtype": "float32", "name": "crobust_input"}
            config["layers"].insert(0, {"class_name": "InputLayer", "config": settings})
    for name, part in entry.items():
        if name.endswith("_initializer") and isinstance(part, dict):
            part.get("config", {}).pop("dtype", None)
    if kind in ("DepthwiseConv2D", "SeparableConv2D", "Conv2DTranspose") and config:
        unused = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
        for name in ("groups", *(() if kind == "Conv2DTranspose" else unused)):
            config.pop(name, None)
    return entry
