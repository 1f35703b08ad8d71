"""Checkpoints: one `.npz` each, written atomically and checksummed by its zip format."""

import dataclasses
import json
import logging
import re
from typing import Any

import numpy as np

from tf_crobust.store import files, legacy, records
from tf_crobust.store.ownership import OwnedFolder

log = logging.getLogger(__name__)

FOLDER = "checkpoints"
_FORMAT = 1
_KEPT = 2
_NAME = re.compile(r"step-\d{9}\.npz")


@dataclasses.dataclass
class Progress:
    """How far a run has come. The step alone fixes the data order and every random draw.

    Args:
        history: a row for each epoch, and `batches` one for every so many steps.
    """

    step: int = 0
    seconds: float = 0.0
    epoch_sums: dict[str, float] = dataclasses.field(default_factory=dict)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    batches: list[dict[str, Any]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on."""

    progress: Progress
    weights: list[np.ndarray]
    optimizer: list[np.ndarray]


def save(run_dir: files.PathLike, checkpoint: Checkpoint) -> None:
    """Writes a checkpoint, and removes older ones except the one before it."""
    name = f"step-{checkpoint.progress.step:09d}.npz"
    owned = OwnedFolder(run_dir)
    owned.write_arrays(
        f"{FOLDER}/{name}",
        {
            "format": _FORMAT,
            "progress": json.dumps(dataclasses.asdict(checkpoint.progress)),
            **{f"weight_{place}": array for place, array in enumerate(checkpoint.weights)},
            **{f"optimizer_{place}": array for place, array in enumerate(checkpoint.optimizer)},
        },
    )
    # A later checkpoint can only be a damaged one, so it does not count among those kept.
    for old in [other for other in _names(run_dir) if other <= name][:-_KEPT]:
        owned.remove(f"{FOLDER}/{old}")


def load_latest(run_dir: files.PathLike) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    for name in reversed(_names(run_dir)):
        path = files.join(run_dir, FOLDER, name)
        try:
            arrays = files.read_arrays(path)
        except files.DamagedFileError:
            log.warning("Skipping %s, which is damaged.", path)
            continue
        with records.naming_damage(path):
            files.check_format(path, int(arrays["format"]), _FORMAT)
            progress = records.build(Progress, json.loads(str(arrays["progress"])))
            legacy.update_history(progress.history)
            return Checkpoint(progress, _numbered(arrays, "weight"), _numbered(arrays, "optimizer"))
    return None


def _names(run_dir: files.PathLike) -> list[str]:
    return [name for name in files.names_in(files.join(run_dir, FOLDER)) if _NAME.fullmatch(name)]


def _numbered(arrays: dict[str, np.ndarray], prefix: str) -> list[np.ndarray]:
    count = sum(key.startswith(prefix) for key in arrays)
    return [arrays[f"{prefix}_{place}"] for place in range(count)]
