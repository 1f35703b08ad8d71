"""Evaluate on a named data set, with what is left unsaid taken from the model's run."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.config import CLASS_ORDERS, SAMPLES, SPLITS, AttackConfig, DataConfig, ModelConfig
from tf_crobust.data import Source, sampling
from tf_crobust.data.folder import FolderSource
from tf_crobust.data.label_table import read_class_names, wordnet_ids
from tf_crobust.data.sources import open_split
from tf_crobust.errors import UserError, check_choice, check_range
from tf_crobust.evaluation.job import Job
from tf_crobust.evaluation.run import run_job
from tf_crobust.findings import Finding
from tf_crobust.models import surrogates
from tf_crobust.models.adapter import Adapter
from tf_crobust.models.conventions import COUNTING_FROM_ONE
from tf_crobust.models.loading import load
from tf_crobust.models.protocol import Loaded
from tf_crobust.report import Results
from tf_crobust.store import files, records
from tf_crobust.threat import resolve_threat

_IMAGENET_CLASSES = 1000


def evaluate_dataset(
    model: Any,
    data: dict[str, Any] | None = None,
    budgets: dict[str, Any] | None = None,
    config: AttackConfig | None = None,
    model_config: ModelConfig | None = None,
    *,
    split: str = "test",
    held_out: int | None = None,
    num_examples: int | None = None,
    class_names: Sequence[str] | files.PathLike | None = None,
    class_order: str | None = None,
    sample: str = "first",
    indices: Sequence[int] | files.PathLike | None = None,
    surrogate: Any = None,
    output_dir: files.PathLike | None = None,
    strategy: tf.distribute.Strategy | None = None,
    command: str | None = None,
) -> Results:
    """As `evaluate`, on `num_examples` of a split.

        evaluate_dataset("runs/all", {"dataset": "mnist"}, {"epsilon": 0.1}, num_examples=500)

    Args:
        data: fields of a `DataConfig`, to replace those of the run.
        budgets: fields of a `ThreatModel`, likewise.
        held_out: the size of the validation split, if it is not that of the model's run.
        class_names: the model's classes in order, or a file of them, to label a folder by.
        class_order: `numeric` or `text`: how the model's training sorted numbered folders.
        sample: `first`, or `random` to draw the `num_examples` by the config's seed.
        indices: the places of the examples in the split, or a file of them.
        command: the command line, for the page to show.
    """
    check_choice("split", split, SPLITS)
    check_choice("class_order", class_order or "numeric", CLASS_ORDERS)
    check_range("num_examples", num_examples, 1)
    check_choice("sample", sample, SAMPLES)
    if indices is not None and (num_examples or sample != "first"):
        raise UserError("--indices names the examples: leave out --num_examples and --sample.")
    config, model_config = config or AttackConfig(), model_config or ModelConfig()
    loaded = load(model, model_config.signature, model_config.output_key)
    source_config = _data_config(loaded, data or {})
    threat = resolve_threat(budgets or {}, source_config.dataset, loaded.run_setting("threat"))
    names = read_class_names(class_names) if class_names else loaded.class_names
    shown = names
    if not class_names and loaded.scales_pixels and not _has_folders(source_config, names):
        names = None  # Its names are for people, and its folders go by number or WordNet id.
    source = open_split(source_config, split, names, threat.fill)
    other_orders = {}
    if isinstance(source, FolderSource) and source.has_labels and not names:
        names = _names_for(loaded, model_config, source, source_config.first_label)
        as_text = sorted(names)
        if class_order == "text":
            names = as_text
        elif class_order is None and as_text != names:
            other_orders["--class_order=text"] = np.argsort(np.argsort(names))
        source = open_split(source_config, split, names, threat.fill)
    held_out = loaded.run_setting("validation_examples") if held_out is None else held_out
    origin = {"source": dataclasses.asdict(source_config), "split": split, "held_out": held_out}
    if shown and shown != names:
        origin["class_names"] = names
    size = source.evaluated_size(split, held_out)
    places = np.arange(min(size, num_examples or size))
    if indices is not None:
        places = sampling.given_places(indices, size)
    elif sample == "random":
        places = sampling.random_places(size, len(places), config.seed)
    if indices is not None or sample == "random":
        origin |= {"sample": sample if indices is None else "indices", "indices": places.tolist()}
    images, labels = source.chosen(split, places, held_out)
    job = Job(
        loaded,
        images,
        labels if source.has_labels else None,
        threat,
        config,
        model_config,
        None if surrogate is None else surrogates.load_like(surrogate, model_config),
        shown or names or source.class_names or None,
        origin,
        [Finding("data", text) for text in _warnings(loaded, source, split, labels, num_examples)],
        other_orders,
        command,
    )
    return run_job(job, output_dir, strategy)


def _data_config(model: Loaded, given: dict[str, Any]) -> DataConfig:
    fields = dict(model.run_setting("data") or {})
    if given.keys() & {"image_size", "crop"}:
        fields |= dict.fromkeys(("image_size", "resize", "crop"))
    fields |= given
    if "dataset" not in fields:
        raise UserError(f"--dataset is required, as {model.name} does not say what it was made on.")
    shape = model.spec.shape if model.spec is not None else tf.TensorShape(None)
    if not fields.get("channels") and shape.rank == 4 and shape[3] in (1, 3):
        fields["channels"] = shape[3]
    return records.build(DataConfig, {**fields, "dataset": files.absolute(fields["dataset"])})


def _has_folders(config: DataConfig, names: list[str] | None) -> bool:
    """Whether the data's own classes all have these names."""
    own = open_split(config, "test", None, 0.0).class_names
    return bool(own and names and set(own) <= set(names))


