"""Find results on disk, and sort them into those that may be ranked together."""

import dataclasses
import itertools
import json
import os
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tf_crobust import results
from tf_crobust.config import DEFENSES, WITHOUT_BETA
from tf_crobust.errors import UserError
from tf_crobust.findings import Finding
from tf_crobust.results import Results, search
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
Sources = Sequence[files.PathLike | Results] | Mapping[str, files.PathLike | Results]
_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One evaluation.

    Args:
        name: the user's, or else its folder without the prefix that all the folders share.
        is_named: whether the user gave it by itself, and not within a folder of several.
    """

    name: str
    results: Results
    stability: Stability | None = None
    folder: str | None = None
    is_named: bool = True

    def with_verdicts(self) -> Results:
        """Its results, with each example's verdicts."""
        return self.results.with_verdicts(self.folder) if self.folder else self.results

    @property
    def training(self) -> dict:
        """How its model was trained; empty if tf_crobust did not train it."""
        return self.results.training or {}

    @property
    def attack_settings(self) -> str:
        """Text that is equal for evaluations that searched equally hard."""
        return json.dumps(search.described(self.results.settings, self.results.attack_version))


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
        figures = [entry.results.figures.get(column) for entry in self.entries]
        return [figure for figure in figures if figure is not None]

    def mean(self, column: str) -> float | None:
        """The mean over its seeds, rounded so that equal means tie; None if not measured."""
        accuracies = self.accuracies(column)
        return round(statistics.fmean(accuracies), 12) if accuracies else None


@dataclasses.dataclass(frozen=True)
class Group:
    """Lines under one threat model, on the same examples, and with the same idea of a mistake."""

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
        origin += " without labels" * (found.measure == "stability")
        return f"{found.num_examples:,} examples{origin} ({digest}); {found.conditions}"

    @property
    def findings(self) -> dict[Finding, list[str]]:
        """Each finding of its evaluations, with the names of those that have it."""
        names: dict[Finding, list[str]] = {}
        for entry in self.entries:
            of_stability = entry.stability.warnings if entry.stability else ()
            further = [text for text in of_stability if text not in entry.results.warnings]
            for finding in (*entry.results.findings, *(Finding("untyped", t) for t in further)):
                names.setdefault(finding, []).append(entry.name)
        return names

    @property
    def attacked_alike(self) -> bool:
        """Whether all its models met the same search, so that a best may be marked."""
        return len({entry.attack_settings for entry in self.entries}) == 1


def read_groups(folders: Sources) -> list[Group]:
    """From folders, from results in memory, or from a mapping of names to such results."""
    folders = [folders] if isinstance(folders, str | os.PathLike | Results) else folders
    if not folders:
        raise UserError("There is nothing to compare: give at least one result.")
    names = list(folders) if isinstance(folders, Mapping) else [None] * len(folders)
    sources: Any = list(folders.values() if isinstance(folders, Mapping) else folders)
    entries = _read(names, sources)
    groups = _split(
        entries,
        lambda entry: (
            entry.results.threat,
            entry.results.fingerprints["examples_fingerprint"],
            entry.results.criterion,
            entry.results.settings["threshold"],
        ),
    )
    return [Group(_lines(group)) for group in groups]


def _read(names: Sequence[str | None], sources: Sequence[files.PathLike | Results]) -> list[Entry]:
    """In the user's order. A folder that is reached twice counts once."""
    found = [[] if isinstance(source, Results) else _find(source) for source in sources]
    paths = dict.fromkeys(path for within in found for path, _ in within)
    if len(paths) > MOST_RESULTS:
        raise UserError(f"A report holds at most {MOST_RESULTS:,} results: name fewer folders.")
    shared = len(os.path.commonprefix([path.split("/")[:-1] for path in paths]))
    entries: dict[Hashable, Entry] = {}
    for number, (name, source, within) in enumerate(zip(names, sources, found, strict=True), 1):
        if isinstance(source, Results):
            entries[number] = Entry(name or f"{source.model_name} ({number})", source)
        for path, is_alone in within:
            title = name if name and is_alone else path.split("/", shared)[-1]
            stored = Results.load(path, arrays=False), Stability.load(path)
            entries.setdefault((name, path), Entry(title, *stored, path, is_alone))
    return list(entries.values())


def _find(folder: files.PathLike) -> list[tuple[str, bool]]:
    """Each evaluation in a folder, and whether it is the only one there."""
    path = files.absolute(folder).replace(os.sep, "/").removesuffix(f"/{results.RECORD}")
    if not files.gfile.isdir(path):
        raise UserError(f"There is no folder at {folder}.")
    within = list(itertools.islice(_evaluations_in(path.rstrip("/"), _DEPTH), MOST_RESULTS + 1))
    if not within:
        raise UserError(f"{folder} holds no finished evaluation: it has no {results.RECORD}.")
    is_study = files.exists(path, "study.json")
    return [(each, len(within) == 1 and not is_study) for each in within]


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
    """Pools the runs that differ only in their seed, and gives each line a title of its own.

    Results that the user named keep their names and their order. Others go by their defences.
    """

    def recipe(entry: Entry) -> Hashable:
        same = {
            key: value for key, value in entry.training.items() if key not in ("seed", "seconds")
        }
        return json.dumps(same, sort_keys=True), entry.attack_settings

    lines, order = [], {id(entry): place for place, entry in enumerate(entries)}
    for alike in _split(entries, recipe):
        seeds = {entry.training.get("seed") for entry in alike}
        for pooled in [alike] if len(seeds) == len(alike) else [[entry] for entry in alike]:
            defense = pooled[0].training.get("defense", "")
            norm = NORMS[pooled[0].training.get("threat", {}).get("norm", "linf")]
            title = DEFENSE_NAMES.get(defense, "").replace(NORMS["linf"], norm)
            is_named = len(pooled) == 1 and pooled[0].is_named
            lines.append(Line(pooled[0].name if is_named or not title else title, pooled))
    distinct = [
        line if len(twins) == 1 else Line(f"{line.title} ({line.entries[0].name})", line.entries)
        for twins in _split(lines, lambda line: line.label)
        for line in twins
    ]
    if all(entry.is_named for entry in entries):
        return sorted(distinct, key=lambda line: order[id(line.entries[0])])
    places = {defense: place for place, defense in enumerate(DEFENSES)}
    return sorted(
        distinct, key=lambda line: (places.get(line.defense or "", len(places)), line.beta or 0)
    )
