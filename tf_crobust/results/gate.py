"""Pass or fail results against thresholds and a baseline, as a release gate."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.config import ATTACK_THREATS, THREAT_KEYS
from tf_crobust.data import classes
from tf_crobust.errors import UserError, check_choice, check_range
from tf_crobust.findings import Finding, Severity
from tf_crobust.results import paired
from tf_crobust.results.record import AT_RANDOM, RECORD, Results
from tf_crobust.store import files

_STABILITY = "stability_"
_COLUMNS = {
    "clean": "clean",
    "random": AT_RANDOM,
    **{threat: f"robust_{threat}" for threat in THREAT_KEYS},
    **{f"proved_{threat}": f"certified_{threat}" for threat in THREAT_KEYS},
}


class _Figure(NamedTuple):
    """A `column` of verdicts under the user's `name`, of one class if it has a `label`."""

    name: str
    column: str
    label: int | None

    def rows(self, found: Results) -> np.ndarray:
        """Which examples it is over."""
        return (found.verdicts["label"] == self.label) | (self.label is None)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What `check` found. It is true if every check passed.

    Args:
        checks: for each, its `kind`, the `figure`, whether it `passed`, and the `reason` in a
            sentence. One that could be made also has its numbers.
        findings: those of the results.
    """

    checks: list[dict[str, Any]]
    findings: list[Finding]

    @property
    def warnings(self) -> list[str]:
        """The text of each finding."""
        return [finding.text for finding in self.findings]

    def __bool__(self) -> bool:
        return all(check["passed"] for check in self.checks)

    def __str__(self) -> str:
        lines = [f"{'pass' if c['passed'] else 'FAIL'}  {c['reason']}" for c in self.checks]
        lines += map(str, self.findings)
        return "\n".join([*lines, "The results pass." if self else "The results do not pass."])

    def record(self) -> dict[str, Any]:
        """What `crobust check --json` prints."""
        fields = {**dataclasses.asdict(self), "warnings": self.warnings}
        return {"format": 1, "passed": bool(self), **fields}


def check(
    results: Results | files.PathLike,
    at_least: Mapping[str, float] | None = None,
    baseline: Results | files.PathLike | None = None,
    compared: Sequence[str] = (),
) -> Verdict:
    """Passes results only if they reach each threshold, and are not clearly below a baseline.

        assert check("runs/new", {"composition": 0.4, "clean@defect": 0.98}, baseline="runs/old")

    Args:
        results: an evaluation's folder, or the results themselves.
        at_least: the least fraction for `clean`, `random`, a threat, `proved_THREAT`, or a named
            attack. Results without labels pass only `stability_` and one of those. With `@` and
            a class, as in `composition@defect`, it is the figure of that class.
        baseline: results on the same images, by the same search. A figure fails if a paired test
            finds it lower, in all or for any one class.
        compared: the figures to hold against the baseline; by default all that the baseline has.
    """
    if not at_least and baseline is None:
        raise UserError("There is nothing to check: give --at_least, --baseline or both.")
    if compared and baseline is None:
        raise UserError("--compared needs a --baseline.")
    found, earlier = _opened(results), None if baseline is None else _opened(baseline)
    attacks = [name for each in (found, earlier) if each for name in each.settings["own_attacks"]]
    columns = {name: name for name in (*ATTACK_THREATS, *attacks)} | _COLUMNS
    compared = [compared] if isinstance(compared, str) else compared
    checks = [
        _threshold(found, _figure(name, columns, found), low)
        for name, low in (at_least or {}).items()
    ]
    if earlier is not None:
        given = {*earlier.figures, *earlier.withheld}
        # The attacks that ran are compared under their own names.
        given -= {name for f in earlier.findings if f.kind == "weak_attacks" for name in f.figures}
        names = compared or [name for name, column in columns.items() if column in given]
        checks += _against(found, earlier, [_figure(name, columns, found) for name in names])
    return Verdict(checks, found.findings)


def _figure(name: str, columns: dict[str, str], found: Results) -> _Figure:
    plain, at, of_class = (part.strip() for part in name.partition("@"))
    check_choice("A figure's name", plain := plain.removeprefix(_STABILITY), columns)
    if not at:
        return _Figure(name, columns[plain], None)
    if not found.class_names and of_class.isdecimal():
        return _Figure(name, columns[plain], int(of_class))
    known = found.class_names or int(found.verdicts["label"].max()) + 1
    return _Figure(name, columns[plain], classes.number_of(of_class, known))


def _opened(given: Results | files.PathLike) -> Results:
    if isinstance(given, Results):
        return given
    folder = os.fspath(given).removesuffix(f"/{RECORD}")
    return Results.load(folder, arrays=False).with_verdicts(folder)


def _lack(found: Results, figure: _Figure, whose: str) -> str | None:
    """Why the results cannot be held to that figure, if they cannot."""
    column = figure.column
    if column in found.withheld:
        return f"it is withheld in {whose}. {found.withheld[column]['cause']}"
    if column not in found.figures:
        return f"it is missing from {whose}."
    for finding in found.findings:
        if finding.severity is Severity.BLOCKING and column in (finding.figures or [column]):
            return f"it cannot be relied on in {whose}. {finding.text}"
    if (
        column not in found.verdicts
        or abs(found.verdicts[column].mean() - found.figures[column]) > 1e-9
    ):
        return f"in {whose}, it is not the figure that the verdicts give."
    return None if figure.rows(found).any() else f"no image in {whose} is of that class."


def _threshold(found: Results, figure: _Figure, least: float) -> dict[str, Any]:
    name, column, label = figure
    check_range(f"The least {name}, as a fraction,", -1 if least is None else least, 0, 1)
    entry = {"kind": "at_least", "figure": name, "least": least}
    lack = _lack(found, figure, "the results")
    if found.measure == "stability" and (column == "clean" or not name.startswith(_STABILITY)):
        lack = "the images had no labels, so the results have no accuracy."
        lack += f" For their stability, ask for {_STABILITY}{name}." * (column != "clean")
    if lack:
        return entry | {"passed": False, "reason": f"{name}: {lack}"}
    verdicts = found.verdicts[column][figure.rows(found)]
    value = found.figures[column] if label is None else float(verdicts.mean())
    relation = "reaches" if value >= least else "is below"
    over = f" on {len(verdicts):,} images" * (label is not None)
    reason = f"{name}: {found.measure} of {value:.2%}{over} {relation} {least:.2%}."
    return entry | {"passed": value >= least, "value": value, "reason": reason}


def _against(found: Results, earlier: Results, figures: list[_Figure]) -> Iterator[dict[str, Any]]:
    unlike = paired.differences(found, earlier)
    if unlike or _are_one(found, earlier):
        reason = (
            f"The results and the baseline differ in {', and in '.join(unlike)}."
            if unlike
            else "The baseline is these results themselves, or a copy of them."
        )
        yield {"kind": "comparable", "figure": None, "passed": False, "reason": reason}
        return
    for figure in figures:
        name, column, _ = figure
        entry = {"kind": "baseline", "figure": name}
        if lack := _lack(found, figure, "the results") or _lack(earlier, figure, "the baseline"):
            yield entry | {"passed": False, "reason": f"{name}: {lack}"}
            continue
        before, after = (_over(each, figure.rows(earlier)) for each in (earlier, found))
        change = paired.Change.between(before, after, column)
        reason = (
            f"{name}: {change.after:.2%} against the baseline's {change.before:.2%}, with "
            f"{change.gained} gained and {change.lost} lost. {change.finding}"
        )
        is_blind = change.outcome == "unclear" and paired.hides_any_fall(before.verdicts[column])
        reason += " Too few images stand in the baseline to show any fall: take more." * is_blind
        if doubtful := [] if change.fallen else paired.untestable_falls(before, after, column):
            reason += (
                f" Most images of {classes.listed([*map(str, doubtful)])} were lost, but they are "
                "too few to test: take more."
            )
        passed = change.outcome != "worse" and not (is_blind or doubtful)
        numbers = change._asdict() | {"fallen": [fall._asdict() for fall in change.fallen]}
        yield entry | {"passed": passed, **numbers, "reason": reason}


def _over(found: Results, rows: np.ndarray) -> Results:
    return dataclasses.replace(found, verdicts={n: v[rows] for n, v in found.verdicts.items()})


def _are_one(found: Results, earlier: Results) -> bool:
    """A second evaluation of the same model is a true baseline, and has times of its own."""
    stamps = ("fingerprints", "date", "seconds", "stages", "command", "figures")
    return all(getattr(found, name) == getattr(earlier, name) for name in stamps)
