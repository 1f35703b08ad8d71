"""Which figures and witnesses an evaluation owes, worked out from its settings alone."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.config import ATTACK_THREATS, ATTACK_VERSION
from tf_crobust.evidence.curves import Curve
from tf_crobust.store import legacy, records
from tf_crobust.threat import Threat, ThreatModel

# Attacks share their budget within a part, so the parts must not depend on the number of workers.
_PART_EXAMPLES, _PART_PIXELS = 500, 1 << 22


class WitnessSet(NamedTuple):
    """What one file of witnesses stays within. `percent` is below 100 only in older curves."""

    threat: Threat
    budgets: ThreatModel
    percent: int = 100

    def record(self) -> dict[str, Any]:
        """As the results store it."""
        key, budgets = self.budgets.key(self.threat), self.budgets.record()
        return {"threat": key, "budgets": budgets, "percent": self.percent}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The work of an evaluation.

    Args:
        named: the threat of each attack that gets a figure of its own.
        standard: the threats that `standard` runs against.
        percents: the points of each curve, in results from before curves had a witness an example.
    """

    budgets: ThreatModel
    named: dict[str, Threat]
    standard: set[Threat]
    curves: dict[str, Curve]
    percents: tuple[int, ...] = ()

    @classmethod
    def of(cls, settings: dict[str, Any], attack_version: int = ATTACK_VERSION) -> "Plan":
        """From the settings as results store them."""
        names = legacy.current_attack_names(settings["attacks"])
        own = {name: attack["threat"] for name, attack in settings["own_attacks"].items()}
        ours = [name for name in names if name not in (*own, "standard", "none")]
        ours += [part for name in ours if "_union_" in name for part in name.split("_union_")]
        named = {name: ATTACK_THREATS[name] for name in ours} | own
        asked = set(map(Threat.named, settings["threats"] if "standard" in names else ()))
        curves = {}
        for name in settings["curves"]:
            curves[name] = Curve(Threat.NOISE if name == "epsilon" else Threat.RT, name)
            if name == "epsilon" and Threat.COMPOSITION in asked and attack_version >= 4:
                curves["epsilon_composition"] = Curve(Threat.COMPOSITION, name)
        return cls(
            records.build(ThreatModel, settings["threat"]),
            {name: Threat.named(threat) for name, threat in named.items()},
            asked | {curve.threat for curve in curves.values()},
            curves,
            legacy.curve_percents(attack_version),
        )

    @property
    def searched(self) -> list[Threat]:
        """The threats that get a robust accuracy."""
        return _with_union(self.standard | set(self.named.values()))

    def column(self, threat: Threat, kind: str = "robust") -> str:
        """The name of a threat's verdicts in the results."""
        return f"{kind}_{self.budgets.key(threat)}"

    @property
    def standard_sets(self) -> dict[str, Threat]:
        """The threat of each set of `standard`'s witnesses.

        `standard.npz` has one witness per example, so each narrower threat has a set as well.
        """
        if not self.standard:
            return {}
        widest = _with_union(self.standard)[-1]
        narrower = [t for t in Threat.UNION.parts if t is not widest and t in self.searched]
        return {"standard": widest, **{self.column(t, "standard"): t for t in narrower}}

    @property
    def witness_sets(self) -> dict[str, WitnessSet]:
        """Every set that the results hold."""
        whole = self.named | self.standard_sets
        if not self.percents:
            whole |= {f"smallest_{name}": curve.threat for name, curve in self.curves.items()}
        return {name: WitnessSet(threat, self.budgets) for name, threat in whole.items()} | {
            f"{name}_{percent}": WitnessSet(threat, self.budgets.scaled(budget, percent), percent)
            for name, (threat, budget) in self.curves.items()
            for percent in self.percents
        }

    def curves_given(self, withheld: Collection[str]) -> list[str]:
        """The curves that are not withheld, and whose threats are not."""
        return [
            name
            for name, curve in self.curves.items()
            if f"smallest_{name}" not in withheld and self.column(curve.threat) not in withheld
        ]


def _with_union(threats: set[Threat]) -> list[Threat]:
    """In order, with the union if both of its parts are there."""
    return [threat for threat in Threat if threat in threats or set(threat.parts) <= threats]


def slices(shape: tuple[int, ...]) -> list[slice]:
    """Even parts of examples of shape [N, H, W, C], each small enough for memory."""
    most = min(_PART_EXAMPLES, _PART_PIXELS // math.prod(shape[1:]))
    size = math.ceil(shape[0] / math.ceil(shape[0] / max(8, most)))
    return [slice(start, min(start + size, shape[0])) for start in range(0, shape[0], size)]


def without(correct: np.ndarray, broken: Iterable[np.ndarray]) -> np.ndarray:
    """Which examples are correct, and in none of the lists of broken ones."""
    standing = correct.copy()
    for examples in broken:
        standing[examples] = False
    return standing
