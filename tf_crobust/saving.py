"""Write a network as a SavedModel or a `.keras` file, and read one back."""

import contextlib
import io
import json
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_crobust import compat, files
from tf_crobust.errors import UserError, first_line

SAVED_MODEL = "saved_model"
KERAS_FILE = "model.keras"
RUN_RECORD = "config.json"
# The SavedModel format keeps this folder for other programs' files.
_EXTRAS = "assets.extra"


def export_saved_model(
    network: keras.Model,
    path: files.PathLike,
    image_shape: Sequence[int | None],
    record: dict[str, Any],
) -> None:
    """Writes float32 logits in inference mode, for any batch size, with `record` inside."""
    if (files.gfile.exists(path) and not files.gfile.isdir(path)) or (
        files.names_in(path) and not is_saved_model(path)
    ):
        raise UserError(f"{path} holds something other than a SavedModel: choose another path.")
    images = tf.TensorSpec([None, *image_shape], tf.float32, name="images")
    with compat.in_float32(network), files.staged(path) as local:
        archive = keras.export.ExportArchive()
        archive.track(network)
        archive.add_endpoint("serve", lambda images: network(images, training=False), [images])
        with contextlib.redirect_stdout(io.StringIO()):
            archive.write_out(local)
        os.makedirs(os.path.join(local, _EXTRAS))
        with open(os.path.join(local, _EXTRAS, RUN_RECORD), "w", encoding="utf-8") as file:
            json.dump(record, file, indent=1)


def save_keras(network: keras.Model, path: files.PathLike) -> None:
    with compat.in_float32(network), files.staged(path) as local:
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


def is_saved_model(path: files.PathLike) -> bool:
    return files.gfile.exists(files.join(path, "saved_model.pb"))


def record_of_model(path: files.PathLike) -> dict[str, Any] | None:
    """The record of the run that made a model, if the model is ours."""
    folder, name = os.path.split(os.fspath(path).rstrip("/"))
    places = [files.join(path, _EXTRAS), files.join(path, SAVED_MODEL, _EXTRAS)]
    if name == KERAS_FILE:
        places.append(files.join(folder or ".", SAVED_MODEL, _EXTRAS))
    for place in places:
        if files.gfile.exists(files.join(place, RUN_RECORD)):
            return files.read_json(files.join(place, RUN_RECORD))
    return None
