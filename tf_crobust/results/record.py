"""The results of one evaluation."""

import dataclasses
import functools
import importlib
import json
import re
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import stats

from tf_crobust.config import ATTACK_VERSION
from tf_crobust.criterion import Criterion
from tf_crobust.errors import UserError
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.findings import Finding
from tf_crobust.models import identity
from tf_crobust.proofs.record import Proofs
from tf_crobust.results import arrays as checks
from tf_crobust.results import classes, paths, search
from tf_crobust.results.arrays import AT_RANDOM
from tf_crobust.results.means import mean_interval
from tf_crobust.store import files, legacy, records
from tf_crobust.store.ownership import OwnedFolder
from tf_crobust.threat import THREATS, ThreatModel

FORMAT = 1
RECORD, VERDICTS, EXHIBITS, WITNESSES = "results.json", "verdicts.npz", "exhibits.npz", "witnesses"
PROOFS, DETAILS = "proofs.npz", "details.npz"
UNFINISHED, COMPARISON, PAGE = "progress/job.json", "report.json", "report.html"
ARRAYS = (VERDICTS, EXHIBITS, DETAILS)
_FILES_OF_A_RUN = ("saved_model", "model.keras")
_ARRAY_FIELDS = ("verdicts", "exhibits", "witnesses", "details")
# A program that reads the file must not take a figure without labels for an accuracy.
_STABILITY_KEYS = {
    "accuracy": "stability_by_attack",
    "robust_accuracy": "stability",
    "certified_accuracy": "certified_stability",
    "random_accuracy": "random_stability",
}


