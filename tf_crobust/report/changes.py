"""What changed between two models on the same images, for the terminal and for the page."""

import dataclasses
import textwrap

import numpy as np

from tf_crobust.report import figures, words
from tf_crobust.report.entries import Group
from tf_crobust.report.tables import Table
from tf_crobust.results import AT_RANDOM, VERDICTS, Results, paired
from tf_crobust.store import files

_MOST_MODELS, _MOST_CLASSES = 8, 30


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two named results, with their verdicts."""

    names: tuple[str, str]
    before: Results
    after: Results

    @property
    def heading(self) -> str:
        """Which way the differences run."""
        return "From {} to {}".format(*self.names)

    @property
    def unlike(self) -> str:
        """Why only clean figures are compared, if that is so."""
        if not (differences := paired.differences(self.before, self.after)):
            return ""
        return (
            f"Figures under attack are not compared, as the two differ in {', '.join(differences)}."
        )

    @property
    def columns(self) -> dict[str, str]:
        """The title of each figure that both have, by the name of its verdicts."""
        threat, named = self.before.threat, [n for n in self.before.accuracy if n != "clean"]
        titles = (
            {"clean": words.title("clean", threat)} if self.before.measure == "accuracy" else {}
        )
        if not self.unlike:
            titles[AT_RANDOM] = words.title(AT_RANDOM, threat)
            titles |= {name: words.stage_name(name) for name in named}
            titles |= {f"robust_{t}": words.title(t, threat) for t in self.before.searched}
        titles |= {
            f"certified_{t}": f"Proved {words.THREAT_NAMES[t]}" for t in self.before.certified
        }
        both = self.before.figures.keys() & self.after.figures.keys()
        return {name: title for name, title in titles.items() if name in both}

    @property
    def changes(self) -> dict[str, paired.Change]:
        """Each of those figures' change, by its title."""
        return {
            title: paired.Change.between(self.before, self.after, name)
            for name, title in self.columns.items()
        }

    def by_class(self) -> Table | None:
        """The clean figure and that of the widest threat, with the greatest losses first."""
        worst = [name for name in self.columns if name.startswith("robust_")][-1:]
        if self.before.measure == "stability":  # The classes are then each model's own answers.
            return None
        labels, rows = self.before.verdicts["label"], []
        for label in np.unique(labels):
            pairs = [
                [
                    found.verdicts[name][labels == label].mean()
                    for found in (self.before, self.after)
                ]
                for name in ("clean", *worst)
            ]
            cells = [f"{100 * old:.0f} → {100 * new:.0f}" for old, new in pairs]
            name, count = self.before.class_name(label), np.sum(labels == label)
            rows.append((np.diff(pairs[-1])[0], [name, count, *cells]))
        titles = [words.THREAT_NAMES[name.removeprefix("robust_")] for name in worst]
        shown = [row for _, row in sorted(rows, key=lambda row: row[0])[:_MOST_CLASSES]]
        title = "Class" if len(shown) == len(rows) else f"The {len(shown)} that gain least"
        return Table([title, "Images", "clean", *titles], shown)

    def as_text(self) -> str:
        """A table of the changes, and one by class."""
        rows = [
            [
                title,
                *(f"{figure:.1%}" for figure in change[:2]),
                *(change.points, change.gained, change.lost),
                change.verdict,
            ]
            for title, change in self.changes.items()
        ]
        table = Table([self.heading, "Before", "After", "Change", "Gained", "Lost", "Test"], rows)
        parts = table, self.by_class(), textwrap.fill(self.unlike, 100)
        return "\n\n".join(map(str, filter(None, parts)))


def pairs(group: Group) -> list[Pair]:
    """The first model against each other one, unless the group is a study or pools its seeds."""
    is_pooled = len(group.entries) > len(group.lines)
    is_named = all(entry.is_named for entry in group.entries) or len(group.lines) == 2
    if is_pooled or not is_named or not 1 < len(group.lines) <= _MOST_MODELS:
        return []
    if any(e.folder and not files.exists(e.folder, VERDICTS) for e in group.entries):
        return []  # A record alone is enough for the tables.
    (name, first), *others = ((line.title, line.entries[0].with_verdicts()) for line in group.lines)
    return [Pair((name, other), first, found) for other, found in others]


def overlaid_curves(group: Group) -> list[bytes]:
    """A chart for each curve that several of the models have."""
    charts = []
    for name in dict.fromkeys(name for entry in group.entries for name in entry.results.curves):
        models = {line.label: line.entries[0].results for line in group.lines}
        models = {label: found for label, found in models.items() if name in found.curves}
        if 1 < len(models) <= _MOST_MODELS:
            charts.append(figures.curves(models, [name]))
    return charts
