"""Open the model and the examples that stored results name. The record may be a stranger's."""

import dataclasses
import json
import os
import re
from typing import Any

import numpy as np

from tf_crobust.config import DataConfig, HeldData, ModelConfig
from tf_crobust.data import classes, held
from tf_crobust.data.pictures import WHITE_OF_16_BITS
from tf_crobust.data.sources import open_split
from tf_crobust.errors import UserError
from tf_crobust.models import hub, shipped
from tf_crobust.models.keras import backend as keras_backend
from tf_crobust.models.keras import keras_files
from tf_crobust.models.loading import load, load_shipped
from tf_crobust.models.protocol import Loaded
from tf_crobust.results import Results
from tf_crobust.store import files, records, saving
from tf_crobust.threat import ThreatModel


def read_model(found: Results) -> Loaded:
    """A shipped model, an ONNX file, or the stock Keras layers of a `.keras` file or a run.

    These are data alone. Anything else is a program, which the user must name.
    """
    path = found.settings["model"]
    if not path:
        raise UserError("These results do not say where the model is: give --model.")
    if path in shipped.names():
        return load_shipped(path, str(found.fingerprints["model_fingerprint"]))
    if hub.is_name(path):
        raise UserError(f"A stored record starts no download: name {path} again with --model.")
    file, run = path, None
    if files.gfile.isdir(path):
        run = os.path.dirname(path) if os.path.basename(path) == saving.SAVED_MODEL else path
        file = files.join(run, saving.KERAS_FILE)
    elif not files.gfile.exists(path) and ":" not in os.path.basename(path):
        raise UserError(f"There is no model at {path}: say where it is with --model.")
    is_file = files.gfile.exists(file) and not files.gfile.isdir(file)
    is_keras = is_file and file.endswith(".keras") and keras_files.holds_only_stock_layers(file)
    if not (is_keras or (is_file and file.lower().endswith(".onnx"))):
        raise UserError(
            f"The model, {path}, is a program, and code that a stored record names is never run. "
            "If you trust it, name it again with --model."
        )
    try:
        return (
            keras_backend.of_run(run)
            if run
            else load(file, output_key=found.settings["output_key"])
        )
    except UserError as error:
        raise UserError(f"{error} If you trust {path}, name it again with --model.") from error


def read_examples(found: Results, dataset: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The images and labels that the results are of, from `dataset` if they have moved."""
    data = found.settings["data"] or {"source": {}, "split": "test", "held_out": None}
    fields = {**data["source"], **({"dataset": dataset} if dataset else {})}
    if not fields:
        raise UserError("These results do not say where the examples are: give --dataset.")
    # Earlier releases had no such setting, and took dark pictures as they were.
    config = records.build(DataConfig, {"white_level": WHITE_OF_16_BITS, **fields})
    if not dataset and _imports_code(config):
        raise UserError(
            f"To read {config.dataset}, TFDS could import code that a stored record names. If you "
            "trust it, name it again with --dataset."
        )
    names, split = data.get("class_names", found.class_names), data["split"]
    source = open_split(config, split, found.threat.background)
    if source.has_labels and (written := classes.as_recorded(source.class_names, names)):
        source.renumber(written)
    if data.get("indices") is not None:
        images, labels = source.chosen(split, np.array(data["indices"]), data["held_out"])
    else:
        images, labels = source.first(split, found.num_examples, data["held_out"])
    return images, labels if source.has_labels else None


def given_examples(
    found: Results, dataset: str, config: ModelConfig
) -> tuple[np.ndarray, np.ndarray | None]:
    """As `read_examples`, from what was handed to `verify` as it was to the evaluation."""
    if not isinstance(dataset, HeldData):
        return read_examples(found, dataset)
    given = held.read(dataset, config)
    if given.labels is None and not found.settings["own_answers"]:
        raise UserError("Give the images' labels, or a data set of (image, label).")
    origin = ((found.settings["data"] or {}).get("source") or {}).get("dataset", "")
    is_chosen_from = HeldData.NAME.fullmatch(origin)
    return read_examples(found, dataset) if is_chosen_from else (given.images, given.labels)


def _imports_code(config: DataConfig) -> bool:
    """TFDS imports the builder of a `namespace:name`, and the classes that a built set lists."""
    if files.gfile.exists(config.dataset):
        listings = [files.join(config.dataset, "features.json")]
    elif re.match(r"[\w-]{2,}:[^\d/\\]", config.dataset):
        return True
    else:
        name = re.split("[/:]", config.dataset)[0]
        folders = files.gfile.walk(files.join(config.data_dir, name)) if config.data_dir else ()
        listings = [files.join(folder, "features.json") for folder, *_ in folders]
    classes: list[str] = []
    for listing in filter(files.gfile.exists, listings):
        json.loads(
            files.read_bytes(listing),
            object_hook=lambda entry: classes.extend(
                str(entry[key])
                for key in ("pythonClassName", "python_class_name", "type")
                if key in entry
            ),
        )
    return any(not name.startswith("tensorflow_datasets.") for name in classes if "." in name)


def threat_of(found: Results, transforms: Any) -> ThreatModel:
    """The stored threat, with the user's own transforms as they were named again."""
    stored = found.threat
    threat = dataclasses.replace(stored, transforms=transforms or stored.transforms)
    theirs, ours = (
        [entry | {"code": None} for entry in side.record().get("transforms", ())]
        for side in (stored, threat)
    )
    if theirs != ours or stored.space.names != threat.space.names:
        had = "; ".join(f"{t['class']} with {t['limits'] | t['settings']}" for t in theirs)
        raise UserError(f"--transforms must be those that were evaluated: {had or 'none'}.")
    return threat
