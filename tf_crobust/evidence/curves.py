"""A curve lowers one budget in steps. A witness's pixels show the lowest step that allows it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tf_crobust.evidence import membership, witnesses
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.threat import Threat, ThreatModel

STEPS = 50
# The step of an example that no witness breaks.
UNBROKEN = STEPS + 1
# A transform that was scaled in float32 may lie this share of a step beyond its limit.
_ROUNDING = 1e-4


class Measured(NamedTuple):
    """Some witnesses, with their `membership.noise_sizes`."""

    found: Witnesses
    sizes: np.ndarray

    @classmethod
    def of(cls, found: Witnesses, images: np.ndarray, budgets: ThreatModel) -> "Measured":
        """Measures the witnesses against their clean images."""
        return cls(found, membership.noise_sizes(found, images, budgets))

    @classmethod
    def merged(cls, parts: Sequence["Measured"]) -> "Measured":
        """As `witnesses.merge`."""
        examples = np.concatenate([part.found.example for part in parts])
        sizes = np.hstack([part.sizes for part in parts])
        found = witnesses.merge([part.found for part in parts])
        return cls(found, sizes[:, np.unique(examples, return_index=True)[1]])

    def take(self, rows: np.ndarray) -> "Measured":
        """Some of the rows."""
        return Measured(self.found.take(rows), self.sizes[:, rows])


class Curve(NamedTuple):
    """The accuracy under a threat, as one `budget` of the threat model falls."""

    threat: Threat
    budget: str

    def columns(self, budgets: ThreatModel) -> np.ndarray:
        """Whether it lowers ε, and each parameter: [1 + P]."""
        lowered = budgets.scaled(self.budget, 0)
        return np.r_[self.budget == "epsilon", lowered.space.radius != budgets.space.radius]

    def steps(self, measured: Measured, budgets: ThreatModel) -> np.ndarray:
        """The lowest step that allows each witness."""
        (found, sizes), space = measured, budgets.space
        if self.budget == "epsilon":
            size = sizes[0] if self.threat is Threat.NOISE else sizes.min(axis=0)
            steps = np.searchsorted(budgets.epsilon * (np.arange(STEPS + 1) / STEPS), size)
            return np.where(np.isnan(size), UNBROKEN, steps)
        axes = self.columns(budgets)[1:]
        values = np.nan_to_num(found.transform[:, axes].astype(np.float64))
        ends = np.where(values < 0, space.ends[0, axes], space.ends[1, axes])
        shares = np.divide(values, ends, np.zeros_like(values), where=ends != 0)
        steps = np.ceil(STEPS * shares.max(axis=1, initial=0) - _ROUNDING)
        return np.where(sizes[1] == 0, steps, UNBROKEN).astype(int)

    def lowest_steps(
        self, sets: Iterable[Measured], correct: np.ndarray, budgets: ThreatModel
    ) -> np.ndarray:
        """For each example, the lowest step at which it is wrong."""
        lowest = np.where(correct, UNBROKEN, 0)
        for measured in sets:
            np.minimum.at(lowest, measured.found.example, self.steps(measured, budgets))
        return lowest

    def smallest(self, steps: np.ndarray, budgets: ThreatModel) -> np.ndarray:
        """Those steps as budgets, with NaN where an example stands at the limit."""
        return np.where(steps < UNBROKEN, budgets.budget(self.budget) * (steps / STEPS), np.nan)

    def record(self, steps: np.ndarray, correct: np.ndarray, budgets: ThreatModel) -> dict:
        """As results store it. The median is of the correct examples; None if past the limit."""
        every, ranked = np.arange(STEPS + 1), np.sort(self.smallest(steps[correct], budgets))
        median = ranked[(len(ranked) - 1) // 2] if len(ranked) else np.nan
        return {
            "budget": self.smallest(every, budgets).tolist(),
            "accuracy": [float((steps > step).mean()) for step in every],
            "median": None if np.isnan(median) else float(median),
        }


def limits_of(threat: ThreatModel) -> dict[str, np.ndarray]:
    """For each limit above zero, whether it is that of the noise and of each parameter: [1 + P]."""
    names = [name for name in threat.budget_names if threat.budget(name)]
    return {name: Curve(Threat.COMPOSITION, name).columns(threat) for name in names}
