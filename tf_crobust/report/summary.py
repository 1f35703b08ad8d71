"""The tables of one evaluation, for the terminal and for its page."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_crobust.report import headline, words
from tf_crobust.report.tables import Score, Table, percent
from tf_crobust.report.words import THREAT_NAMES
from tf_crobust.results import AT_RANDOM, Results, interval

_MOST_CAUSES = 6
_PRINTED_CLASSES, _PRINTED_FIGURES = 12, 6


def _figure(found: Results, key: str, fraction: float | None) -> str:
    return "no figure" if key in found.withheld else percent(fraction)


def _with_interval(found: Results, key: str, fraction: float | None) -> list[str]:
    if fraction is None:
        return [_figure(found, key, None), ""]
    return [percent(fraction), _span(*interval(fraction, found.num_examples))]


def span_of(found: Results, column: str) -> str:
    """A figure's interval in %, if there is such a figure."""
    return _span(*found.intervals[column]) if column in found.figures else ""


def _span(low: float, high: float) -> str:
    return f"{100 * low:.1f}–{100 * high:.1f}"


def by_threat(found: Results) -> Table:
    """Each threat's accuracy with its interval, and the proved one if there are proofs."""
    rows = [
        [THREAT_NAMES.get(name, name), *_with_interval(found, f"robust_{name}", value)]
        for name, value in {"clean": found.accuracy["clean"], **found.robust_accuracy}.items()
    ]
    names = ["clean", *found.robust_accuracy]
    if found.random:
        names.insert(1, AT_RANDOM)
        rows.insert(1, ["random", percent(found.random_accuracy), span_of(found, AT_RANDOM)])
    shown = slice(found.measure == "stability", None)  # Each image is then right when clean.
    if not found.certified:
        return Table(["Threat", found.measure.capitalize(), "95% interval"], rows[shown])
    proved = [found.certified.get(name) for name in names]
    for row, figure in zip(rows, proved, strict=True):
        row += ["", ""] if figure is None else _with_interval(found, "", figure)
    return Table(["Threat", "Under attack", "95% interval", "Proved", "95% interval"], rows[shown])


def by_outcome(found: Results) -> Table:
    """How many examples are proved, broken or unknown, and what stopped the unknown ones."""
    rows = []
    by_search = found.proving["unknown"] if found.proving else {}
    for threat in filter(by_search.__contains__, THREAT_NAMES):
        unknown = by_search[threat]
        proved = round(found.certified[threat] * found.num_examples)
        counts = [proved, found.num_examples - proved - sum(unknown.values()), *unknown.values()]
        rows.append([THREAT_NAMES[threat], *(f"{count:,}" for count in counts)])
    return Table(
        ["Examples", "Proved", "Broken", "Unknown: bound too loose", "Unknown: out of cells"], rows
    )


def by_attack(found: Results, title: Callable[[str], str] = str) -> Table:
    """Each named attack's accuracy with its interval."""
    attacks = {name: value for name, value in found.accuracy.items() if name != "clean"}
    rows = [[title(name), *_with_interval(found, name, value)] for name, value in attacks.items()]
    return Table(["Attack", found.measure.capitalize(), "95% interval"], rows)


def by_cause(found: Results) -> Table | None:
    """The harm that the costliest limits do, alone and in the breaks."""
    if not (record := found.random):
        return None
    columns = {
        "Wrong when alone": (record["wrong_alone"], record["tries_alone"]),
        "Needed in worst cases": (record["breaks_that_need"], record["breaks_examined"]),
    }
    columns = {title: pair for title, pair in columns.items() if pair[1]}
    harm = {n: sum(c[n] / most for c, most in columns.values()) for n in record["wrong_alone"]}
    rows = [
        [words.noun(name, found.threat), *(f"{c[name]} of {most}" for c, most in columns.values())]
        for name in sorted(harm, key=lambda name: -harm[name])[:_MOST_CAUSES]
    ]
    title = "Change" if len(rows) == len(harm) else f"The {len(rows)} worst changes"
    return Table([title, *columns], rows) if columns else None


