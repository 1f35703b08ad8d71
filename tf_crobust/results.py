"""What an evaluation found, and the files that hold it."""

import dataclasses
from typing import Any

import numpy as np
from scipy import stats

from tf_crobust import files
from tf_crobust.attacks.witnesses import Witnesses
from tf_crobust.bounds.proofs import Proofs
from tf_crobust.config import ATTACK_VERSION
from tf_crobust.errors import UserError
from tf_crobust.store import records
from tf_crobust.store.ownership import OwnedFolder
from tf_crobust.threat import THREATS, ThreatModel

FORMAT = 1
RECORD, VERDICTS, EXHIBITS, WITNESSES = "results.json", "verdicts.npz", "exhibits.npz", "witnesses"
PROOFS = "proofs.npz"
_ARRAY_FIELDS = ("verdicts", "exhibits", "witnesses")


def interval(accuracy: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval. It covers the choice of examples, not the strength of the attack."""
    low, high = stats.binomtest(round(accuracy * count), count).proportion_ci(method="wilson")
    return float(low), float(high)


@dataclasses.dataclass(frozen=True)
class Results:
    """The fields of `results.json`, and the arrays beside it; see docs/formats.md.

    Args:
        accuracy: a fraction for `clean` and for each attack that was asked for by name.
        robust_accuracy: for each threat the worst case over all breaks; None if not searched.
        witness_sets: for each set of witnesses, the threat and the budgets that it stays within.
        training: the settings and seconds of the run that made the model, if it is ours.
        verdicts: per example: `label`, `clean`, each attack, and `robust_` and `certified_` with
            each threat.
        exhibits: the clean images and the wrong classes of the witnesses that the page shows.
        attack_version: of `standard` and its attacks. Only figures of one version compare.
        certified_accuracy: for each threat the share that is proved robust; None if not tried.
        proving: the cells and seconds that proofs took, and what stopped the others.
        proofs: each example's proofs, if any were asked for.
    """

    num_examples: int
    accuracy: dict[str, float]
    robust_accuracy: dict[str, float | None]
    passes: dict[str, int]
    warnings: list[str]
    stages: list[dict[str, Any]]
    curves: dict[str, dict[str, list[float]]]
    witness_sets: dict[str, dict[str, Any]]
    class_names: list[str] | None
    training: dict[str, Any] | None
    settings: dict[str, Any]
    fingerprints: dict[str, str | None]
    versions: dict[str, str]
    seconds: float
    verdicts: dict[str, np.ndarray] = dataclasses.field(repr=False)
    exhibits: dict[str, np.ndarray] = dataclasses.field(repr=False)
    witnesses: dict[str, Witnesses] = dataclasses.field(repr=False)
    attack_version: int = ATTACK_VERSION
    certified_accuracy: dict[str, float | None] = dataclasses.field(
        default_factory=lambda: dict.fromkeys(THREATS)
    )
    proving: dict[str, Any] | None = None
    proofs: Proofs | None = dataclasses.field(default=None, repr=False)

    @property
    def threat(self) -> ThreatModel:
        return records.build(ThreatModel, self.settings["threat"])

    @property
    def searched(self) -> dict[str, float]:
        """The robust accuracies that are not None."""
        return {name: value for name, value in self.robust_accuracy.items() if value is not None}

    @property
    def certified(self) -> dict[str, float]:
        """The certified accuracies that are not None."""
        return {name: value for name, value in self.certified_accuracy.items() if value is not None}

    @property
    def cautions(self) -> list[str]:
        """The warnings, and one more if the attacks have since grown stronger."""
        if self.attack_version >= ATTACK_VERSION:
            return self.warnings
        return [*self.warnings, older_attacks(self.attack_version)]

    def save(self, folder: files.PathLike) -> None:
        """The record comes last: it marks the evaluation as finished."""
        owned = OwnedFolder(folder)
        arrays = {f"{WITNESSES}/{name}.npz": w.as_arrays() for name, w in self.witnesses.items()}
        arrays |= {VERDICTS: self.verdicts, EXHIBITS: self.exhibits}
        arrays |= {PROOFS: self.proofs.as_arrays()} if self.proofs else {}
        owned.refuse_foreign(RECORD, *arrays)
        for name, content in arrays.items():
            owned.write_arrays(name, content)
        record = {name: value for name, value in vars(self).items() if name not in _ARRAY_FIELDS}
        del record["proofs"]
        owned.write_json(RECORD, {"format": FORMAT, **record})

    @classmethod
    def load(cls, folder: files.PathLike, arrays: bool = True) -> "Results":
        """Without `arrays` it reads the record alone, which is all that a table needs."""
        path = files.join(folder, RECORD)
        if not files.gfile.exists(path):
            raise UserError(f"{folder} holds no finished evaluation: it has no {RECORD}.")
        with records.naming_damage(path):
            found = records.pick(cls, records.read(path) | {name: {} for name in _ARRAY_FIELDS})
            found._check_figures()
            names = list(found.witness_sets)
        if not arrays:
            return found
        return dataclasses.replace(
            found,
            proofs=_read_proofs(files.join(folder, PROOFS)) if found.proving else None,
            verdicts=files.read_arrays(files.join(folder, VERDICTS)),
            exhibits=files.read_arrays(files.join(folder, EXHIBITS)),
            witnesses={
                name: _read_witnesses(files.join(folder, WITNESSES, f"{name}.npz"))
                for name in names
            },
        )

    def _check_figures(self) -> None:
        for name, figure in [
            *self.accuracy.items(),
            *self.searched.items(),
            *self.certified.items(),
        ]:
            if not (isinstance(figure, int | float) and 0 <= figure <= 1):
                raise ValueError(f"the figure for {name} is {figure!r}, and no fraction")


def older_attacks(version: int | None) -> str:
    """The warning that goes with figures from an earlier version of the attacks."""
    which = "an earlier version" if version is None else f"version {version}"
    return (
        f"These figures are from {which} of the attacks. Version {ATTACK_VERSION} may find lower "
        "ones: measure again in a new folder before you compare."
    )


def _read_proofs(path: str) -> Proofs:
    with records.naming_damage(path):
        return Proofs.from_arrays(files.read_arrays(path))


def _read_witnesses(path: str) -> Witnesses:
    with records.naming_damage(path):
        return Witnesses.from_arrays(files.read_arrays(path))
