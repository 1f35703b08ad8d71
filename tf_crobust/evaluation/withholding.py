"""Give no figure where too many examples stand only because nothing could search them."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.runner import Stage
from tf_crobust.evaluation.plan import Plan
from tf_crobust.findings import Finding, Severity
from tf_crobust.threat import Threat

# A figure is withheld if such examples could make it too high by more than this.
_TOLERATED_SHARE = 0.01


def causes(
    plan: Plan,
    named: Mapping[str, Sequence[Stage]],
    standard: Sequence[Stage],
    proved: Mapping[Threat, np.ndarray],
    count: int,
) -> Arrays:
    """For each attack and each threat, why each example went unsearched; empty if it did not.

    One search or one proof is enough for a threat.
    """

    def first_of(parts: Iterable[np.ndarray]) -> np.ndarray:
        return functools.reduce(lambda a, b: np.where(a != "", a, b), parts, np.full(count, ""))

    def in_all(searches: list[np.ndarray]) -> np.ndarray:
        return np.where(np.all(np.array(searches) != "", axis=0), searches[0], "")

    found = {name: first_of(s.seen.unsearched for s in stages) for name, stages in named.items()}
    for threat in plan.searched:
        searches = [found[name] for name, own in plan.named.items() if own is threat]
        if threat in plan.standard:
            # Without noise, the composition is searched by the stages of RT alone.
            is_rt = threat is Threat.COMPOSITION and not plan.budgets.epsilon
            parts = (Threat.RT,) if is_rt else threat.parts
            own_stages = [stage for stage in standard if stage.threat in parts]
            searches.append(first_of(stage.seen.unsearched for stage in own_stages))
        if {plan.column(part) for part in threat.parts} <= found.keys():
            searches.append(first_of(found[plan.column(part)] for part in threat.parts))
        found[plan.column(threat)] = np.where(proved.get(threat, False), "", in_all(searches))
    return found


def withheld(unsearched: Arrays, verdicts: Arrays) -> dict[str, dict[str, Any]]:
    """What the results say in place of each such figure."""
    entries = {}
    for column, cause in unsearched.items():
        # A curve has no verdicts: any example's budget may be too high.
        standing = verdicts.get(column, verdicts["clean"])
        is_open = standing & (cause != "")
        if is_open.mean() > _TOLERATED_SHARE:
            entries[column] = {
                "broke": int((verdicts["clean"] & ~standing).sum()),
                "unsearched": int(is_open.sum()),
                "cause": str(cause[is_open][0]),
            }
    return entries


def findings_of(entries: Mapping[str, Mapping[str, Any]]) -> list[Finding]:
    """One for each withheld figure."""
    return [
        Finding("withheld", _warning(column, **entry), Severity.BLOCKING, (column,))
        for column, entry in entries.items()
    ]


def _warning(column: str, broke: int, unsearched: int, cause: str) -> str:
    if (curve := column.removeprefix("smallest_")) != column:
        return f"There is no curve of {curve}: {unsearched} examples could not be searched. {cause}"
    name = column.removeprefix("robust_")
    return (
        f"There is no figure for the {'attack' if name == column else 'threat'} {name}: {broke} "
        f"examples were broken, but {unsearched} could not be searched. {cause}"
    )
