"""What an evaluation found, and the files that hold it."""

import dataclasses
from typing import Any

import numpy as np
from scipy import stats

from tf_crobust import files
from tf_crobust.attacks.witnesses import Witnesses
from tf_crobust.errors import UserError
from tf_crobust.threat import ThreatModel

FORMAT = 1
RECORD, VERDICTS, EXHIBITS, WITNESSES = "results.json", "verdicts.npz", "exhibits.npz", "witnesses"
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
        verdicts: per example: `label`, `clean`, each attack, and `robust_` with each threat.
        exhibits: the clean images and the wrong classes of the witnesses that the page shows.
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

    @property
    def threat(self) -> ThreatModel:
        return ThreatModel(**self.settings["threat"])

    @property
    def searched(self) -> dict[str, float]:
        """The robust accuracies that are not None."""
        return {name: value for name, value in self.robust_accuracy.items() if value is not None}

    def save(self, folder: files.PathLike) -> None:
        """The record comes last: it marks the evaluation as finished."""
        for name, found in self.witnesses.items():
            files.write_arrays(files.join(folder, WITNESSES, f"{name}.npz"), found.as_arrays())
        files.write_arrays(files.join(folder, VERDICTS), self.verdicts)
        files.write_arrays(files.join(folder, EXHIBITS), self.exhibits)
        record = {name: value for name, value in vars(self).items() if name not in _ARRAY_FIELDS}
        files.write_json(files.join(folder, RECORD), {"format": FORMAT, **record})

    @classmethod
    def load(cls, folder: files.PathLike, arrays: bool = True) -> "Results":
        """Without `arrays` it reads the record alone, which is all that a table needs."""
        path = files.join(folder, RECORD)
        if not files.gfile.exists(path):
            raise UserError(f"{folder} holds no finished evaluation: it has no {RECORD}.")
        record = files.read_json(path, FORMAT)
        names = [field.name for field in dataclasses.fields(cls) if field.name not in _ARRAY_FIELDS]
        if missing := [name for name in names if name not in record]:
            raise UserError(f"{path} lacks {missing[0]}: evaluate again in a new folder.")
        fields = {name: record[name] for name in names}
        if not arrays:
            return cls(**fields, verdicts={}, exhibits={}, witnesses={})
        return cls(
            **fields,
            verdicts=files.read_arrays(files.join(folder, VERDICTS)),
            exhibits=files.read_arrays(files.join(folder, EXHIBITS)),
            witnesses={
                name: _read_witnesses(files.join(folder, WITNESSES, f"{name}.npz"))
                for name in record["witness_sets"]
            },
        )


def _read_witnesses(path: str) -> Witnesses:
    try:
        return Witnesses.from_arrays(files.read_arrays(path))
    except KeyError as error:
        raise UserError(f"{path} lacks the array {error}.") from error
