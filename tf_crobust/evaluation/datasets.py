"""Evaluate on a named data set, with what is left unsaid taken from the model's run."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crobust.config import AttackConfig, ModelConfig
from tf_crobust.evaluation.inputs import Choice, data_config, job_on
from tf_crobust.evaluation.run import run_job
from tf_crobust.models.loading import load
from tf_crobust.report import Results
from tf_crobust.results import paths
from tf_crobust.store import files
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
        budgets: fields of a `ThreatModel`, likewise. With `"preset": "camera"` they replace
            those of that preset.
        held_out: the size of the validation split, if it is not that of the model's run.
        class_names: the model's classes in order, or a file of them, to match the data's to.
        class_order: `numeric` or `text`: how the model's training sorted numbered folders.
        sample: `first`, or `random` to draw by the config's seed. `auto` takes the first, unless
            the split is ordered by class: then it spreads them over all of it.
        indices: the places of the examples in the split, or a file of them.
        command: the command line, for the page to show.
    """
    config, model_config = config or AttackConfig(), model_config or ModelConfig()
    loaded = load(model, model_config.signature, model_config.output_key)
    source_config = data_config(loaded, data or {})
    limits = budgets or {}, source_config.dataset, loaded.run_setting("threat")
    threat_for = functools.partial(resolve_threat, *limits)
    choice = Choice(split, held_out, num_examples, class_names, class_order, sample, indices)
    job = job_on(loaded, source_config, threat_for, config, model_config, surrogate, choice)
    job = dataclasses.replace(job, command=command and paths.without_folders(command))
    return run_job(job, output_dir, strategy)
