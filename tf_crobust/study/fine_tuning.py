"""Measure what fine-tuning gained and cost, by attacking the model before and after it."""

import dataclasses
import logging

import tensorflow as tf

from tf_crobust import report
from tf_crobust.config import DataConfig, ModelConfig, TrainConfig
from tf_crobust.data import open_source
from tf_crobust.errors import UserError
from tf_crobust.evaluation import evaluate_dataset
from tf_crobust.runtime import hardware
from tf_crobust.store import files, records, saving
from tf_crobust.training.network_source import keras_file_of

log = logging.getLogger(__name__)

FOLDER = "comparison"


def before_and_after(
    config: TrainConfig,
    run_dir: files.PathLike,
    num_examples: int,
    strategy: tf.distribute.Strategy | None = None,
) -> str:
    """Attacks a finished run and the model that it began from. The chief returns the comparison."""
    record = records.read(files.join(run_dir, saving.RUN_RECORD))
    data = dataclasses.replace(config.data, channels=record["data"]["image_shape"][2])
    split, folder = _unseen_split(data), files.join(run_dir, FOLDER)
    if split == "validation" and not record["settings"]["validation_examples"]:
        return "There are no test or validation images on which to compare before and after."
    models = {
        "before": (keras_file_of(str(config.init_from)), config.model_config),
        "after": (files.join(run_dir, saving.KERAS_FILE), ModelConfig()),
    }
    for name, (model, model_config) in models.items():
        log.info("Attacking the model %s fine-tuning, on %s images", name, split)
        evaluate_dataset(
            model,
            dataclasses.asdict(data),
            vars(config.threat),
            model_config=model_config,
            split=split,
            held_out=record["settings"]["validation_examples"],
            num_examples=num_examples,
            class_names=record["data"]["class_names"],
            sample="random",
            output_dir=files.join(folder, name),
            strategy=strategy,
        )
    if not hardware.is_chief(strategy or tf.distribute.get_strategy()):
        return ""
    table = report.compare({name: files.join(folder, name) for name in models}, folder)
    seen = "\nThe first model may have been trained on these validation images." * (split != "test")
    return f"{table}{seen}\n\nThe report is {files.join(folder, report.PAGE)}"


def _unseen_split(data: DataConfig) -> str:
    try:
        source = open_source(data, "test")
        return "test" if source.is_split and source.size("test") else "validation"
    except UserError:
        return "validation"
