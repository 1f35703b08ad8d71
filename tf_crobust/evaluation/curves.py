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
PERCENTS = (75, 50, 25, 0)


def at(threat: ThreatModel, curve: str, percent: int) -> ThreatModel:
    """The budgets at one point of a curve."""
    budget = CURVES[curve][1]
    return dataclasses.replace(threat, **{budget: getattr(threat, budget) * percent / 100})


def descend(
    bench: Bench, curve: str, broken: np.ndarray
) -> Iterator[tuple[int, ThreatModel, list[Stage]]]:
    """The percentage of the budget, the budgets, and the stages at each smaller point.

    What stood at one budget counts as standing below it, so only the broken are attacked again.
    """
    threat = CURVES[curve][0]
    for percent in PERCENTS:
        smaller = at(bench.threat, curve, percent)
        nothing_allowed = threat == "linf" and not smaller.epsilon
        suite = Suite(
            dataclasses.replace(bench, threat=smaller, curve=f"{curve}_{percent}"), broken
        )
        stages = [] if nothing_allowed else standard(suite, [threat])
        broken = np.setdiff1d(broken, survivors(broken, stages))
        yield percent, smaller, stages
