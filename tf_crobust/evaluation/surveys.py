"""Passes that describe a model: its clean verdicts, its gradients, and where it is weak."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.attacks import grid
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.attacks.engine.slots import Slots, Start, StepRule, Tensors, per_pixel
from tf_crobust.runtime.steps import choose

_MAPPED_PIXELS, _STEPS, _PROBED = 1 << 15, 13, 64
_OTHERS_RAN = "so searches that need none ran after each gradient attack, and count in it."


def clean_pass(context: Context, examples: np.ndarray) -> Arrays:
    """Each example's margin and predicted class, as it is."""

    def judged(rows: np.ndarray) -> Arrays:
        margin, predicted = context.pool.judge(context.clean(rows), context.labels[rows])
        return {"margin": margin, "predicted": predicted}

    return context.in_blocks(examples, lambda block: judged(examples[block]))


def weakness(context: Context, examples: np.ndarray) -> Arrays:
    """A sample's mean margin along each parameter alone, and over the shifts, broken or not."""
    count = min(1, context.config.effort) * _MAPPED_PIXELS / math.prod(context.image_shape)
    sample = examples[:: math.ceil(len(examples) / max(2, count))]
    others = [[1] * axis + [_STEPS] for axis in range(3, len(context.space.names))]
    transforms = np.vstack([*map(context.space.lattice, ([_STEPS], [1, _STEPS, _STEPS], *others))])
    margins = grid.scan(context, sample, transforms, whole=True).margin
    return {
        "weakness_transforms": transforms,
        "weakness_margin": np.nan_to_num(margins, posinf=0).mean(axis=0),
        "weakness_examples": sample,
    }


def masking(runner: Runner, examples: np.ndarray) -> str | None:
    """A warning if gradients are missing, or point no better than at random."""
    if not runner.threat.epsilon or not len(examples):
        return None
    seen = runner.survey("probe", examples[:_PROBED], _probe)
    if (flat := np.mean(seen["length"] == 0)) >= 0.25:
        return f"Gradients vanish or are missing on {flat:.0%} of a sample, {_OTHERS_RAN}"
    if (helped := np.mean(seen["rise"] > 0)) < 0.65:
        return (
            f"A step up the gradient beats a step down it on only {helped:.0%} of a sample. The "
            f"gradients mislead, {_OTHERS_RAN}"
        )
    return None


def _probe(context: Context, examples: np.ndarray) -> Arrays:
    start = context.candidates(examples, context.starts(examples), Start.CENTRE)
    return context.in_blocks(examples, lambda rows: context.step(_UpAndDown(), start.take(rows), 3))


@dataclasses.dataclass(frozen=True)
class _UpAndDown(StepRule):
    """Takes half a step up the gradient, and half a step down."""

    uses_gradient, claims, reports = True, False, ("length", "rise")

    def begin(self, slots: Slots) -> Tensors:
        return {"move": 0 * slots.point, "length": 0 * slots.epsilon, "rise": 0 * slots.epsilon}

    def loss(self, slots: Slots, logits: tf.Tensor) -> tf.Tensor:
        return losses.margin(logits, slots.label)

    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        up = per_pixel(slots.epsilon / 2) * slots.norm.steepest(gradient)
        move, margin = choose(slots.done == 0, up, -slots.move), self.loss(slots, logits)
        return {
            "point": slots.project(slots.centre + move),
            "move": move,
            "length": tf.reduce_max(abs(move), [1, 2, 3]),
            "rise": tf.where(slots.done == 2, slots.rise - margin, margin),
        }
