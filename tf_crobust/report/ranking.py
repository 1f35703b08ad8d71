"""Rank groups of results: their scores, and the text, Markdown, LaTeX and CSV that show them."""

import json
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from tf_crobust.config import ATTACK_THREATS, STUDY_ATTACKS
from tf_crobust.data.classes import listed
from tf_crobust.findings import Severity
from tf_crobust.report.entries import Group, Line
from tf_crobust.report.tables import LATEX_PREAMBLE, Score, Table
from tf_crobust.report.words import THREAT_NAMES
from tf_crobust.results import interval
from tf_crobust.runtime.progress import duration

_WORST = {f"robust_{threat}": f"Worst {name}" for threat, name in THREAT_NAMES.items()}
_PROVED = {f"certified_{threat}": f"Proved {name}" for threat, name in THREAT_NAMES.items()}
COLUMN_NAMES = {
    "clean": "Clean",
    "aaa": "AAA",
    "pgd": "PGD",
    "rt": "RT",
    "aaa_union_rt": "AAA∪RT",
    "pgd_union_rt": "PGD∪RT",
    "aaa_comp_rt": "AAA∘RT",
    "pgd_comp_rt": "PGD∘RT",
    "aaa_comp_rt_kl": "AAA∘RT, KL",
    "pgd_comp_rt_kl": "PGD∘RT, KL",
    **_WORST,
    **_PROVED,
}
_LEGEND = (
    " in %, with its 95% interval over the choice of examples. A line of several seeds has "
    "their mean ± the standard deviation between them, and an interval that spans those of all. "
    "Worst is the worst case, example by example, over all breaks within a threat."
)
UNLIKE_GROUPS = (
    "These results come from different threat models or different examples, so they are ranked "
    "apart. Do not compare figures across the tables."
)
UNLIKE_ATTACKS = (
    "These models met different attacks or efforts, or different versions of the attacks, so no "
    "best is marked: a weaker search gives a higher figure."
)


def legend(groups: Sequence[Group]) -> str:
    """How to read their tables."""
    return _measure(groups) + _LEGEND


def by_threat(group: Group) -> Table:
    """A column for each threat, under attack and proved."""
    return _table(group, _scores(group, ["clean", *_WORST, *_PROVED]))


def by_attack(group: Group) -> Table | None:
    """A column for each named attack; None if none ran."""
    scores = _scores(group, ["clean", *_attacks(group)])
    return _table(group, scores) if set(scores.columns) - {"clean"} else None


def as_text(groups: Sequence[Group]) -> str:
    """The headline tables for a terminal."""
    parts = [textwrap.fill(note, 100) for note in _opening(groups)]
    for group in groups:
        parts += [group.heading, str(_table(group, _headline(group)))]
        findings = [
            f"{finding} ({listed(names)})"
            for finding, names in group.findings.items()
            if finding.severity is not Severity.NOTE
        ]
        parts += [textwrap.fill(note, 100) for note in (*_notes(group), *findings)]
    pooled = any(len(line.entries) > 1 for group in groups for line in group.lines)
    spread = " ± the standard deviation between seeds" * pooled
    closing = f"{_measure(groups)} in %{spread}; * marks the best of a column."
    return "\n\n".join([*parts, closing])


def as_markdown(groups: Sequence[Group]) -> str:
    """The content of `table.md`."""
    parts = _opening(groups)
    for group in groups:
        parts += [_table(group, _headline(group)).markdown(group.heading), *_notes(group)]
    return "\n\n".join([*parts, legend(groups)]) + "\n"


def as_latex(groups: Sequence[Group]) -> str:
    """The content of `table.tex`."""
    parts = [LATEX_PREAMBLE]
    for group in groups:
        caption = " ".join(
            [f"{group.heading}.", legend([group]), *_opening(groups), *_notes(group)]
        )
        parts.append(_table(group, _headline(group)).latex(caption))
    return "\n".join(parts) + "\n"


