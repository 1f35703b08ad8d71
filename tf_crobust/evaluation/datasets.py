"""Evaluate on a named data set, with what is left unsaid taken from the model's run."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust import files
from tf_crobust.config import CLASS_ORDERS, SPLITS, AttackConfig, DataConfig, ModelConfig
from tf_crobust.data import Source, open_source
from tf_crobust.data.folder import FolderSource
from tf_crobust.data.label_table import read_class_names
from tf_crobust.errors import UserError, check_choice, check_range
from tf_crobust.evaluation import surrogates
from tf_crobust.evaluation.adapter import Adapter
from tf_crobust.evaluation.loading import Loaded, load
from tf_crobust.evaluation.run import Job, run_job
from tf_crobust.results import Results
from tf_crobust.store import records
from tf_crobust.threat import resolve_threat


def evaluate_dataset(
    model: Any,
    data: dict[str, Any] | None = None,
    budgets: dict[str, float] | None = None,
    config: AttackConfig | None = None,
    model_config: ModelConfig | None = None,
    *,
    split: str = "test",
    num_examples: int | None = None,
    class_names: Sequence[str] | files.PathLike | None = None,
    class_order: str | None = None,
    surrogate: Any = None,
    output_dir: files.PathLike | None = None,
    strategy: tf.distribute.Strategy | None = None,
) -> Results:
    """As `evaluate`, on the first `num_examples` of a split.

        evaluate_dataset("runs/all", {"dataset": "mnist"}, {"epsilon": 0.1}, num_examples=500)

    Args:
        data: fields of a `DataConfig`, to replace those of the run.
        budgets: fields of a `ThreatModel`, likewise.
        class_names: the model's classes in order, or a file of them, to label a folder by.
        class_order: `numeric` or `text`: how the model's training sorted numbered folders.
    """
    check_choice("split", split, SPLITS)
    check_choice("class_order", class_order or "numeric", CLASS_ORDERS)
    check_range("num_examples", num_examples, 1)
    config, model_config = config or AttackConfig(), model_config or ModelConfig()
    loaded = load(model, model_config.signature, config.certify)
    source_config = _data_config(loaded, data or {})
    threat = resolve_threat(budgets or {}, source_config.dataset, loaded.run_setting("threat"))
    names = read_class_names(class_names) if class_names else loaded.class_names
    source = open_split(source_config, split, names, threat.fill)
    other_orders = {}
    if isinstance(source, FolderSource) and not names:
        names = _names_for(loaded, model_config, source)
        as_text = sorted(names)
        if class_order == "text":
            names = as_text
        elif class_order is None and as_text != names:
            other_orders["--class_order=text"] = np.argsort(np.argsort(names))
        source = open_split(source_config, split, names, threat.fill)
    held_out = loaded.run_setting("validation_examples")
    images, labels = source.first(split, num_examples, held_out)
    job = Job(
        loaded,
        images,
        labels,
        threat,
        config,
        model_config,
        None if surrogate is None else surrogates.load_like(surrogate, model_config),
        names or source.class_names,
        {"source": dataclasses.asdict(source_config), "split": split, "held_out": held_out},
        list(_warnings(loaded, source, split, labels, num_examples)),
        other_orders,
    )
    return run_job(job, output_dir, strategy)


def open_split(config: DataConfig, split: str, names: list[str] | None, fill: float) -> Source:
    return open_source(config, "test" if split == "test" else "train", names, fill)


def _data_config(model: Loaded, given: dict[str, Any]) -> DataConfig:
    fields = {**(model.run_setting("data") or {}), **given}
    if "dataset" not in fields:
        raise UserError(f"--dataset is required, as {model.name} does not say what it was made on.")
    shape = model.spec.shape if model.spec is not None else tf.TensorShape(None)
    if not fields.get("channels") and shape.rank == 4 and shape[3] in (1, 3):
        fields["channels"] = shape[3]
    return records.build(DataConfig, {**fields, "dataset": files.absolute(fields["dataset"])})


def _names_for(model: Loaded, config: ModelConfig, source: FolderSource) -> list[str]:
    """Folders are numbered in order of their names only if none can be missing."""
    graph = Adapter(model, config, source.image_shape).trace(np.zeros(1, np.float32))
    count = max(2, graph.outputs[0].shape[1]) - config.background_class
    found = source.class_names or []
    if len(found) == count:
        return found
    if all(name.isdecimal() for name in found):
        spelt = {int(name): name for name in found}
        return [spelt.get(number, str(number)) for number in range(count)]
    raise UserError(
        f"{source.name} has {len(found)} class folders, but the model has {count} classes: "
        "list the model's classes in order with --class_names"
        + (", or give --background_class if its first is that." if count == len(found) + 1 else ".")
    )


def _warnings(
    model: Loaded, source: Source, split: str, labels: np.ndarray, wanted: int | None
) -> Iterator[str]:
    count, present = len(labels), len(np.unique(labels))
    yield from source.notes(split)
    if wanted and wanted > count:
        yield f"{wanted} examples were asked for, but the {split} split has only {count}."
    if present < source.num_classes:
        yield (
            f"These {count} examples hold {present} of the {source.num_classes} classes; "
            "the figures say nothing of those left out."
        )
    trained_on = (model.run_setting("data") or {}).get("dataset")
    if not source.is_split and split == "test" and source.name == trained_on:
        yield "The model was trained on this data set, so the figures are too high for new images."
