"""Find results on disk, and sort them into those that may be ranked together."""

import dataclasses
import json
import os
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tf_crobust import results
from tf_crobust.config import DEFENSES, WITHOUT_BETA
from tf_crobust.errors import UserError
from tf_crobust.results import Results
from tf_crobust.results.stability import Stability
from tf_crobust.store import files
from tf_crobust.threat import NORMS

MOST_RESULTS = 1000
DEFENSE_NAMES = {
    "natural": "Natural",
    "linf": "TRADES ℓ∞",
    "rt": "TRADES RT",
    "union": "TRADES ∪",
    "composition": "TRADES ∘",
    "all": "TRADES All",
    "joint": "Joint",
    "certified": "Certified",
}
_DEPTH = 2
_ATTACK_SETTINGS = ("attacks", "threats", "effort", "pgd_steps", "pgd_step_size", "aaa_schedule")
Sources = Sequence[files.PathLike | Results] | Mapping[str, Results]
_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One evaluation. `name` is its folder, without the prefix that all the folders share."""

    name: str
    results: Results
    stability: Stability | None = None

    @property
    def training(self) -> dict:
        """How its model was trained; empty if tf_crobust did not train it."""
        return self.results.training or {}

    @property
    def figures(self) -> dict[str, float | None]:
        """Its accuracies, by the names of a table's columns."""
        worst = {f"robust_{threat}": value for threat, value in self.results.searched.items()}
        proved = {f"certified_{threat}": value for threat, value in self.results.certified.items()}
        return self.results.accuracy | worst | proved

    @property
    def warnings(self) -> list[str]:
        """The warnings of its results and of its stability measurement, without repeats."""
        of_stability = self.stability.warnings if self.stability else ()
        return list(dict.fromkeys([*self.results.cautions, *of_stability]))

    @property
    def attack_settings(self) -> str:
        """Text that is equal for evaluations that searched equally hard."""
        settings = self.results.settings
        values = [settings[name] for name in _ATTACK_SETTINGS]
        unordered = [sorted(value) if isinstance(value, list) else value for value in values]
        unordered += [settings["own_attacks"], settings["pixel_levels"]]
        return json.dumps([*unordered, settings["surrogate"] is None, self.results.attack_version])


@dataclasses.dataclass(frozen=True)
class Line:
    """One line of a table: evaluations that differ only in the training seed."""

    title: str
    entries: list[Entry]

    @property
    def defense(self) -> str | None:
        """The name of its defence, if its models are ours."""
        return self.entries[0].training.get("defense")

    @property
    def beta(self) -> float | None:
        """Its β, if its defence has one."""
        return None if self.defense in WITHOUT_BETA else self.entries[0].training.get("beta")

    @property
    def label(self) -> str:
        """Its title with its β."""
        return self.title if self.beta is None else f"{self.title}, β = {self.beta:g}"

    @property
    def seconds(self) -> float | None:
        """Its mean training time, if all its runs recorded one."""
        seconds: list[Any] = [entry.training.get("seconds") for entry in self.entries]
        return None if None in seconds else statistics.fmean(map(float, seconds))

    def accuracies(self, column: str) -> list[float]:
        """Each seed's figure for `clean`, an attack, `robust_THREAT` or `certified_THREAT`."""
        figures = [entry.figures.get(column) for entry in self.entries]
        return [figure for figure in figures if figure is not None]

    def mean(self, column: str) -> float | None:
        """The mean over its seeds, rounded so that equal means tie; None if not measured."""
        accuracies = self.accuracies(column)
        return round(statistics.fmean(accuracies), 12) if accuracies else None


