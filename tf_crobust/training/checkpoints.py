"""Checkpoints: one `.npz` each, written atomically and checksummed by its zip format."""

import dataclasses
import json
import logging
import re
from typing import Any

import numpy as np

from tf_crobust.errors import NoGainError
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


@dataclasses.dataclass
class Supervision:
    """What a run's validations have shown, and how its course has changed as a result.

    Args:
        clean_share: the share of the training images that stay clean.
        offsets: added to each class's logit in the loss.
        original: when hardening, the first model's verdicts.
        original_on_test: its clean verdicts on test images, if it was trained on the others.
        kept_step: the step of the weights to go back to, and `kept_robustness` their figure.
        last_loss: what was wrong with the last checkpoint that gained and was passed over.
        collapses: how often the run went back, each time to half its learning rate.
        was_constant: whether its present weights gave one answer at the last validation.
        refusal: why no model may be written from this checkpoint.
    """

    clean_share: float = 0.0
    offsets: list[float] = dataclasses.field(default_factory=list)
    original: list[list[bool]] = dataclasses.field(default_factory=list)
    original_on_test: list[bool] = dataclasses.field(default_factory=list)
    kept_step: int = 0
    kept_robustness: float = 0.0
    last_loss: str | None = None
    has_learnt: bool = False
    best_under_pgd: float = 0.0
    collapses: int = 0
    was_constant: bool = False
    takes_more_steps: bool = False
    refusal: str | None = None

    def handed_back(self, last: list[np.ndarray], kept: list[np.ndarray]) -> list[np.ndarray]:
        """The weights of any model that is written from the run."""
        if self.refusal:
            raise NoGainError(self.refusal)
        return kept if self.original else last


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on."""

    progress: Progress
    weights: list[np.ndarray]
    optimizer: list[np.ndarray]
    supervision: Supervision = dataclasses.field(default_factory=Supervision)
    kept: list[np.ndarray] = dataclasses.field(default_factory=list)


def save(run_dir: files.PathLike, checkpoint: Checkpoint) -> None:
    """Writes a checkpoint, and removes older ones except the one before it."""
    name = f"step-{checkpoint.progress.step:09d}.npz"
    owned = OwnedFolder(run_dir)
    owned.write_arrays(
        f"{FOLDER}/{name}",
        {
            "format": _FORMAT,
            "progress": json.dumps(dataclasses.asdict(checkpoint.progress)),
            "supervision": json.dumps(dataclasses.asdict(checkpoint.supervision)),
            **_with_numbers(checkpoint.weights, "weight"),
            **_with_numbers(checkpoint.optimizer, "optimizer"),
            **_with_numbers(checkpoint.kept, "kept"),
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
            state = records.build(Supervision, json.loads(str(arrays.get("supervision", {}))))
            weights, optimizer, kept = (
                _numbered(arrays, n) for n in ("weight", "optimizer", "kept")
            )
            return Checkpoint(progress, weights, optimizer, state, kept)
    return None


def _names(run_dir: files.PathLike) -> list[str]:
    return [name for name in files.names_in(files.join(run_dir, FOLDER)) if _NAME.fullmatch(name)]


def _with_numbers(arrays: list[np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {f"{prefix}_{place}": array for place, array in enumerate(arrays)}


def _numbered(arrays: dict[str, np.ndarray], prefix: str) -> list[np.ndarray]:
    count = sum(key.startswith(prefix) for key in arrays)
    return [arrays[f"{prefix}_{place}"] for place in range(count)]
