"""From a model and any kind of data to a job. Every verb that measures comes here."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tf_crobust.config import SPLITS, AttackConfig, DataConfig, HeldData, ModelConfig
from tf_crobust.criterion import Criterion
from tf_crobust.data import Source, held
from tf_crobust.data.selection import class_sample, select
from tf_crobust.data.training_images import TrainingImages
from tf_crobust.errors import UserError, check_choice
from tf_crobust.evaluation.job import Job
from tf_crobust.models import examination, surrogates
from tf_crobust.models.protocol import Loaded
from tf_crobust.store import files, records, saving
from tf_crobust.threat import ThreatModel
from tf_crobust.threat.presets import USUAL_SHAPE


class Choice(NamedTuple):
    """Which examples to take, and the model's classes; `evaluate_dataset` describes each."""

    split: str = "test"
    held_out: int | None = None
    num_examples: int | None = None
    class_names: Sequence[str] | files.PathLike | None = None
    class_order: str | None = None
    sample: str = "auto"
    indices: Sequence[int] | files.PathLike | None = None


def job_on(
    model: Loaded,
    data: DataConfig,
    threat_for: Callable[[Sequence[int]], ThreatModel],
    config: AttackConfig,
    model_config: ModelConfig,
    surrogate: Any,
    choice: Choice,
) -> Job:
    """Reads the chosen examples, labelled in the order of the model's classes.

    Args:
        threat_for: gives the threat for images of a shape, which a preset follows.
    """
    background = threat_for(USUAL_SHAPE).background
    split, held_out, count, class_names, class_order, sample, indices = choice
    check_choice("split", split, SPLITS)
    model_config, findings = held.with_normalisation(
        data.dataset, model_config, model.takes_plain_pixels
    )
    source, classes = examination.open_matched(
        model, model_config, data, split, background, class_names, class_order
    )
    held_out = model.run_setting("validation_examples") if held_out is None else held_out
    # Examples that were handed over one by one all stay, even those that trained the model.
    is_whole = isinstance(data.dataset, HeldData) and split == "test" and count is indices is None
    trained_on = None if is_whole else model.trained_on or _trained_on_source(model, source)
    counts = None
    if config.errors and not is_whole:  # So that `count` is of the examples that count.
        known = classes.names or examination.count_classes(model, model_config, source.image_shape)
        counts = Criterion.of(config.errors, known).counts
    chosen = select(
        source, split, held_out, count, sample, config.seed, indices, trained_on, counts
    )
    fields = vars(data) | {"dataset": str(data.dataset), "channels": source.image_shape[2]}
    origin = {"source": fields, "split": split, "held_out": held_out}
    if classes.written != classes.names:
        origin["class_names"] = classes.written
    if chosen.sample != "first":
        origin["sample"] = chosen.sample
    if chosen.sample != "first" or counts:
        origin["indices"] = chosen.places.tolist()
    is_cut = source.has_labels and len(chosen.places) < source.evaluated_size(split, held_out)
    is_as_given = is_whole and not (source.class_names or data.first_label)
    return Job(
        model,
        chosen.images,
        chosen.labels,
        threat_for(source.image_shape),
        config,
        model_config,
        None if surrogate is None else surrogates.load_like(surrogate, model_config),
        classes,
        None if is_as_given else origin,
        findings if is_as_given else [*findings, *chosen.findings],
        sample=class_sample(source, "test" if split == "test" else "train") if is_cut else None,
    )


def data_config(model: Loaded, given: dict[str, Any]) -> DataConfig:
    """The fields that were given, and for files the others of the model's run."""
    if "dataset" in given and isinstance(name := DataConfig(given["dataset"]).dataset, HeldData):
        return records.build(DataConfig, {**given, "dataset": name})
    fields = model.data_settings(given)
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
