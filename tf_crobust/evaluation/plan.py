"""Which figures and witnesses an evaluation owes, worked out from its settings alone."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tf_crobust.config import ATTACK_THREATS, UNION_PARTS
from tf_crobust.evidence.curves import Curve
from tf_crobust.store import records
from tf_crobust.threat import Threat, ThreatModel

# Attacks share their budget within a part, so the parts must not depend on the number of workers.
_PART_EXAMPLES, _PART_PIXELS = 500, 1 << 22


@dataclasses.dataclass(frozen=True)
class EvaluationPlan:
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
    def of(cls, settings: dict[str, Any]) -> "EvaluationPlan":
        """From the settings as results store them."""
        names = settings["attacks"]
        own = {name: attack["threat"] for name, attack in settings["own_attacks"].items()}
        ours = [name for name in names if name not in (*own, "standard", "none")]
        ours += [part for name in ours for part in UNION_PARTS.get(name, ())]
        named = {name: ATTACK_THREATS[name] for name in ours} | own
        asked = set(map(Threat.named, settings["threats"] if "standard" in names else ()))
        curves = {}
        for name in settings["curves"]:
            curves[name] = Curve(Threat.NOISE if name == "epsilon" else Threat.RT, name)
            if name == "epsilon" and Threat.COMPOSITION in asked:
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
    def witness_sets(self) -> dict[str, Threat]:
        """The threat of every set that the results hold."""
        of_curves = {f"smallest_{name}": curve.threat for name, curve in self.curves.items()}
        return self.named | self.standard_sets | of_curves

    @property
    def drawn_sets(self) -> dict[str, Threat]:
        """The sets for breaks that random draws found and attacks missed, if there are any."""
        return {self.column(t, "drawn"): t for t in Threat if t is not Threat.UNION}

    @property
    def shown_set(self) -> str | None:
        """The set whose breaks are taken apart and shown: that of the widest search."""
        by_width = sorted(self.named, key=lambda name: [*Threat].index(self.named[name]))
        return "standard" if self.standard else next(reversed(by_width), None)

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
