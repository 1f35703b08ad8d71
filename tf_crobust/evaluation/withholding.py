"""Give no figure where too many examples stand only because nothing could search them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.pool import Arrays
from tf_crobust.attacks.pooled import Unsearched
from tf_crobust.attacks.runner import Stage
from tf_crobust.evaluation.scope import Scope

# A figure is withheld if such examples could make it too high by more than this.
_TOLERATED_SHARE = 0.01

Causes = dict[str, np.ndarray]


def causes_in(stages: Sequence[Stage], count: int) -> np.ndarray:
    """For each example, why these stages could not search it; empty if they could."""
    causes = np.full(count, "", object)
    for stage in stages:
        if isinstance(stage.value, Unsearched):
            causes[stage.value.examples] = stage.value.cause
    return causes


def by_column(scope: Scope, named: Causes, standard: Sequence[Stage], count: int) -> Causes:
    """The causes for each named attack, and for each threat that no attack at all could search."""
    norm, searches = scope.threat.norm, dict[str, list[np.ndarray]]()
    for name, causes in named.items():
        searches.setdefault(scope.named[name], []).append(causes)
    for threat in scope.standard_threats:
        parts = (norm, "rt") if threat == "union" else (threat,)
        own = [stage for stage in standard if scope.threat.key(stage.threat) in parts]
        searches.setdefault(threat, []).append(causes_in(own, count))

    def shared(threat: str) -> np.ndarray:
        return np.where(
            np.all([c != "" for c in searches[threat]], axis=0), searches[threat][0], ""
        )

    if {norm, "rt"} <= searches.keys():
        searches.setdefault("union", []).append(np.where(shared(norm), shared(norm), shared("rt")))
    return named | {f"robust_{threat}": shared(threat) for threat in searches}


def withheld(causes: Causes, verdicts: Arrays) -> dict[str, dict[str, Any]]:
    """What the results say in place of each such figure."""
    entries = {}
    for column, cause in causes.items():
        unsearched = verdicts[column] & (cause != "")
        if unsearched.mean() > _TOLERATED_SHARE:
            entries[column] = {
                "broke": int((verdicts["clean"] & ~verdicts[column]).sum()),
                "unsearched": int(unsearched.sum()),
                "cause": cause[unsearched][0],
            }
    return entries


def warnings_of(entries: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A sentence for each withheld figure."""
    return [
        f"There is no figure for {'the threat' if column.startswith('robust_') else 'the attack'} "
        f"{column.removeprefix('robust_')}: {entry['broke']} examples were broken, but "
        f"{entry['unsearched']} could not be searched. {entry['cause']}"
        for column, entry in entries.items()
    ]
