"""Evaluate on a named data set, with what is left unsaid taken from the model's run."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crobust.config import SPLITS, AttackConfig, DataConfig, ModelConfig
from tf_crobust.data import Source
from tf_crobust.data.selection import class_sample, select
from tf_crobust.data.training_images import TrainingImages
from tf_crobust.errors import UserError, check_choice
from tf_crobust.evaluation.job import Job
from tf_crobust.evaluation.run import run_job
from tf_crobust.models import examination, surrogates
from tf_crobust.models.loading import load
from tf_crobust.models.protocol import Loaded
from tf_crobust.report import Results
from tf_crobust.results import paths
from tf_crobust.store import files, records, saving
from tf_crobust.threat import resolve_threat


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
    sample: str = "auto",
    indices: Sequence[int] | files.PathLike | None = None,
    surrogate: Any = None,
    output_dir: files.PathLike | None = None,
    strategy: tf.distribute.Strategy | None = None,
    command: str | None = None,
) -> Results:
    """As `evaluate`, on `num_examples` of a split. Images that trained the model are left out.

        evaluate_dataset("runs/all", {"dataset": "mnist"}, {"epsilon": 0.1}, num_examples=500)

    Args:
        data: fields of a `DataConfig`, to replace those of the run.
        budgets: fields of a `ThreatModel`, likewise.
        held_out: the size of the validation split, if it is not that of the model's run.
        class_names: the model's classes in order, or a file of them, to match the data's to.
        class_order: `numeric` or `text`: how the model's training sorted numbered folders.
        sample: `first`, or `random` to draw by the config's seed. `auto` takes the first, unless
            the split is ordered by class: then it spreads them over all of it.
        indices: the places of the examples in the split, or a file of them.
        command: the command line, for the page to show.
    """
    check_choice("split", split, SPLITS)
    config, model_config = config or AttackConfig(), model_config or ModelConfig()
    loaded = load(model, model_config.signature, model_config.output_key)
    source_config = _data_config(loaded, data or {})
    threat = resolve_threat(budgets or {}, source_config.dataset, loaded.run_setting("threat"))
    source, classes = examination.open_matched(
        loaded, model_config, source_config, split, threat.fill, class_names, class_order
    )
    held_out = loaded.run_setting("validation_examples") if held_out is None else held_out
    trained_on = loaded.trained_on or _trained_on_source(loaded, source)
    chosen = select(source, split, held_out, num_examples, sample, config.seed, indices, trained_on)
    fields = dataclasses.asdict(source_config) | {"channels": source.image_shape[2]}
    origin = {"source": fields, "split": split, "held_out": held_out}
    if classes.written != classes.names:
        origin["class_names"] = classes.written
    if chosen.sample != "first":
        origin |= {"sample": chosen.sample, "indices": chosen.places.tolist()}
    is_cut = source.has_labels and len(chosen.places) < source.evaluated_size(split, held_out)
    job = Job(
        loaded,
        chosen.images,
        chosen.labels,
        threat,
        config,
        model_config,
        None if surrogate is None else surrogates.load_like(surrogate, model_config),
        classes,
        origin,
        chosen.findings,
        command and paths.without_folders(command),
        class_sample(source, "test" if split == "test" else "train") if is_cut else None,
    )
    return run_job(job, output_dir, strategy)


def _data_config(model: Loaded, given: dict[str, Any]) -> DataConfig:
    fields = dict(model.run_setting("data") or {})
    if given.keys() & {"image_size", "crop"}:
        fields |= dict.fromkeys(("image_size", "resize", "crop"))
    fields |= given
    if "dataset" not in fields:
        raise UserError(f"--dataset is required, as {model.name} does not say what it was made on.")
    return records.build(DataConfig, {**fields, "dataset": files.absolute(fields["dataset"])})


def _trained_on_source(model: Loaded, source: Source) -> TrainingImages | None:
    """For a run that kept no digests of its images, and trained on this very unsplit source."""
    folder, name = os.path.split(model.path or "")
    record = (saving.record_of_model(folder) if name == saving.DROP_IN_FILE else model.record) or {}
    if source.is_split or source.name != record.get("settings", {}).get("data", {}).get("dataset"):
        return None
    return TrainingImages.of(source.training(record.get("data", {}).get("train_size"), 0))
