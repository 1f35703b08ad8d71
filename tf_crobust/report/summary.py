"""The tables of one evaluation, for the terminal and for its page."""

import textwrap
from collections.abc import Callable, Mapping

import numpy as np

from tf_crobust.report import headline, words
from tf_crobust.report.tables import Table, percent
from tf_crobust.report.words import THREAT_NAMES
from tf_crobust.results import AT_RANDOM, Results, interval

_MOST_CLASSES = 100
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


def by_cause(found: Results) -> tuple[Table | None, str]:
    """The harm that each limit does, alone and in the breaks, and a sentence on the harmless."""
    if not found.random:
        return None, ""
    record, threat = found.random, found.threat
    columns = {
        "Wrong when alone": (record["wrong_alone"], record["tries_alone"]),
        "Needed in worst cases": (record["breaks_that_need"], record["breaks_examined"]),
    }
    columns = {title: pair for title, pair in columns.items() if pair[1]}
    harm = {n: sum(c[n] / most for c, most in columns.values()) for n in record["wrong_alone"]}
    rows = [
        [
            words.noun(name, threat),
            *(f"{counts[name]} of {most}" for counts, most in columns.values()),
        ]
        for name in sorted(filter(harm.get, harm), key=lambda name: -harm[name])
    ]
    others = words.listed([words.noun(name, threat) for name in harm if not harm[name]], "or")
    return Table(
        ["Change", *columns], rows
    ), others and f"These tries showed no harm from {others}."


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


def by_class(found: Results) -> Table:
    """Every class, or the weakest hundred."""
    labels = found.verdicts["label"]
    titles = {f"robust_{threat}": THREAT_NAMES[threat] for threat in found.searched}
    keys = ["clean", *titles] if found.measure == "accuracy" or not titles else list(titles)
    classes, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    shares = np.array([np.bincount(places, found.verdicts[key]) / counts for key in keys]).T
    shown = np.sort(np.argsort(shares.min(axis=1), kind="stable")[:_MOST_CLASSES])
    rows = [
        [found.class_name(classes[row]), counts[row], *(f"{share:.1%}" for share in shares[row])]
        for row in shown
    ]
    title = "Class" if len(shown) == len(classes) else f"The {len(shown)} weakest classes"
    return Table([title, "Examples", *(titles.get(key, key) for key in keys)], rows)


def with_intervals_by_class(found: Results) -> list[Table]:
    """Every figure of the weakest classes in %, in tables that fit a terminal."""
    entries = found.by_class
    keys = [key for key in found.figures if key != "clean" or found.measure == "accuracy"]
    weakest = sorted(entries, key=lambda name: min(entries[name]["figures"].values()))
    shown = {name: entry for name, entry in entries.items() if name in weakest[:_PRINTED_CLASSES]}
    title = "Class" if len(shown) == len(entries) else f"The {len(shown)} weakest classes"

    def heading(key: str) -> str:
        kind, _, threat = key.partition("_")
        if key in found.accuracy or key == AT_RANDOM:
            return "random" if key == AT_RANDOM else key
        return "proved " * (kind == "certified") + THREAT_NAMES[threat]

    def cell(entry: dict, key: str) -> str:
        low, high = entry["intervals"][key]
        return f"{entry['figures'][key]:.0%} ({100 * low:.0f}–{100 * high:.0f})"

    return [
        Table(
            [title, "Examples", *map(heading, some)],
            [[name, e["examples"], *(cell(e, key) for key in some)] for name, e in shown.items()],
        )
        for start in (range(0, len(keys), _PRINTED_FIGURES) if len(entries) > 1 else ())
        for some in [keys[start : start + _PRINTED_FIGURES]]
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
    tables += [*with_intervals_by_class(found), weakest_classes(found)]
    curves = "\n".join(words.curve(name, found) for name in found.curves)
    notes = [*[words.STABILITY] * (found.measure == "stability"), *map(str, found.findings)]
    notes.insert(0, headline.curves_to_try(found))
    opening = "\n".join(textwrap.fill(sentence, 100) for sentence in headline.sentences(found))
    shown = [heading, opening, *(str(table) for table in tables if table), curves]
    return "\n\n".join(filter(None, [*shown, *(textwrap.fill(text, 100) for text in notes)]))