def as_records(groups: Sequence[Group]) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns and rows of `table.csv`."""
    records = [record for group in groups for record in _records(group)]
    return list(dict.fromkeys(name for record in records for name in record)), records


def _scores(group: Group, columns: list[str]) -> pd.DataFrame:
    """A row of `Score`s for each line. Columns that no line has are left out."""
    columns = [name for name in columns if name != "clean" or group.sample.measure == "accuracy"]
    scores = pd.DataFrame({name: _column(group, name) for name in columns}, dtype=object)
    return scores.dropna(axis="columns", how="all")


def _column(group: Group, name: str) -> list[Score | None]:
    count, ranked = group.sample.num_examples, group.attacked_alike and len(group.lines) > 1
    top = max(line.mean(name) or 0 for line in group.lines)

    def score(line: Line) -> Score | None:
        if (mean := line.mean(name)) is None:
            return None
        seeds = line.accuracies(name)
        low, high = interval(min(seeds), count)[0], interval(max(seeds), count)[1]
        spread = statistics.stdev(seeds) if len(seeds) > 1 else None
        return Score(mean, low, high, spread, best=ranked and mean == top > 0)

    return [score(line) for line in group.lines]


def _attacks(group: Group) -> list[str]:
    own = [name for entry in group.entries for name in entry.results.settings["own_attacks"]]
    return [*STUDY_ATTACKS, *ATTACK_THREATS, *own]


def _headline(group: Group) -> pd.DataFrame:
    """The named attacks, the worst cases and the proofs. Without `standard`, one worst case."""
    worst = [name for name in _WORST if any(line.accuracies(name) for line in group.lines)]
    if not any("standard" in entry.results.witness_sets for entry in group.entries):
        worst = worst[-1:]
    return _scores(group, ["clean", *_attacks(group), *worst, *_PROVED])


def _table(group: Group, scores: pd.DataFrame) -> Table:
    rows = [
        [
            line.title + f" ({len(line.entries)} seeds)" * (len(line.entries) > 1),
            "" if line.beta is None else f"{line.beta:g}",
            *cells,
            "" if line.seconds is None else duration(line.seconds),
        ]
        for line, cells in zip(group.lines, scores.to_numpy(), strict=True)
    ]
    titles = [COLUMN_NAMES.get(name, name) for name in scores.columns]
    table = Table(["Model", "β", *titles, "Training"], rows)
    unused = [name for name in ("β", "Training") if not table.frame[name].any()]
    table.frame = table.frame.drop(columns=unused)
    return table


def _records(group: Group) -> Iterator[dict[str, Any]]:
    found = group.sample
    for line, (_, row) in zip(group.lines, _headline(group).iterrows(), strict=True):
        scores = row.dropna()
        record = {
            "model": line.title,
            "defense": line.defense,
            "beta": line.beta,
            "seeds": len(line.entries),
            "training_seconds": line.seconds,
            **found.threat.record(),
            "num_examples": found.num_examples,
            "examples_fingerprint": found.fingerprints["examples_fingerprint"],
            "measure": found.measure,
            "attack_version": line.entries[0].results.attack_version,
            "best_in": " ".join(name for name, score in scores.items() if score.best),
        }
        if "transforms" in record:
            record["transforms"] = json.dumps(record["transforms"])
        for name, score in scores.items():
            record[name] = round(score.accuracy, 6)
            for part in ("low", "high", "spread"):
                if (value := getattr(score, part)) is not None:
                    record[f"{name}_{part}"] = round(value, 6)
        yield record


def _measure(groups: Sequence[Group]) -> str:
    return " or ".join(sorted({group.sample.measure for group in groups})).capitalize()


def _opening(groups: Sequence[Group]) -> list[str]:
    return [UNLIKE_GROUPS] if len(groups) > 1 else []


def _notes(group: Group) -> list[str]:
    return [] if group.attacked_alike else [UNLIKE_ATTACKS]
