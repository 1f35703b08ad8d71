"""Which figures and witnesses an evaluation owes, worked out from its settings alone."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tf_crobust.config import ATTACK_THREATS, ATTACK_VERSION
from tf_crobust.store import records
from tf_crobust.threat import ThreatModel

PERCENTS = (75, 50, 25, 0)
# For each curve, its threat and the budget that it varies.
CURVES = {
    "epsilon": ("linf", "epsilon"),
    "epsilon_composition": ("composition", "epsilon"),
    "rotation": ("rt", "max_rotation"),
}


@dataclasses.dataclass(frozen=True)
class Scope:
    """Threats go by their keys in the results.

    Args:
        named: the threat of each attack that gets a figure of its own.
        standard_threats: those that `standard` runs against.
        curves: the threat of each curve.
    """

    threat: ThreatModel
    named: dict[str, str]
    standard_threats: set[str]
    curves: dict[str, str]

    @classmethod
    def of(cls, settings: dict[str, Any], attack_version: int = ATTACK_VERSION) -> "Scope":
        """From the settings as results store them."""
        threat, names = (
            records.build(ThreatModel, settings["threat"]),
            [name.replace("standard_v3", "standard") for name in settings["attacks"]],
        )
        own = {name: attack["threat"] for name, attack in settings["own_attacks"].items()}
        ours = [name for name in names if name not in (*own, "standard", "none")]
        ours += [part for name in ours if "_union_" in name for part in name.split("_union_")]
        named = {name: ATTACK_THREATS[name] for name in ours} | own
        asked = set(map(threat.key, settings["threats"] if "standard" in names else ()))
        curves = list(settings["curves"])
        if "epsilon" in curves and "composition" in asked and attack_version >= 4:
            curves.insert(curves.index("epsilon") + 1, "epsilon_composition")
        curve_threats = {curve: threat.key(CURVES[curve][0]) for curve in curves}
        return cls(
            threat,
            {name: threat.key(within) for name, within in named.items()},
            asked | set(curve_threats.values()),
            curve_threats,
        )

    @property
    def searched(self) -> list[str]:
        """The threats that get a robust accuracy."""
        searched = self.standard_threats | set(self.named.values())
        if {self.threat.norm, "rt"} <= searched:
            searched.add("union")
        return [threat for threat in self.threat.threats if threat in searched]

    @property
    def standard_sets(self) -> dict[str, str]:
        """The threat of each set of `standard`'s witnesses.

        `standard.npz` has one witness per example, so each narrower threat has a set as well.
        """
        if not (threats := self.standard_threats):
            return {}
        parts = (self.threat.norm, "rt")
        widest = max(
            threats | ({"union"} if set(parts) <= threats else set()), key=self.threat.threats.index
        )
        narrower = [threat for threat in parts if threat != widest and threat in self.searched]
        return {"standard": widest, **{f"standard_{threat}": threat for threat in narrower}}

    def drawn(self, withheld: Collection[str]) -> list[str]:
        """The curves whose threats have a figure."""
        return [
            curve for curve, threat in self.curves.items() if f"robust_{threat}" not in withheld
        ]

    def budgets_at(self, curve: str, percent: int) -> ThreatModel:
        """The budgets at one point of a curve."""
        budget = CURVES[curve][1]
        return dataclasses.replace(
            self.threat, **{budget: getattr(self.threat, budget) * percent / 100}
        )

    @property
    def witness_sets(self) -> dict[str, dict[str, Any]]:
        """For each set of witnesses, the threat and the budgets that it stays within."""

        def terms(threat: str, budgets: ThreatModel, percent: int) -> dict[str, Any]:
            return {"threat": threat, "budgets": dataclasses.asdict(budgets), "percent": percent}

        whole = self.named | self.standard_sets
        return {name: terms(threat, self.threat, 100) for name, threat in whole.items()} | {
            f"{curve}_{percent}": terms(threat, self.budgets_at(curve, percent), percent)
            for curve, threat in self.curves.items()
            for percent in PERCENTS
        }

    def curve(
        self, curve: str, verdicts: dict[str, np.ndarray], broken: dict[str, np.ndarray]
    ) -> dict[str, list[float]]:
        """A curve's points, from the examples that each set of witnesses has `broken`."""
        percents, budget = sorted(PERCENTS), CURVES[curve][1]
        standing = [without(verdicts["clean"], [broken[f"{curve}_{p}"]]) for p in percents]
        standing.append(verdicts[f"robust_{self.curves[curve]}"])
        return {
            "budget": [getattr(self.threat, budget) * p / 100 for p in (*percents, 100)],
            "accuracy": [float(part.mean()) for part in standing],
        }


def without(correct: np.ndarray, broken: Iterable[np.ndarray]) -> np.ndarray:
    """Which examples are correct, and in none of the lists of broken ones."""
    standing = correct.copy()
    for examples in broken:
        standing[examples] = False
    return standing
