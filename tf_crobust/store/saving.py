"""Write a network as a SavedModel or a `.keras` file, and find the record of its run."""

import base64
import contextlib
import io
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_crobust.errors import UserError
from tf_crobust.runtime import compat, hardware
from tf_crobust.store import files, records
from tf_crobust.store.ownership import OwnedFolder, claim_file

SAVED_MODEL = "saved_model"
KERAS_FILE = "model.keras"
DROP_IN_FILE, TORCH_DROP_IN_FILE = "drop_in.keras", "drop_in.safetensors"
# The extra of a PyTorch drop-in that names the model whose weights it holds.
BASE_MODEL = "base_model"
RUN_RECORD = "config.json"
# The SavedModel format keeps this folder for other programs' files.
_EXTRAS = "assets.extra"
_METADATA = "tf_crobust/1/"  # With the version of the format.
_GRAPH = "saved_model.pb"


def export_saved_model(
    network: keras.Model,
    path: files.PathLike,
    image_shape: Sequence[int | None],
    record: dict[str, Any],
    extras: Mapping[str, bytes] | None = None,
) -> None:
    """Writes float32 logits in inference mode, for any batch size, with the record and extras."""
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
        contents = {RUN_RECORD: json.dumps(record, indent=1).encode(), **(extras or {})}
        for name, content in contents.items():
            Path(local, _EXTRAS, name).write_bytes(content)


def copy_saved_model(source: files.PathLike, path: files.PathLike) -> None:
    """Copies a SavedModel that we wrote, without loading it."""
    with OwnedFolder(path).replacing_together(_GRAPH) as local:
        for folder in ("", "variables", "assets", _EXTRAS):
            for name in files.names_in(files.join(source, folder)):
                if not files.gfile.isdir(file := files.join(source, folder, name)):
                    os.makedirs(os.path.join(local, folder), exist_ok=True)
                    files.gfile.copy(file, os.path.join(local, folder, name))


def _is_ours(path: files.PathLike) -> bool:
    """Whether the folder holds an interrupted export of ours, or is a run's `saved_model`."""
    folder, name = os.path.split(os.fspath(path).rstrip("/"))
    in_run = name == SAVED_MODEL and OwnedFolder(folder).owns(RUN_RECORD)
    return in_run or OwnedFolder(path).owns(_GRAPH)


def save_keras(network: keras.Model, path: files.PathLike, extras: Mapping[str, bytes]) -> None:
    """Writes a `.keras` file. Keras passes over the `extras`, which are further files in it."""
    with files.staged(claim_file(path)) as local:
        network.save(local)
        with zipfile.ZipFile(local, "a") as archive:
            for name, content in extras.items():
                archive.writestr(f"{_EXTRAS}/{name}", content)


def as_metadata(extras: Mapping[str, bytes]) -> dict[str, str]:
    """The extras, as a `.safetensors` file can hold them."""
    return {f"{_METADATA}{name}": base64.b64encode(data).decode() for name, data in extras.items()}


def read_extra(path: files.PathLike, name: str) -> bytes | None:
    """One of the extras of a model's file, a SavedModel or a run, if it has that one."""
    if os.fspath(path).endswith(".safetensors") and files.gfile.exists(path):
        content = files.read_bytes(path)
        with contextlib.suppress(ValueError, LookupError, TypeError):  # It is not one of ours.
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            return base64.b64decode(header["__metadata__"][f"{_METADATA}{name}"])
    if os.fspath(path).lower().endswith(".keras") and files.gfile.exists(path):
        if not zipfile.is_zipfile(buffer := io.BytesIO(files.read_bytes(path))):
            return None  # Before 2.13, Keras wrote HDF5 under this name.
        with zipfile.ZipFile(buffer) as archive:
            member = f"{_EXTRAS}/{name}"
            return archive.read(member) if member in archive.namelist() else None
    places = [(_EXTRAS, name), (SAVED_MODEL, _EXTRAS, name)] if files.gfile.isdir(path) else []
    found = [files.join(path, *place) for place in places if files.exists(path, *place)]
    return files.read_bytes(found[0]) if found else None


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