@dataclasses.dataclass(frozen=True)
class Group:
    """Lines under one threat model, on the same examples."""

    lines: list[Line]

    @property
    def entries(self) -> list[Entry]:
        """The evaluations of all its lines."""
        return [entry for line in self.lines for entry in line.entries]

    @property
    def sample(self) -> Results:
        """Any one of its results, to read the threat and the examples from."""
        return self.lines[0].entries[0].results

    @property
    def heading(self) -> str:
        """Its examples and its budgets."""
        found = self.sample
        source = ((found.settings["data"] or {}).get("source") or {}).get("dataset")
        origin = f" of {os.path.basename(source)}" if source else ""
        digest = str(found.fingerprints["examples_fingerprint"])[:8]
        return f"{found.num_examples:,} examples{origin} ({digest}); {found.threat}"

    @property
    def attacked_alike(self) -> bool:
        """Whether all its models met the same search, so that a best may be marked."""
        return len({entry.attack_settings for entry in self.entries}) == 1


def read_groups(folders: Sources) -> list[Group]:
    """From folders, from results in memory, or from a mapping of names to such results."""
    folders = [folders] if isinstance(folders, str | os.PathLike | Results) else folders
    if not folders:
        raise UserError("There is nothing to compare: give at least one result.")
    if isinstance(folders, Mapping):
        entries = [Entry(name, found) for name, found in folders.items()]
    else:
        entries = _read([folder for folder in folders if not isinstance(folder, Results)])
        for number, found in enumerate(folders, 1):
            if isinstance(found, Results):
                entries.append(Entry(f"{found.model_name} ({number})", found))
    groups = _split(
        entries,
        lambda entry: (entry.results.threat, entry.results.fingerprints["examples_fingerprint"]),
    )
    return [Group(_lines(group)) for group in groups]


def _read(folders: Sequence[files.PathLike]) -> list[Entry]:
    paths = sorted(_find(folders))
    shared = len(os.path.commonprefix([path.split("/")[:-1] for path in paths]))
    return [
        Entry(path.split("/", shared)[-1], Results.load(path, arrays=False), Stability.load(path))
        for path in paths
    ]


def _find(folders: Sequence[files.PathLike]) -> set[str]:
    found: set[str] = set()
    for folder in folders:
        path = files.absolute(folder).replace(os.sep, "/").removesuffix(f"/{results.RECORD}")
        if not files.gfile.isdir(path):
            raise UserError(f"There is no folder at {folder}.")
        if not (within := set(_evaluations_in(path.rstrip("/"), _DEPTH))):
            raise UserError(f"{folder} holds no finished evaluation: it has no {results.RECORD}.")
        found |= within
        if len(found) > MOST_RESULTS:
            raise UserError(f"A report holds at most {MOST_RESULTS:,} results: name fewer folders.")
    return found


def _evaluations_in(folder: str, depth: int) -> Iterator[str]:
    if files.gfile.exists(files.join(folder, results.RECORD)):
        yield folder
    for name in files.names_in(folder) if depth else ():
        if files.gfile.isdir(inner := files.join(folder, name)):
            yield from _evaluations_in(inner, depth - 1)


def _split(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    parts: dict[Hashable, list[_Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


def _lines(entries: list[Entry]) -> list[Line]:
    """Pools the runs that differ only in their seed, and gives each line a title of its own."""

    def recipe(entry: Entry) -> Hashable:
        same = {
            key: value for key, value in entry.training.items() if key not in ("seed", "seconds")
        }
        return json.dumps(same, sort_keys=True), entry.attack_settings

    lines = []
    for alike in _split(entries, recipe):
        seeds = {entry.training.get("seed") for entry in alike}
        for pooled in [alike] if len(seeds) == len(alike) else [[entry] for entry in alike]:
            defense = pooled[0].training.get("defense", "")
            norm = NORMS[pooled[0].training.get("threat", {}).get("norm", "linf")]
            title = DEFENSE_NAMES.get(defense, "").replace(NORMS["linf"], norm)
            lines.append(Line(title or pooled[0].name, pooled))
    distinct = [
        line if len(twins) == 1 else Line(f"{line.title} ({line.entries[0].name})", line.entries)
        for twins in _split(lines, lambda line: line.label)
        for line in twins
    ]
    places = {defense: place for place, defense in enumerate(DEFENSES)}
    return sorted(
        distinct, key=lambda line: (places.get(line.defense or "", len(places)), line.beta or 0)
    )
