"""Give no figure where an example stands only because nothing could search it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.stage import Stage, Unsearched
from tf_crobust.evaluation.plan import EvaluationPlan
from tf_crobust.findings import Finding, Severity
from tf_crobust.threat import Threat

_CAUSES = {
    Unsearched.OUTSIDE_THREAT: "Its tries lie outside its threat, and do not count. Keep pixels "
    "from 0 to 1 and within ε of the warped image, and transforms within the limits.",
    Unsearched.TOO_MANY_PARAMETERS: "Its scores do not change with the transform, and more than "
    "three parameters are too many to scan. Give a model that returns scores, or a threat with "
    "fewer parameters.",
    Unsearched.NO_GRADIENT: "The model gives no gradient for them, and searches without one miss "
    "breaks. Give a model with gradients, or one that returns scores and a --surrogate.",
    Unsearched.FLAT_SCORES: "The model's scores do not change near them, so there is nothing to "
    "climb. Give a model that returns scores.",
}


def causes(
    plan: EvaluationPlan,
    named: Mapping[str, Sequence[Stage]],
    standard: Sequence[Stage],
    proved: Mapping[Threat, np.ndarray],
    count: int,
) -> Arrays:
    """For each attack and each threat, each example's `Unsearched`.

    Every stage of a search must have had something to follow. One such search, or one proof, is
    enough for a threat.
    """

    def in_any(parts: Iterable[np.ndarray]) -> np.ndarray:
        return np.max([np.zeros(count, np.int8), *parts], axis=0)

    found = {name: in_any(s.unsearched for s in stages) for name, stages in named.items()}
    for threat in plan.searched:
        searches = [found[name] for name, own in plan.named.items() if own is threat]
        if threat in plan.standard:
            # Without noise, the composition is searched by the stages of RT alone.
            is_rt = threat is Threat.COMPOSITION and not plan.budgets.epsilon
            parts = (Threat.RT,) if is_rt else threat.parts
            searches.append(in_any(s.unsearched for s in standard if s.within in parts))
        if {plan.column(part) for part in threat.parts} <= found.keys():
            searches.append(in_any(found[plan.column(part)] for part in threat.parts))
        is_proved = in_any(rows for wider, rows in proved.items() if wider.contains(threat))
        found[plan.column(threat)] = np.where(is_proved, 0, np.min(searches, axis=0))
    return found


def withheld(unsearched: Arrays, verdicts: Arrays) -> dict[str, dict[str, Any]]:
    """What the results say in place of each such figure."""
    entries = {}
    for column, cause in unsearched.items():
        # A curve has no verdicts: any example's budget may be too high.
        standing = verdicts.get(column, verdicts["clean"])
        if (is_open := standing & (cause != Unsearched.NO)).any():
            entries[column] = {
                "broke": int((verdicts["clean"] & ~standing).sum()),
                "unsearched": int(is_open.sum()),
                "cause": _CAUSES[cause[is_open][0]],
            }
    return entries


def findings_of(plan: EvaluationPlan, entries: Mapping[str, Mapping[str, Any]]) -> list[Finding]:
    """One for each withheld figure."""
    figure = "There is no figure for the {}: {broke} examples were broken, but {unsearched}"
    openings = {name: (figure, f"attack {name}") for name in plan.named}
    openings |= {plan.column(t): (figure, f"threat {plan.budgets.key(t)}") for t in Threat}
    curve = "There is no curve of {}: {unsearched} examples"
    openings |= {f"smallest_{name}": (curve, name) for name in plan.curves}
    findings = []
    for column, entry in entries.items():
        opening, subject = openings[column]
        text = f"{opening.format(subject, **entry)} could not be searched. {entry['cause']}"
        findings.append(Finding("withheld", text, Severity.BLOCKING, (column,)))
    return findings