def _names_for(model: Loaded, config: ModelConfig, source: FolderSource, first: int) -> list[str]:
    """Folders are numbered in order of their names only if none can be missing."""
    blank = np.zeros((1, *source.image_shape), np.float32)
    graph = Adapter.fitted(model, config, blank).trace(blank)
    count = max(2, graph.outputs[0].shape[1]) - config.background_class
    found = source.class_names or []
    if len(found) == count:
        return found
    if count == _IMAGENET_CLASSES and all(re.fullmatch(r"n\d{8}", name) for name in found):
        return wordnet_ids()
    if all(name.isdecimal() for name in found):
        spelt = {int(name): name for name in found}
        if not first and min(spelt) and max(spelt) == count:
            raise UserError(
                f"{source.name} has a class {count}, but the model's {count} classes are numbered "
                f"from 0. {COUNTING_FROM_ONE}"
            )
        return [spelt.get(number, str(number)) for number in range(first, first + count)]
    raise UserError(
        f"{source.name} has {len(found)} class folders, but the model has {count} classes: "
        "list the model's classes in order with --class_names"
        + (", or give --background_class if its first is that." if count == len(found) + 1 else ".")
    )


def _warnings(
    model: Loaded, source: Source, split: str, labels: np.ndarray, wanted: int | None
) -> Iterator[str]:
    count, present = len(labels), len(np.unique(labels))
    is_cut = wanted is not None and bool((np.diff(labels) >= 0).all()) and labels[0] == 0
    yield from source.notes(split)
    if wanted and wanted > count:
        yield f"{wanted} examples were asked for, but the {split} split has only {count}."
    if source.has_labels and present < source.num_classes:
        yield (
            f"These {count} examples hold {present} of the {source.num_classes} classes; "
            "the figures say nothing of those left out."
            + (
                " --sample=random draws from all."
                if is_cut and isinstance(source, FolderSource)
                else ""
            )
        )
    trained_on = (model.run_setting("data") or {}).get("dataset")
    if not source.is_split and split == "test" and source.name == trained_on:
        yield "The model was trained on this data set, so the figures are too high for new images."
