"""Write a run's network as a SavedModel, a Keras file, and the user's own model."""

from typing import Any

import keras

from tf_crobust.config import KERAS_SUFFIXES, DataConfig, TrainConfig, is_users_network
from tf_crobust.data import training_images
from tf_crobust.errors import UserError
from tf_crobust.models import hub
from tf_crobust.store import files, records, saving
from tf_crobust.threat import ThreatModel
from tf_crobust.training import checkpoints
from tf_crobust.training.network_source import drop_in, drop_in_source, make_network
from tf_crobust.training.plan import Plan

WINNER_FOLDER = "best"


def export_run(
    run_dir: files.PathLike, output_dir: files.PathLike, network: str | None = None
) -> int:
    """Writes a run, finished or not, or a search's winner, as a SavedModel. Returns its step.

    Args:
        network: for an unfinished run, the `module:function` that builds its network, if one does.

    Raises:
        NoGainError: if the run hardens a model, and has no better one.
    """
    if files.exists(run_dir, WINNER_FOLDER, saving.RUN_RECORD):
        run_dir = files.join(run_dir, WINNER_FOLDER)
    if not files.exists(run_dir, saving.RUN_RECORD):
        raise UserError(f"{run_dir} is not a run's folder: it has no {saving.RUN_RECORD}.")
    if files.names_in(output_dir):
        raise UserError(f"{output_dir} is not empty: choose another --output_dir.")
    record = records.read(files.join(run_dir, saving.RUN_RECORD))
    if files.exists(run_dir, saving.KERAS_FILE):
        saving.copy_saved_model(files.join(run_dir, saving.SAVED_MODEL), output_dir)
        known = (saving.record_of_model(run_dir) or {}).get("trained", {})
        return known.get("steps", record["total_steps"])
    if not (checkpoint := checkpoints.load_latest(run_dir)):
        raise UserError(f"{run_dir} has no whole checkpoint yet.")
    config, shape = _config_of(record["settings"]), tuple(record["data"]["image_shape"])
    if str(record["starting_weights"]).startswith("torch:"):
        raise UserError(f"{run_dir} trains a PyTorch module, of which there is no SavedModel.")
    is_code = is_users_network(name := str(config.network)) and not name.endswith(KERAS_SUFFIXES)
    if is_code and network != name:
        raise UserError(
            f"Building this run's network runs code: if you trust it, give --network={name}."
        )
    weights = checkpoint.supervision.handed_back(checkpoint.weights, checkpoint.kept)
    built = make_network(config, shape, record["data"]["num_classes"])
    built.set_weights(weights)
    record = trained(record, checkpoint.progress, checkpoint.supervision)
    saving.export_saved_model(built, output_dir, shape, record, _extras(run_dir))
    return record["trained"]["steps"]


def last_file(plan: Plan) -> str:
    """The file that is written last, and so marks a run as finished."""
    return saving.TORCH_DROP_IN_FILE if plan.is_pytorch else saving.KERAS_FILE


def write_models(
    plan: Plan, network: keras.Model, folder: files.PathLike, record: dict[str, Any]
) -> None:
    """Writes any drop-in, and for a Keras network the SavedModel and `model.keras`."""
    extras, shape = _extras(folder), record["data"]["image_shape"]
    if plan.is_pytorch:
        _write_state_dict(plan, network, files.join(folder, last_file(plan)), extras)
        return
    if source := drop_in_source(plan.config):
        path = files.join(folder, saving.DROP_IN_FILE)
        saving.save_keras(drop_in(source, network), path, extras)
    exported = files.join(folder, saving.SAVED_MODEL)
    saving.export_saved_model(network, exported, shape, record, extras)
    saving.save_keras(network, files.join(folder, saving.KERAS_FILE), extras)


def _write_state_dict(
    plan: Plan, network: keras.Model, path: str, extras: dict[str, bytes]
) -> None:
    from tf_crobust.models.torch import drop_in, trainable

    assert plan.start is not None
    state = trainable.state_dict_of(network)
    state = hub.own_weights(state) if plan.start.scales_pixels else state
    drop_in.write(state, path, extras | {saving.BASE_MODEL: str(plan.config.init_from).encode()})


def trained(
    record: dict[str, Any], progress: checkpoints.Progress, supervision: checkpoints.Supervision
) -> dict[str, Any]:
    """The record that an exported model carries."""
    steps = supervision.kept_step if supervision.original else progress.step
    return {**record, "trained": {"steps": steps, "seconds": round(progress.seconds, 1)}}


def _extras(run_dir: files.PathLike) -> dict[str, bytes]:
    path = files.join(run_dir, training_images.FILE)
    return {training_images.FILE: files.read_bytes(path)} if files.exists(path) else {}


def _config_of(settings: dict[str, Any]) -> TrainConfig:
    parts = {"data": DataConfig, "threat": ThreatModel}
    built = {name: records.build(kind, settings[name]) for name, kind in parts.items()}
    return records.build(TrainConfig, settings | built)
