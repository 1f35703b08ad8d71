"""Write a network as a SavedModel or a `.keras` file, and find the record of its run."""

import contextlib
import io
import json
import os
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_crobust.errors import UserError
from tf_crobust.runtime import compat, hardware
from tf_crobust.store import files, records
from tf_crobust.store.ownership import OwnedFolder, claim_file

SAVED_MODEL = "saved_model"
KERAS_FILE = "model.keras"
DROP_IN_FILE = "drop_in.keras"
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
    """Whether the folder holds an interrupted export of ours, or is a run's `saved_model`."""
    folder, name = os.path.split(os.fspath(path).rstrip("/"))
    in_run = name == SAVED_MODEL and OwnedFolder(folder).owns(RUN_RECORD)
    return in_run or OwnedFolder(path).owns(_GRAPH)


def save_keras(network: keras.Model, path: files.PathLike) -> None:
    """Writes a float32 `.keras` file."""
    with compat.in_float32(network), files.staged(claim_file(path)) as local:
        network.save(local)


def is_saved_model(path: files.PathLike) -> bool:
    """Whether the folder holds a SavedModel."""
    return files.exists(path, _GRAPH)


def record_of_model(path: files.PathLike) -> dict[str, Any] | None:
    """The record of the run that made a model, if the model is ours."""
    folder, name = os.path.split(os.fspath(path).rstrip("/"))
    places = [files.join(path, _EXTRAS), files.join(path, SAVED_MODEL, _EXTRAS)]
    if name == KERAS_FILE:
        places.append(files.join(folder or ".", SAVED_MODEL, _EXTRAS))
    for place in places:
        if files.exists(place, RUN_RECORD):
            return records.read(files.join(place, RUN_RECORD))
    return None