def by_stage(found: Results) -> Table:
    """What each stage attacked, broke and cost."""
    columns = ("attacked", "broken", "forward", "gradient")
    rows = [
        [
            words.stage(stage, found.threat),
            *(f"{stage[name]:,}" for name in columns),
            f"{stage['seconds']:.1f}",
        ]
        for stage in found.stages
        if stage["name"] not in ("clean", "probe", "weakness")
    ]
    return Table(["Stage", "Attacked", "Broken", "Forwards", "Gradients", "Seconds"], rows)


def by_class(
    found: Results, keys: Sequence[str], most: int, cell: Callable[[Score], Any] = lambda s: s
) -> Table:
    """These figures in %, with their intervals, for every class or for the `most` weakest."""
    entries = found.by_class
    weakest = sorted(entries, key=lambda name: min(entries[name]["figures"].values()))[:most]
    rows = [
        [name, e["examples"], *(cell(Score(e["figures"][k], *e["intervals"][k])) for k in keys)]
        for name, e in entries.items()
        if name in weakest
    ]

    def heading(key: str) -> str:
        kind, _, threat = key.partition("_")
        if key in found.accuracy or key == AT_RANDOM:
            return "random" if key == AT_RANDOM else key
        return "proved " * (kind == "certified") + THREAT_NAMES[threat]

    title = "Class" if len(rows) == len(entries) else f"The {len(rows)} weakest classes"
    return Table([title, "Examples", *map(heading, keys)], rows)


def class_figures(found: Results) -> list[str]:
    """The figures that are given by class: none for a single class."""
    keys = [key for key in found.figures if key != "clean" or found.measure == "accuracy"]
    return keys if len(np.unique(found.verdicts["label"])) > 1 else []


def _printed_by_class(found: Results) -> list[Table]:
    """In tables that fit a terminal."""

    def cell(score: Score) -> str:
        return f"{score.accuracy:.0%} ({100 * score.low:.0f}–{100 * score.high:.0f})"

    keys = class_figures(found)
    return [
        by_class(found, keys[start : start + _PRINTED_FIGURES], _PRINTED_CLASSES, cell)
        for start in range(0, len(keys), _PRINTED_FIGURES)
    ]


def weakest_classes(found: Results) -> Table:
    """The classes that fare worst under the widest threat, and what they are taken for."""
    entries = found.weakest_classes
    rows = [
        [
            entry["name"],
            f"{entry['standing']} of {entry['examples']}",
            ", ".join(f"{other['name']} ({other['examples']})" for other in entry["turns_into"]),
        ]
        for entry in entries
    ]
    under = f"Stand ({THREAT_NAMES[entries[0]['threat']]})" if entries else ""
    return Table(["Weakest classes", under, "Turn into"], rows)


def side_by_side(models: Mapping[str, Results]) -> Table:
    """A row for each model, and a column for each threat that any was searched under."""
    threats = [t for t in THREAT_NAMES if any(t in found.searched for found in models.values())]
    rows = [
        [
            name,
            found.num_examples,
            percent(found.accuracy["clean"]),
            found.random and percent(found.random_accuracy),
            *(_figure(found, f"robust_{t}", found.searched.get(t)) for t in threats),
        ]
        for name, found in models.items()
    ]
    return Table(["Model", "Images", "clean", "random", *(THREAT_NAMES[t] for t in threats)], rows)


def as_text(found: Results) -> str:
    """What `crobust evaluate` prints, with the answer first."""
    heading = f"{found.num_examples:,} examples; {found.conditions}"
    tables = [by_threat(found), by_outcome(found), by_attack(found), by_cause(found)]
    tables += [*_printed_by_class(found), weakest_classes(found)]
    curves = "\n".join(words.curve(name, found) for name in found.curves)
    notes = [*[words.STABILITY] * (found.measure == "stability"), *map(str, found.findings)]
    notes.insert(0, headline.curves_to_try(found))
    opening = "\n".join(textwrap.fill(sentence, 100) for sentence in headline.sentences(found))
    shown = [heading, opening, *(str(table) for table in tables if table), curves]
    return "\n\n".join(filter(None, [*shown, *(textwrap.fill(text, 100) for text in notes)]))
