"""Pass or fail results against thresholds and a baseline, as a release gate."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tf_crobust.config import ATTACK_THREATS, THREAT_KEYS
from tf_crobust.errors import UserError, check_choice, check_range
from tf_crobust.results import paired
from tf_crobust.results.record import RECORD, Results
from tf_crobust.store import files

_COLUMNS = {
    "clean": "clean",
    **{threat: f"robust_{threat}" for threat in THREAT_KEYS},
    **{f"proved_{threat}": f"certified_{threat}" for threat in THREAT_KEYS},
}


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What `check` found. It is true if every check passed.

    Args:
        checks: for each, its `kind`, the `figure`, whether it `passed`, and the `reason` in a
            sentence. One that could be made also has its numbers.
        warnings: those of the results.
    """

    checks: list[dict[str, Any]]
    warnings: list[str]

    def __bool__(self) -> bool:
        return all(check["passed"] for check in self.checks)

    def __str__(self) -> str:
        lines = [f"{'pass' if c['passed'] else 'FAIL'}  {c['reason']}" for c in self.checks]
        lines += [f"Warning: {sentence}" for sentence in self.warnings]
        return "\n".join([*lines, "The results pass." if self else "The results do not pass."])

    def record(self) -> dict[str, Any]:
        """What `crobust check --json` prints."""
        return {"format": 1, "passed": bool(self), **dataclasses.asdict(self)}


def check(
    results: Results | files.PathLike,
    at_least: Mapping[str, float] | None = None,
    baseline: Results | files.PathLike | None = None,
    compared: Sequence[str] = (),
) -> Verdict:
    """Passes results only if they reach each threshold, and are not clearly below a baseline.

        assert check("runs/new", {"composition": 0.4, "clean": 0.98}, baseline="runs/old")

    Args:
        results: an evaluation's folder, or the results themselves.
        at_least: the least fraction for `clean`, a threat, `proved_THREAT`, or a named attack.
        baseline: results on the same images, by the same search. A figure fails if a paired test
            finds it lower.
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
    for name in (*(at_least or ()), *compared):
        check_choice("A figure's name", name, columns)
    checks = [_threshold(found, name, columns[name], low) for name, low in (at_least or {}).items()]
    if earlier is not None:
        given = {*earlier.figures, *earlier.withheld}
        names = compared or [name for name, column in columns.items() if column in given]
        checks += _against(found, earlier, {name: columns[name] for name in names})
    return Verdict(checks, found.warnings)


def _opened(given: Results | files.PathLike) -> Results:
    if isinstance(given, Results):
        return given
    folder = os.fspath(given).removesuffix(f"/{RECORD}")
    return Results.load(folder, arrays=False).with_verdicts(folder)


def _lack(found: Results, column: str, whose: str) -> str | None:
    """Why the results cannot be held to that figure, if they cannot."""
    if column in found.withheld:
        return f"it is withheld in {whose}. {found.withheld[column]['cause']}"
    if column not in found.figures:
        return f"it is missing from {whose}."
    if (
        column not in found.verdicts
        or abs(found.verdicts[column].mean() - found.figures[column]) > 1e-9
    ):
        return f"in {whose}, it is not the figure that the verdicts give."
    return None


def _threshold(found: Results, name: str, column: str, least: float) -> dict[str, Any]:
    check_range(f"The least {name}, as a fraction,", -1 if least is None else least, 0, 1)
    entry = {"kind": "at_least", "figure": name, "least": least}
    lack = _lack(found, column, "the results")
    if found.measure == "stability" and name == "clean":
        lack = "the images had no labels, so the results have no accuracy."
    if lack:
        return entry | {"passed": False, "reason": f"{name}: {lack}"}
    value = found.figures[column]
    relation = "reaches" if value >= least else "is below"
    reason = f"{name}: {found.measure} of {value:.2%} {relation} {least:.2%}."
    return entry | {"passed": value >= least, "value": value, "reason": reason}


def _against(found: Results, earlier: Results, columns: dict[str, str]) -> Iterator[dict[str, Any]]:
    if unlike := paired.differences(found, earlier):
        reason = f"The results and the baseline differ in {', and in '.join(unlike)}."
        yield {"kind": "comparable", "figure": None, "passed": False, "reason": reason}
        return
    for name, column in columns.items():
        entry = {"kind": "baseline", "figure": name}
        if lack := _lack(found, column, "the results") or _lack(earlier, column, "the baseline"):
            yield entry | {"passed": False, "reason": f"{name}: {lack}"}
            continue
        change = paired.Change.of(earlier.verdicts[column], found.verdicts[column])
        reason = (
            f"{name}: {change.after:.2%} against the baseline's {change.before:.2%}, with "
            f"{change.gained} gained and {change.lost} lost. {change.finding}"
        )
        yield entry | {"passed": change.outcome != "worse", **change._asdict(), "reason": reason}