@functools.lru_cache(4096)  # A thousand classes have few distinct figures.
def interval(accuracy: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval. It covers the choice of examples, not the strength of the attack."""
    low, high = stats.binomtest(round(accuracy * count), count).proportion_ci(method="wilson")
    return float(low), float(high)


def _report() -> Any:
    """It draws results, and so lies above this package. The gate never needs to load it."""
    return importlib.import_module("tf_crobust.report")


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """What an evaluation found: the fields of `results.json`, and the arrays beside it.

        print(results.summary())
        results.robust_accuracy["composition"]

    Args:
        accuracy: a fraction for `clean` and for each attack that was asked for by name; None if
            it is withheld.
        robust_accuracy: for each threat the worst case over all breaks; None if it was not
            searched, or is withheld.
        noticed: the findings about the model and the data; `findings` has them all.
        curves: for each, lists of `budget` and `accuracy`, and the `median` of the least budgets
            that break the correct examples; None if over half stand at the limit.
        witness_sets: for each set of witnesses, the threat and the budgets that it stays within.
        training: the settings and seconds of the run that made the model, if it is ours.
        verdicts: per example: `label`, `clean`, each attack, and `robust_` and `certified_` with
            each threat; and `at_random`, the share of its draws on which the model is right.
        exhibits: the clean images and the wrong classes of the witnesses that the page shows.
        attack_version: of `standard` and its attacks. Only figures of one version compare.
        certified_accuracy: for each threat the share that is proved robust; None if not tried.
        proving: the cells and seconds that proofs took, and what stopped the others.
        proofs: each example's proofs, if any were asked for.
        details: per example, for `clean` and each searched threat: `_margin`, the best wrong score
            less the true one; `_predicted`, the class; and for a threat `_stage`, what broke it.
            For each curve, `smallest_CURVE` is the least budget that broke it; NaN if none did.
            If `errors` left some of the given images out, `given_index` is its place among them.
        date: the day on which it finished, and `command` the command line, if it had one.
        search_precision: `bfloat16` if `standard` searched in that. Breaks are checked in float32.
        withheld: for each attack or `robust_THREAT` whose search was too weak for a figure, how
            many examples it `broke`, and the `cause`.
        random_accuracy: under transforms and noise that are drawn evenly within the limits. None
            if no draws were made, as in the results of earlier releases.
        random: the `draws` of each image, and that figure's 95% `interval`. `wrong_alone` has the
            mistakes in `tries_alone` with each limit alone, and `breaks_that_need` how many of the
            `breaks_examined` need each. Both list the costliest first.
    """

    num_examples: int
    accuracy: dict[str, Any]
    robust_accuracy: dict[str, float | None]
    passes: dict[str, int]
    noticed: list[Finding]
    stages: list[dict[str, Any]]
    curves: dict[str, dict[str, Any]]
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
    details: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    date: str | None = None
    command: str | None = None
    search_precision: str = "float32"
    withheld: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    random_accuracy: float | None = None
    random: dict[str, Any] | None = None

    def __repr__(self) -> str:
        at_random = {"random": self.figures[AT_RANDOM]} if self.random else {}
        figures = {"clean": self.accuracy["clean"], **at_random, **self.searched}
        figures |= {f"proved {threat}": figure for threat, figure in self.certified.items()}
        shown = [f"{name} {figure:.1%}" for name, figure in figures.items()]
        shown += [f"no figure for {name.removeprefix('robust_')}" for name in self.withheld]
        kind = "Results of" if self.measure == "accuracy" else "Stability on"
        return f"<{kind} {self.num_examples:,} examples: {', '.join(shown)}>"

    @property
    def measure(self) -> str:
        """What the figures are: `accuracy`, or `stability` if the images had no labels."""
        return "stability" if self.settings["own_answers"] else "accuracy"

    @property
    def figures(self) -> dict[str, float]:
        """Every figure that it gives, under the name of its verdicts."""
        worst = {f"robust_{threat}": value for threat, value in self.searched.items()}
        proved = {f"certified_{threat}": value for threat, value in self.certified.items()}
        named = {name: value for name, value in self.accuracy.items() if value is not None}
        drawn = {} if self.random_accuracy is None else {AT_RANDOM: self.random_accuracy}
        return named | drawn | worst | proved

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% interval of each of the `figures`."""
        drawn = {AT_RANDOM: tuple(self.random["interval"])} if self.random else {}
        return {n: interval(value, self.num_examples) for n, value in self.figures.items()} | drawn

    @property
    def by_class(self) -> dict[str, dict[str, Any]]:
        """By name: each class's number as `class`, its `examples`, `figures` and `intervals`."""
        entries: dict[str, dict[str, Any]] = {}
        for label, rows in classes.rows_of(self.verdicts["label"]).items():
            own = {name: self.verdicts[name][rows] for name in self.figures}
            figures = {name: float(values.mean()) for name, values in own.items()}
            intervals = {
                name: mean_interval(own[name]) if name == AT_RANDOM else interval(value, len(rows))
                for name, value in figures.items()
            }
            name = self.class_name(label)
            name += f" ({label})" * (name in entries)  # ImageNet has two cranes.
            entries[name] = {
                "class": label,
                "examples": len(rows),
                "figures": figures,
                "intervals": intervals,
            }
        return entries

    @property
    def weakest_classes(self) -> list[dict[str, Any]]:
        """Up to five classes that fare worst under the widest threat, and what they turn into."""
        threat = next(reversed(self.searched), None)
        if f"{threat}_predicted" not in self.details:
            return []
        columns = self.verdicts[f"robust_{threat}"], self.details[f"{threat}_predicted"]
        weakest = classes.weakest(self.verdicts["label"], *columns, self.class_name)
        return [{"threat": threat, **entry} for entry in weakest]

    def derived(self) -> dict[str, Any]:
        """The entries of `results.json` that only repeat what the verdicts say."""
        return {
            "intervals": self.intervals,
            "by_class": self.by_class,
            "weakest_classes": self.weakest_classes,
        }

    def to_dataframe(self) -> pd.DataFrame:
        """A pandas table with a row for each example: its `verdicts`, then its `details`."""
        table = pd.DataFrame(self.verdicts | self.details)
        if (indices := (self.settings["data"] or {}).get("indices")) is not None:
            table.insert(0, "index_in_split", indices)
        return table.rename_axis("example")

    @property
    def model_name(self) -> str:
        """The model's file or name without its folders, for a reader on another machine."""
        parts = re.split(r"[/\\]", self.settings["model"] or "a model in memory")
        # Only a run's folder is named after its model. Any other may be the working folder.
        passed_over = ("", ".", "..", *_FILES_OF_A_RUN * bool(self.training))
        names = [part for part in parts if part not in passed_over] or parts[-1:]
        # TensorFlow Serving numbers the versions within a model's folder.
        return "/".join(names[-2:] if names[-1].isdecimal() else names[-1:])

    @property
    def threat(self) -> ThreatModel:
        """The budgets."""
        return records.build(ThreatModel, self.settings["threat"])

    @property
    def criterion(self) -> Criterion:
        """The mistakes that count."""
        return Criterion.stored(self.settings["errors"])

    @property
    def conditions(self) -> str:
        """The budgets, and any threshold and chosen errors, in one line."""
        parts = [str(self.threat)]
        if threshold := self.settings["threshold"]:
            parts.append(
                f"{'' if self.class_names else 'class '}{self.class_name(1)} above {threshold:.7g}"
            )
        if errors := self.criterion.texts(self.class_names):
            parts.append(f"counting only {', '.join(errors)}")
        return "; ".join(parts)

    @property
    def searched(self) -> dict[str, float]:
        """The robust accuracies that are not None."""
        return {name: value for name, value in self.robust_accuracy.items() if value is not None}

    @property
    def certified(self) -> dict[str, float]:
        """The certified accuracies that are not None."""
        return {name: value for name, value in self.certified_accuracy.items() if value is not None}

    @property
    def findings(self) -> list[Finding]:
        """All that a reader should know, each with its `kind`, `text` and `severity`."""
        of_search = search.of_search(self.settings, self.attack_version, self.searched)
        is_explained = any(finding.kind == "permuted_classes" for finding in self.noticed)
        noticed = [f for f in self.noticed if not (is_explained and f.kind == "near_chance")]
        return [*noticed, *of_search]

    @property
    def warnings(self) -> list[str]:
        """The text of each finding."""
        return [finding.text for finding in self.findings]

    def exhibited(self, name: str) -> np.ndarray:
        """The rows of a set of witnesses that have `exhibits`."""
        return self.exhibits.get(f"{name}_rows", np.arange(len(self.exhibits[f"{name}_clean"])))

    def class_name(self, label: int) -> str:
        """The class's name, or else its number."""
        names = self.class_names or ()
        return names[label] if 0 <= label < len(names) else str(label)

    def summary(self) -> str:
        """The tables and findings that `crobust evaluate` prints."""
        return _report().as_text(self)

    def plot(self) -> Any:
        """A Matplotlib figure with a bar for each threat, and any curves."""
        return _report().figures.overview(self)

    def _repr_html_(self) -> str:
        return _report().page.as_html(self)

    def save(self, folder: files.PathLike, page: bool = True) -> None:
        """Writes the results and their page. A folder that holds other results is refused."""
        self.check_arrays()
        owned = OwnedFolder(folder)
        arrays = {f"{WITNESSES}/{name}.npz": w.as_arrays() for name, w in self.witnesses.items()}
        arrays |= {VERDICTS: self.verdicts, EXHIBITS: self.exhibits, DETAILS: self.details}
        arrays |= {PROOFS: self.proofs.as_arrays()} if self.proofs else {}
        owned.refuse_foreign(RECORD, *arrays, *[PAGE] * page)
        self._refuse_other_work(folder)
        for name, content in arrays.items():
            owned.write_arrays(name, content)
        keys = _STABILITY_KEYS if self.measure == "stability" else {}
        record = {keys.get(name, name): value for name, value in self._record(folder).items()}
        paths.remember(vars(self), folder)
        if not owned.has(RECORD):
            owned.write_json(RECORD, record | self.derived())
        if page:
            _report().write_page({self.model_name: self}, owned.path(PAGE))

    @classmethod
    def load(cls, folder: files.PathLike, arrays: bool = True) -> Self:
        """Without `arrays` it reads the record alone, which is all that a table needs."""
        path = files.join(folder, RECORD)
        if not files.gfile.exists(path):
            raise UserError(f"{folder} holds no finished evaluation: it has no {RECORD}.")
        with records.naming_damage(path):
            unread: dict[str, Any] = {name: {} for name in _ARRAY_FIELDS}
            record = paths.resolved(records.read(path), folder)
            record |= {name: record[key] for name, key in _STABILITY_KEYS.items() if key in record}
            stored = map(Finding.from_record, record["findings"])
            record["noticed"] = [each for each in stored if each.kind not in search.KINDS]
            found = records.pick(cls, record | unread | {"proofs": None})
            found._check_record()
        if not arrays:
            return found

        def read(name: str) -> dict[str, np.ndarray]:
            return files.read_arrays(files.join(folder, name))

        has_details = found.date and files.gfile.exists(files.join(folder, DETAILS))
        with records.naming_damage(folder):
            proofs = read(PROOFS) if found.proving else {}
            legacy.update_proofs(proofs, found.attack_version)
            checks.check_proofs(proofs, found.num_examples, found.attack_version)
            found = dataclasses.replace(
                found,
                details=read(DETAILS) if has_details else {},
                proofs=Proofs.from_arrays(proofs) if proofs else None,
                verdicts=read(VERDICTS),
                exhibits=read(EXHIBITS),
                witnesses={
                    name: Witnesses.from_arrays(read(f"{WITNESSES}/{name}.npz"))
                    for name in found.witness_sets
                },
            )
        found.check_arrays()
        return found

    def with_verdicts(self, folder: files.PathLike) -> Self:
        """A record that was loaded without arrays, with the verdicts from its folder."""
        verdicts = files.read_arrays(files.join(folder, VERDICTS))
        checks.check_columns("verdicts", verdicts, self.num_examples)
        return dataclasses.replace(self, verdicts=verdicts)

    def check_arrays(self) -> None:
        """Refuses an array of the wrong shape or type."""
        count, width = self.num_examples, len(self.threat.space.names)
        checks.check_columns("verdicts", self.verdicts, count)
        checks.check_columns("details", self.details, count)
        checks.check_exhibits(self.exhibits, width)
        checks.check_proofs(
            self.proofs.as_arrays() if self.proofs else {}, count, self.attack_version
        )
        for name, witnesses in self.witnesses.items():
            checks.check_set_name(name)
            checks.check_witnesses(name, witnesses.as_arrays(), count, width)

    def _record(self, folder: files.PathLike) -> dict[str, Any]:
        left_out = (*_ARRAY_FIELDS, "proofs", "noticed")
        fields = {name: value for name, value in vars(self).items() if name not in left_out}
        fields |= {"findings": [*map(vars, self.findings)], "warnings": self.warnings}
        return paths.made_relative(json.loads(json.dumps({"format": FORMAT, **fields})), folder)

    def _refuse_other_work(self, folder: files.PathLike) -> None:
        """Allows overwriting only identical results, or the unfinished run of this evaluation."""
        own, job = self._record(folder), files.join(folder, UNFINISHED)
        if files.gfile.exists(files.join(folder, RECORD)):
            is_free = Results.load(folder, arrays=False)._record(folder) == own
        elif files.gfile.exists(job):
            begun = records.read(job)
            theirs, ours = begun["fingerprints"], own["fingerprints"]
            is_free = begun["settings"]["threat"] == own["settings"]["threat"]
            is_free &= theirs["examples_fingerprint"] == ours["examples_fingerprint"]
            is_free &= identity.same_model(theirs, ours, "model") is not False
        else:
            is_free = not files.gfile.exists(files.join(folder, COMPARISON))
        if not is_free:
            raise UserError(f"{folder} already holds other results: choose another folder.")

    def _check_record(self) -> None:
        records.build(ThreatModel, self.settings["threat"])
        named = {name: value for name, value in self.accuracy.items() if name not in self.withheld}
        for name, figure in [*named.items(), *self.searched.items(), *self.certified.items()]:
            if not (isinstance(figure, int | float) and 0 <= figure <= 1):
                raise ValueError(f"the figure for {name} is {figure!r}, and no fraction")
        for name in self.witness_sets:
            checks.check_set_name(name)
        if self.random or self.random_accuracy is not None:
            checks.check_random(self.random_accuracy, self.random, self.threat.budget_names)
