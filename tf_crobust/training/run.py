"""A run's folder: begin or resume it."""

import logging

import keras
import tensorflow as tf

from tf_crobust.config import WITHOUT_BETA, TrainConfig
from tf_crobust.data import training_images
from tf_crobust.defenses import Defense
from tf_crobust.errors import UserError
from tf_crobust.models.keras import keras_files
from tf_crobust.runtime import hardware
from tf_crobust.store import files, legacy, saving
from tf_crobust.store.jobs import JobKind, job_folder, refuse_differing_workers
from tf_crobust.training import checkpoints, history
from tf_crobust.training.exports import last_file, trained, write_models
from tf_crobust.training.network_source import drop_in_source
from tf_crobust.training.plan import Plan, make_plan, refuse_unused_settings
from tf_crobust.training.trainer import Trainer

log = logging.getLogger(__name__)

RUN = JobKind(
    saving.RUN_RECORD,
    compared=("settings", "data", "starting_weights"),
    products=(
        saving.RUN_RECORD,
        saving.SAVED_MODEL,
        saving.KERAS_FILE,
        checkpoints.FOLDER,
        history.CSV_FILE,
        history.LOG_FOLDER,
        training_images.FILE,
        "results.json",
        "search.json",
    ),
    # The data is compared by its fingerprint, so it may move between one start and the next.
    ignored=("dataset", "data_dir", "manual_dir", "white_level"),
)


def train(
    config: TrainConfig,
    output_dir: files.PathLike,
    strategy: tf.distribute.Strategy | None = None,
    checkpoint_seconds: float = 300.0,
) -> keras.Model:
    """Trains, or resumes what `output_dir` holds, and exports. Returns the float32 network.

    train(TrainConfig(DataConfig("mnist_5k"), ThreatModel(0.3), defense="all"), "runs/all")

    Raises:
        NoGainError: if hardening `init_from` gave no better model. None is written then.
    """
    plan = plan_for(config, output_dir, strategy)
    return run_plan(plan, plan.build_model(), output_dir, checkpoint_seconds)


def plan_for(
    config: TrainConfig, output_dir: files.PathLike, strategy: tf.distribute.Strategy | None
) -> Plan:
    """The plan of a new run in that folder, or of the one that it holds."""
    if not files.exists(output_dir, saving.RUN_RECORD):
        refuse_unused_settings(config, [config.with_defense().defense])
    return make_plan(config, strategy, legacy.earlier_settings(output_dir))


def run_plan(
    plan: Plan,
    model: Defense,
    output_dir: files.PathLike,
    checkpoint_seconds: float = 300.0,
    stop_epoch: int | None = None,
) -> keras.Model:
    """As `train`. With `stop_epoch` it pauses there, on the schedule of the whole run."""
    is_chief, record = hardware.is_chief(plan.strategy), plan.record()
    refuse_differing_workers(plan.strategy, RUN, record)
    with job_folder(RUN, output_dir, record, writes=is_chief) as folder:
        folder.refuse_foreign(
            last := last_file(plan), *[saving.DROP_IN_FILE] * bool(drop_in_source(plan.config))
        )
        if folder.stored:
            _refuse_other_keras(output_dir, folder.stored["started_with"]["keras"])
        else:
            plan.refuse_unfit()
        folder.begin()
        if is_chief and not (folder.has(training_images.FILE) or folder.has(last)):
            folder.write_bytes(training_images.FILE, plan.training_images().as_bytes())
        trainer = Trainer(plan, model, output_dir, checkpoint_seconds)
        trainer.restore()
        is_exported = folder.has(last)
        if is_exported and trainer.progress.step < plan.total_steps:  # No checkpoints are left.
            if plan.is_pytorch:
                raise UserError(f"{output_dir} has already finished, and its model is {last}.")
            return keras_files.load_network(folder.path(last))
        log.info(f"{output_dir} has already finished." if is_exported else describe(plan))
        last_step = stop_epoch * plan.pipeline.steps_per_epoch if stop_epoch else plan.total_steps
        trainer.run_to(min(last_step, plan.total_steps))
        network = trainer.float32_model.network
        if is_chief and trainer.progress.step == plan.total_steps and not is_exported:
            record = trained(record, trainer.progress, trainer.supervisor.state)
            write_models(plan, network, output_dir, record)
        # A worker that left now would look to the others like a failure.
        hardware.barrier(plan.strategy)
        return network


def _refuse_other_keras(run_dir: files.PathLike, began: str) -> None:
    """Checkpoints list their arrays in Keras's order, which a major version may change."""
    if began.split(".")[0] != keras.__version__.split(".")[0]:
        raise UserError(f"{run_dir} was begun under Keras {began}: go on with it there.")


def describe(plan: Plan) -> str:
    """The run in one line."""
    config = plan.config
    beta = "" if config.defense in WITHOUT_BETA else f", β = {config.beta:g}"
    return (
        f"Defence {config.defense}{beta}, {config.threat}; {config.network} in "
        f"{plan.precision} on {plan.strategy.num_replicas_in_sync} device(s); "
        f"{config.epochs} epoch(s) of {plan.examples.size:,} images"
    )
