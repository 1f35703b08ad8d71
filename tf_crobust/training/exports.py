"""Write a run's network as a SavedModel, a Keras file, and the user's own model."""

import logging
from typing import Any

import keras

from tf_crobust.config import DataConfig, TrainConfig
from tf_crobust.data import training_images
from tf_crobust.data.arrays import as_unit
from tf_crobust.data.selection import class_sample
from tf_crobust.defenses import other_outputs
from tf_crobust.errors import UserError
from tf_crobust.models.keras import keras_files
from tf_crobust.store import files, records, saving
from tf_crobust.threat import ThreatModel
from tf_crobust.training import checkpoints
from tf_crobust.training.network_source import drop_in, drop_in_source, make_network
from tf_crobust.training.plan import Plan

log = logging.getLogger(__name__)

WINNER_FOLDER = "best"
# The share of its spread by which another output may move, and the images that measure it.
_MOST_DRIFT, _DRIFT_EXAMPLES = 0.25, 64


def export_run(run_dir: files.PathLike, output_dir: files.PathLike) -> int:
    """Writes a run, finished or not, or a search's winner, as a SavedModel. Returns its step."""
    if files.exists(run_dir, WINNER_FOLDER, saving.RUN_RECORD):
        run_dir = files.join(run_dir, WINNER_FOLDER)
    if not files.exists(run_dir, saving.RUN_RECORD):
        raise UserError(f"{run_dir} is not a run's folder: it has no {saving.RUN_RECORD}.")
    if files.names_in(output_dir):
        raise UserError(f"{output_dir} is not empty: choose another --output_dir.")
    record = records.read(files.join(run_dir, saving.RUN_RECORD))
    shape = tuple(record["data"]["image_shape"])
    if checkpoint := checkpoints.load_latest(run_dir):
        network = make_network(_config_of(record["settings"]), shape, record["data"]["num_classes"])
        network.set_weights(checkpoint.weights)
        record, step = trained(record, checkpoint.progress), checkpoint.progress.step
    elif files.exists(run_dir, saving.KERAS_FILE):
        network = keras_files.load_network(files.join(run_dir, saving.KERAS_FILE))
        record, step = saving.record_of_model(run_dir) or record, record["total_steps"]
    else:
        raise UserError(f"{run_dir} has no whole checkpoint yet.")
    saving.export_saved_model(network, output_dir, shape, record, _extras(run_dir))
    return step


def write_models(
    plan: Plan, network: keras.Model, folder: files.PathLike, record: dict[str, Any]
) -> None:
    """Writes any drop-in, the SavedModel, and last `model.keras`, which marks the run's end."""
    extras, shape = _extras(folder), record["data"]["image_shape"]
    if (source := drop_in_source(plan.config)) and _kept_other_outputs(plan, network):
        path = files.join(folder, saving.DROP_IN_FILE)
        saving.save_keras(drop_in(source, network), path, extras)
    exported = files.join(folder, saving.SAVED_MODEL)
    saving.export_saved_model(network, exported, shape, record, extras)
    saving.save_keras(network, files.join(folder, saving.KERAS_FILE), extras)


def trained(record: dict[str, Any], progress: checkpoints.Progress) -> dict[str, Any]:
    """The record that an exported model carries."""
    return {**record, "trained": {"steps": progress.step, "seconds": round(progress.seconds, 1)}}


def _extras(run_dir: files.PathLike) -> dict[str, bytes]:
    path = files.join(run_dir, training_images.FILE)
    return {training_images.FILE: files.read_bytes(path)} if files.exists(path) else {}


def _kept_other_outputs(plan: Plan, network: keras.Model) -> bool:
    shape = plan.source.image_shape
    if not (plan.config.init_from and other_outputs.independent_outputs(network, shape)):
        return True
    images = as_unit((plan.monitored or class_sample(plan.source, "train"))[0][:_DRIFT_EXAMPLES])
    shares = other_outputs.drift(plan.starting_network(), network, images)
    for name, share in shares.items():
        log.info("The output %s has moved by %.0f%% of its spread.", name, 100 * share)
    if not (is_kept := all(share <= _MOST_DRIFT for share in shares.values())):
        log.warning(
            "That is too far, so there is no %s. Lower --learning_rate, or leave such outputs "
            "out of the model that you harden.",
            saving.DROP_IN_FILE,
        )
    return is_kept


def _config_of(settings: dict[str, Any]) -> TrainConfig:
    parts = {"data": DataConfig, "threat": ThreatModel}
    built = {name: records.build(kind, settings[name]) for name, kind in parts.items()}
    return records.build(TrainConfig, settings | built)
