"""Accuracy against ε and against rotation, from the full budget downwards."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tf_crobust.evaluation.stages import Bench, Stage, survivors
from tf_crobust.evaluation.standard import standard
from tf_crobust.evaluation.suite import Suite
from tf_crobust.threat import ThreatModel

# For each curve, its threat and the budget that it varies.
CURVES = {"epsilon": ("linf", "epsilon"), "rotation": ("rt", "max_rotation")}
_PERCENTS = (75, 50, 25, 0)


def descend(
    bench: Bench, curve: str, broken: np.ndarray
) -> Iterator[tuple[int, ThreatModel, list[Stage]]]:
    """The percentage of the budget, the budgets, and the stages at each smaller point.

    What stood at one budget counts as standing below it, so only the broken are attacked again.
    """
    threat, budget = CURVES[curve]
    for percent in _PERCENTS:
        value = getattr(bench.threat, budget) * percent / 100
        smaller = dataclasses.replace(bench.threat, **{budget: value})
        nothing_allowed = threat == "linf" and not value
        suite = Suite(dataclasses.replace(bench, threat=smaller), broken)
        stages = [] if nothing_allowed else standard(suite, [threat])
        broken = np.setdiff1d(broken, survivors(broken, stages))
        yield percent, smaller, stages
