"""Which figures and witnesses an evaluation owes, worked out from its settings alone."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.config import ATTACK_THREATS, ATTACK_VERSION
from tf_crobust.store import legacy, records
from tf_crobust.threat import Threat, ThreatModel

PERCENTS = (75, 50, 25, 0)
# Attacks share what they learn within a part, which holds a whole test set of small images.
_SMALL_IMAGE, _SMALL_PART_PIXELS, _LARGE_PART_PIXELS = 1 << 12, 1 << 25, 1 << 22


class WitnessSet(NamedTuple):
    """What one file of witnesses stays within. Below 100 `percent` it is a point of a curve."""

    threat: Threat
    budgets: ThreatModel
    percent: int = 100

    def record(self) -> dict[str, Any]:
        """As the results store it."""
        key, budgets = self.budgets.key(self.threat), self.budgets.record()
        return {"threat": key, "budgets": budgets, "percent": self.percent}


class Curve(NamedTuple):
    """The accuracy under a threat, as one `budget` of the threat model falls."""

    threat: Threat
    budget: str


@dataclasses.dataclass(frozen=True)
class Plan:
    """The work of an evaluation.

    Args:
        named: the threat of each attack that gets a figure of its own.
        standard: the threats that `standard` runs against.
    """

    budgets: ThreatModel
    named: dict[str, Threat]
    standard: set[Threat]
    curves: dict[str, Curve]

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
        return {name: WitnessSet(threat, self.budgets) for name, threat in whole.items()} | {
            f"{name}_{percent}": WitnessSet(threat, self.budgets.scaled(budget, percent), percent)
            for name, (threat, budget) in self.curves.items()
            for percent in PERCENTS
        }

    def curves_of(
        self, verdicts: dict[str, np.ndarray], broken: dict[str, np.ndarray]
    ) -> dict[str, dict[str, list[float]]]:
        """The curves whose threats have verdicts, from the examples that each set has `broken`."""
        curves, percents = {}, sorted(PERCENTS)
        for name, (threat, budget) in self.curves.items():
            if (at_full := verdicts.get(self.column(threat))) is not None:
                standing = [without(verdicts["clean"], [broken[f"{name}_{p}"]]) for p in percents]
                curves[name] = {
                    "budget": [self.budgets.budget(budget) * p / 100 for p in (*percents, 100)],
                    "accuracy": [float(part.mean()) for part in (*standing, at_full)],
                }
        return curves


def _with_union(threats: set[Threat]) -> list[Threat]:
    """In order, with the union if both of its parts are there."""
    return [threat for threat in Threat if threat in threats or set(threat.parts) <= threats]


def slices(shape: tuple[int, ...]) -> list[slice]:
    """Even parts of examples of shape [N, H, W, C], each small enough for memory."""
    pixels = math.prod(shape[1:])
    most = (_SMALL_PART_PIXELS if pixels <= _SMALL_IMAGE else _LARGE_PART_PIXELS) // pixels
    size = math.ceil(shape[0] / math.ceil(shape[0] / max(8, most)))
    return [slice(start, start + size) for start in range(0, shape[0], size)]


def without(correct: np.ndarray, broken: Iterable[np.ndarray]) -> np.ndarray:
    """Which examples are correct, and in none of the lists of broken ones."""
    standing = correct.copy()
    for examples in broken:
        standing[examples] = False
    return standing
