"""Measure what fine-tuning gained and cost, by attacking the model before and after it."""

import copy
import dataclasses
import logging
from typing import Any

import tensorflow as tf

from tf_crobust import report
from tf_crobust.config import KERAS_SUFFIXES, ModelConfig, TrainConfig
from tf_crobust.evaluation import evaluate_dataset
from tf_crobust.models.loading import load
from tf_crobust.models.protocol import Loaded
from tf_crobust.runtime import hardware
from tf_crobust.store import files, records, saving
from tf_crobust.training.exports import last_file
from tf_crobust.training.network_source import drop_in_flags, drop_in_source, source_of
from tf_crobust.training.plan import Plan
from tf_crobust.training.run import plan_for

log = logging.getLogger(__name__)

FOLDER = "comparison"


def before_and_after(
    config: TrainConfig,
    run_dir: files.PathLike,
    num_examples: int,
    strategy: tf.distribute.Strategy | None = None,
) -> str:
    """Attacks a finished run and the model that it began from. The chief returns the comparison."""
    plan, folder = plan_for(config, run_dir, strategy), files.join(run_dir, FOLDER)
    split, held_out = (
        "test" if plan.has_test_split else "validation",
        plan.config.validation_examples,
    )
    if split == "validation" and not held_out:
        return "There are no test or validation images on which to compare before and after."
    # Both models meet the same images, which trained neither in any run of ours.
    chosen = plan.select(split, num_examples, "random")
    for name, (model, model_config) in _models(plan, run_dir).items():
        log.info("Attacking the model %s fine-tuning, on %s images", name, split)
        evaluate_dataset(
            model,
            records.plain(plan.config.data),
            vars(config.threat),
            model_config=model_config,
            split=split,
            held_out=held_out,
            class_names=plan.classes.written,
            indices=chosen.places.tolist(),
            output_dir=files.join(folder, name),
            strategy=strategy,
        )
    if not hardware.is_chief(strategy or tf.distribute.get_strategy()):
        return ""
    table = report.compare({name: files.join(folder, name) for name in ("before", "after")}, folder)
    seen = "\nThe first model may have been trained on these validation images." * (split != "test")
    return f"{table}{seen}\n\nThe report is {files.join(folder, report.PAGE)}"


def _hardened_module(plan: Plan, path: str) -> Loaded:
    from tf_crobust.models.torch import drop_in

    assert plan.start is not None
    if plan.start.scales_pixels:
        return load(path)
    module = copy.deepcopy(plan.start.module)
    module.load_state_dict(drop_in.read(path))
    return dataclasses.replace(load(module), path=path)


def _models(plan: Plan, run_dir: files.PathLike) -> dict[str, tuple[Any, ModelConfig]]:
    """Each model with its flags. Where there is a drop-in, that is what the user will run."""
    config, path = plan.config, files.join(run_dir, saving.DROP_IN_FILE)
    if plan.is_pytorch:
        module = _hardened_module(plan, files.absolute(files.join(run_dir, last_file(plan))))
        return {"before": (plan.start, config.model_config), "after": (module, config.model_config)}
    before, source = (plan.start, config.model_config), drop_in_source(config)
    if not (source and files.exists(path)):
        return {"before": before, "after": (run_dir, ModelConfig())}
    flags, after = drop_in_flags(config), load(path) if source.endswith(KERAS_SUFFIXES) else None
    if after is None:  # The file may hold the function's code, so only its weights are read.
        network: Any = load(source).network
        with files.scratch_folder() as scratch:
            files.gfile.copy(path, local := files.join(scratch, saving.DROP_IN_FILE))
            network.load_weights(local)
        after = dataclasses.replace(load(network), path=files.absolute(path))
    goes_on = config.network == source_of(str(config.init_from))
    return {"before": (source, flags) if goes_on else before, "after": (after, flags)}
