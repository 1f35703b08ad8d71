"""The table that ranks a group of results, before it takes any one format."""

import dataclasses
import statistics
from typing import NamedTuple

from tf_crobust.config import ATTACK_THREATS, STUDY_ATTACKS
from tf_crobust.report.entries import Group, Line
from tf_crobust.report.tables import Table
from tf_crobust.report.words import THREAT_NAMES
from tf_crobust.results import interval
from tf_crobust.runtime.progress import duration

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
    **{f"robust_{threat}": f"Worst {name}" for threat, name in THREAT_NAMES.items()},
    **{f"certified_{threat}": f"Proved {name}" for threat, name in THREAT_NAMES.items()},
}
LEGEND = (
    "Accuracy in %, with its 95% interval over the choice of examples. A line of several seeds has "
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


class Cell(NamedTuple):
    """An accuracy, its interval, whether it is its column's best, and its spread over seeds."""

    accuracy: float
    low: float
    high: float
    best: bool = False
    spread: float | None = None

    @property
    def figure(self) -> str:
        """The accuracy in %, with the standard deviation between seeds if there are several."""
        mean = f"{100 * self.accuracy:.1f}"
        return mean if self.spread is None else f"{mean}±{100 * self.spread:.1f}"

    @property
    def span(self) -> str:
        """The interval in %."""
        return f"{100 * self.low:.1f}–{100 * self.high:.1f}"


class Standing(NamedTuple):
    """A row of the table, with its mean training time."""

    line: Line
    cells: list[Cell | None]
    seconds: float | None

    @property
    def beta(self) -> str:
        """Its β as text."""
        return "" if self.line.beta is None else f"{self.line.beta:g}"

    @property
    def title(self) -> str:
        """Its name, with the number of seeds."""
        seeds = len(self.line.entries)
        return self.line.title + f" ({seeds} seeds)" * (seeds > 1)

    @property
    def time(self) -> str:
        """Its training time as text."""
        return "" if self.seconds is None else duration(self.seconds)


@dataclasses.dataclass(frozen=True)
class Standings:
    """A group's table."""

    group: Group
    columns: list[str]
    rows: list[Standing]

    @classmethod
    def of(cls, group: Group, columns: list[str]) -> "Standings":
        """Columns that no line has are left out."""
        columns = [name for name in columns if any(line.accuracies(name) for line in group.lines)]
        count, ranked = group.sample.num_examples, group.attacked_alike and len(group.lines) > 1
        by_column = [
            _marked([_cell(line.accuracies(name), count) for line in group.lines], ranked)
            for name in columns
        ]
        rows = [
            Standing(line, list(cells), _seconds(line))
            for line, *cells in zip(group.lines, *by_column, strict=True)
        ]
        return cls(group, columns, rows)

    @property
    def header(self) -> list[str]:
        """The titles of the columns."""
        return ["Model", "β", *(COLUMN_NAMES.get(name, name) for name in self.columns), "Training"]

    @property
    def notes(self) -> list[str]:
        """What a reader must know before comparing the rows."""
        return [] if self.group.attacked_alike else [UNLIKE_ATTACKS]

    def as_table(self, best: str, other: str) -> Table:
        """Each cell is put in one of the two patterns, which may use `figure` and `span`."""

        def text(cell: Cell | None) -> str:
            pattern = best if cell and cell.best else other
            return pattern.format(figure=cell.figure, span=cell.span) if cell else ""

        rows = [[row.title, row.beta, *map(text, row.cells), row.time] for row in self.rows]
        return Table(self.header, rows)


def by_threat(group: Group) -> Standings:
    """A column for each threat, under attack and proved."""
    kinds = ("robust", "certified")
    return Standings.of(
        group, ["clean", *(f"{kind}_{name}" for kind in kinds for name in THREAT_NAMES)]
    )


def by_attack(group: Group) -> Standings:
    """A column for each named attack."""
    own = [name for entry in group.entries for name in entry.results.settings["own_attacks"]]
    return Standings.of(group, ["clean", *dict.fromkeys([*STUDY_ATTACKS, *ATTACK_THREATS, *own])])


def headline(group: Group) -> Standings:
    """The named attacks, and the worst cases that they do not already make plain."""
    has_standard = any("standard" in entry.results.witness_sets for entry in group.entries)
    columns = by_threat(group).columns
    worst, proved = ([c for c in columns if c.startswith(kind)] for kind in ("robust", "certified"))
    return Standings.of(
        group, by_attack(group).columns + (worst if has_standard else worst[-1:]) + proved
    )


def _cell(accuracies: list[float] | None, count: int) -> Cell | None:
    if not accuracies:
        return None
    low, high = interval(min(accuracies), count)[0], interval(max(accuracies), count)[1]
    spread = statistics.stdev(accuracies) if len(accuracies) > 1 else None
    return Cell(round(statistics.fmean(accuracies), 12), low, high, spread=spread)


def _marked(cells: list[Cell | None], ranked: bool) -> list[Cell | None]:
    top = max(cell.accuracy for cell in cells if cell)
    return [cell and cell._replace(best=ranked and cell.accuracy == top > 0) for cell in cells]


def _seconds(line: Line) -> float | None:
    seconds = [entry.training.get("seconds") for entry in line.entries]
    return None if None in seconds else statistics.fmean(map(float, seconds))  # type: ignore[arg-type]
