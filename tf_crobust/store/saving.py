"""Write a network as a SavedModel or a `.keras` file, and read one back."""

import contextlib
import io
import json
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import h5py
import keras
import tensorflow as tf

from tf_crobust.errors import UserError, first_line
from tf_crobust.runtime import compat, hardware
from tf_crobust.store import files, records
from tf_crobust.store.ownership import OwnedFolder, claim_file

SAVED_MODEL = "saved_model"
KERAS_FILE = "model.keras"
RUN_RECORD = "config.json"
# The SavedModel format keeps this folder for other programs' files.
_EXTRAS = "assets.extra"
_GRAPH = "saved_model.pb"


def export_saved_model(
    network: keras.Model,
    path: files.PathLike,
    image_shape: Sequence[int | None],
    record: dict[str, Any],
) -> None:
    """Writes float32 logits in inference mode, for any batch size, with `record` inside."""
    is_file = files.gfile.exists(path) and not files.gfile.isdir(path)
    is_crowded = files.names_in(path) and not is_saved_model(path) and not _is_ours(path)
    if is_file or is_crowded:
        raise UserError(f"{path} holds something other than a SavedModel: choose another path.")
    images = tf.TensorSpec([None, *image_shape], tf.float32, name="images")
    with compat.in_float32(network), OwnedFolder(path).replacing_together(_GRAPH) as local:
        archive = keras.export.ExportArchive()
        archive.track(network)
        archive.add_endpoint("serve", lambda images: network(images, training=False), [images])
        with contextlib.redirect_stdout(io.StringIO()):
            archive.write_out(local, tf.saved_model.SaveOptions(**hardware.io_options()))
        os.makedirs(os.path.join(local, _EXTRAS))
        with open(os.path.join(local, _EXTRAS, RUN_RECORD), "w", encoding="utf-8") as file:
            json.dump(record, file, indent=1)


def _is_ours(path: files.PathLike) -> bool:
    """Whether the folder is that of an export that was cut short, or a run's place for its own."""
    folder, name = os.path.split(os.fspath(path).rstrip("/"))
    in_run = name == SAVED_MODEL and OwnedFolder(folder).owns(RUN_RECORD)
    return in_run or OwnedFolder(path).owns(_GRAPH)


def save_keras(network: keras.Model, path: files.PathLike) -> None:
    """Writes a float32 `.keras` file."""
    with compat.in_float32(network), files.staged(claim_file(path)) as local:
        network.save(local)


def load_keras(path: files.PathLike) -> keras.Model:
    """Loads a `.keras` file in safe mode, which runs no code from it."""
    content = files.read_bytes(path)
    with tempfile.TemporaryDirectory() as scratch:
        local = os.path.join(scratch, KERAS_FILE)
        with open(local, "wb") as file:
            file.write(content)
        # Keras 2 would hand anything else to its HDF5 loader, which has no safe mode.
        if not content.startswith(b"PK"):
            raise UserError(f"{path} is not a .keras archive: save it again with model.save().")
        try:
            return keras.models.load_model(local, compile=False, safe_mode=True)
        except Exception as error:
            raise UserError(
                f"Keras {keras.__version__} cannot load {path} in safe mode "
                f"({first_line(error)}). Export it as a SavedModel, or build it in a function."
            ) from error


def load_hdf5(path: files.PathLike) -> keras.Model:
    """Loads a whole model from an `.h5` file. One that holds code is refused."""
    with tempfile.TemporaryDirectory() as scratch:
        local = os.path.join(scratch, "model.h5")
        files.gfile.copy(path, local)
        try:
            with h5py.File(local) as content:
                layout = content.attrs.get("model_config")
            if layout is None:
                raise ValueError("it holds weights alone")
            json.loads(layout, object_hook=_refuse_code)
            return keras.models.load_model(local, compile=False)
        except Exception as error:
            raise UserError(
                f"Keras {keras.__version__} cannot load {path} ({first_line(error)}). "
                "Build the model in your own code, and export it as a SavedModel."
            ) from error


def _refuse_code(entry: dict[str, Any]) -> dict[str, Any]:
    """Keras 2 has no safe mode for HDF5."""
    kind, module = entry.get("class_name"), str(entry.get("module") or "keras")
    if kind in ("Lambda", "__lambda__", "TFOpLambda") or module.split(".")[0] != "keras":
        raise ValueError(f"its {kind} would run code from the file")
    return entry


def is_saved_model(path: files.PathLike) -> bool:
    """Whether the folder holds a SavedModel."""
    return files.gfile.exists(files.join(path, _GRAPH))


def record_of_model(path: files.PathLike) -> dict[str, Any] | None:
    """The record of the run that made a model, if the model is ours."""
    folder, name = os.path.split(os.fspath(path).rstrip("/"))
    places = [files.join(path, _EXTRAS), files.join(path, SAVED_MODEL, _EXTRAS)]
    if name == KERAS_FILE:
        places.append(files.join(folder or ".", SAVED_MODEL, _EXTRAS))
    for place in places:
        if files.gfile.exists(files.join(place, RUN_RECORD)):
            return records.read(files.join(place, RUN_RECORD))
    return None
