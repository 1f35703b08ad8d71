"""Search briefly, and let a longer search on a sample say how far the brief one can be trusted."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, survivors
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.threat import ThreatModel

# The audit takes this share of the dropped examples twice: the nearest, and others at random.
# It never takes fewer than so many of each, or a small job would learn less than a large one.
_SHARE, _FEWEST = 0.02, 4
# The reach widens to this multiple of the most by which the brief search was seen to fall short.
_SAFETY = 3.0
# Each further unit of effort widens it by this share of an example's gain from the start.
_REACH_PER_EFFORT = 0.1
# A break in the audit widens it by this share as well, however near its example was.
_REACH_AFTER_A_BREAK = 0.1
# The brief search tells too little, and all the examples return, if it fell short by this share of
# its gain, or if this share of them has come within reach.
_MOST_SHORTFALL, _MOST_RETURNED = 0.25, 2 / 3
# A few examples still get this share of a batch, as a call for fewer costs nearly as much.
_LEAST_FILL = 1 / 8
# For the forecast of a job's time.
_USUALLY_RETURNED = 0.2
# Networks meet noise of more than this for each pixel with thresholds, which no few steps cross.
_MOST_NOISE = 0.08


class Searches(NamedTuple):
    """The searches of one threat, from the shortest to the longest.

    Args:
        brief: for all. Its outcome has two values for each example: a `ceiling`, which a better
            search should not lift its margin above, and the `gain` that is its unit of distance.
        audit: for a sample of those that `brief` drops, which tests their ceilings.
        for_few: for those within reach of a break. It tests their ceilings too.
        for_all: for every example, where `brief` tells too little.
    """

    brief: PooledAttack
    audit: PooledAttack
    for_few: PooledAttack
    for_all: PooledAttack

    def cost(self, effort: float, threat: ThreatModel, image_shape: tuple[int, ...]) -> float:
        """About how many passes an example costs if it stands."""
        if _is_large(threat, image_shape):
            return self.for_all.cost(effort)
        return self.brief.cost(effort) + _USUALLY_RETURNED * self.for_few.cost(effort)


def audited(runner: Runner, examples: np.ndarray, searches: Searches) -> list[Stage]:
    """Spends the long search on the examples that the brief one leaves within reach of a break."""
    model = runner.pool.model
    is_unusual = runner.masked or runner.pool.guides or model.randomised
    # To put one class ahead of several harmless ones takes many steps.
    is_unusual = is_unusual or model.criterion.has_harmless_mistakes(
        runner.labels, model.num_classes
    )
    if is_unusual or _is_large(runner.threat, runner.images.shape[1:]):  # A few steps say little.
        return searches.for_all.stages(runner, examples)
    stages = searches.brief.stages(runner, examples)
    if not len(waiting := survivors(examples, stages)):
        return stages
    outcome, record, standing = stages[-1].outcome, stages[-1].record, len(waiting)
    # Where the brief search gained nothing, it says nothing, and the example is within reach.
    ceiling, gain = np.zeros(len(runner.labels)), np.full(len(runner.labels), np.inf)
    is_judged = np.isfinite(outcome["ceiling"]) & (outcome["gain"] > 0)
    judged = stages[-1].examples[is_judged]
    ceiling[judged], gain[judged] = outcome["ceiling"][is_judged], outcome["gain"][is_judged]
    ceiling += runner.pool.tolerance  # In bfloat16, a margin may be off by that much.
    distance, reach = -ceiling / gain, _REACH_PER_EFFORT * max(0, runner.config.effort - 1)

    tried = _sample(runner, waiting[distance[waiting] > reach], distance)
    later = searches.audit.stages(dataclasses.replace(runner, fill=0), tried)
    missed = len(tried) - len(survivors(tried, later))
    record |= {"audited": len(tried), "missed": missed, "returned": 0}
    least_reach = reach + _REACH_AFTER_A_BREAK * bool(missed)
    for stage in set(later) - set(stages):
        stage.record["audit"] = True
    while True:
        stages, waiting = stages + later, survivors(waiting, later)
        margin = np.nan_to_num(np.max([stage.margin[tried] for stage in later], axis=0))
        shortfall = ((margin.clip(max=0) - ceiling[tried]) / gain[tried]).max(initial=0)
        reach = (
            np.inf if shortfall > _MOST_SHORTFALL else max(reach, least_reach + _SAFETY * shortfall)
        )
        if not len(tried := waiting[distance[waiting] <= reach]):
            return stages
        if reach == np.inf or record["returned"] + len(tried) > _MOST_RETURNED * standing:
            record["returned"] += len(waiting)
            return stages + searches.for_all.stages(runner, survivors(examples, stages))
        fill = max(_LEAST_FILL, len(tried) / len(runner.labels))
        later = searches.for_few.stages(dataclasses.replace(runner, fill=fill), tried)
        waiting = np.setdiff1d(waiting, tried)
        record["returned"] += len(tried)


def _is_large(threat: ThreatModel, image_shape: tuple[int, ...]) -> bool:
    return threat.epsilon > _MOST_NOISE * threat.noise.size(np.ones(image_shape))


def _sample(runner: Runner, dropped: np.ndarray, distance: np.ndarray) -> np.ndarray:
    count = max(_FEWEST, round(_SHARE * max(1, runner.config.effort) * len(dropped)))
    ranked = dropped[np.argsort(distance[dropped], kind="stable")]
    others = np.random.default_rng([runner.config.seed, runner.first]).permutation(ranked[count:])
    return np.sort(np.r_[ranked[:count], others[:count]])
