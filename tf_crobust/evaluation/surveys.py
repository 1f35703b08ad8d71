"""Passes that describe a model: its clean verdicts, and the transforms at which it is weak."""

import dataclasses
import math

import numpy as np

from tf_crobust.attacks import grid
from tf_crobust.attacks.context import Context
from tf_crobust.attacks.pool import Arrays
from tf_crobust.attacks.pooled import PooledAttack

_MAPPED_PIXELS, _STEPS = 1 << 15, 13


@dataclasses.dataclass(frozen=True)
class Clean(PooledAttack):
    """Each example's margin and predicted class, as it is."""

    def cost(self, effort: float) -> float:
        return 1

    def search(self, context: Context, examples: np.ndarray) -> Arrays:
        def work(block: slice) -> Arrays:
            rows = examples[block]
            margin, predicted = context.pool.judge(context.clean(rows), context.labels[rows])
            return {"margin": margin, "predicted": predicted}

        return context.in_blocks(examples, work)


@dataclasses.dataclass(frozen=True)
class Weakness(PooledAttack):
    """A sample's mean margin at each pure rotation and each pure shift, broken or not."""

    threat = "rt"

    def search(self, context: Context, examples: np.ndarray) -> Arrays:
        count = min(1, context.config.effort) * _MAPPED_PIXELS / math.prod(context.image_shape)
        sample = examples[:: math.ceil(len(examples) / max(2, count))]
        transforms = np.vstack([context.threat.grid(_STEPS, 1), context.threat.grid(1, _STEPS)])
        margins = grid.scan(context, sample, transforms, whole=True).margin
        return {
            "weakness_transforms": transforms,
            "weakness_margin": np.nan_to_num(margins, posinf=0).mean(axis=0),
            "weakness_examples": sample,
        }
