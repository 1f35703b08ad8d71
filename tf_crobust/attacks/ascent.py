"""Steepest steps on the noise, and on the transform too where they are asked for."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.attacks import objectives
from tf_crobust.attacks.engine.candidates import Candidates
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.slots import Slots, StepRule, Tensors, per_pixel
from tf_crobust.attacks.objectives import Loss


def ascend(
    context: Context,
    candidates: Candidates,
    steps: int,
    first: Any = 1.0,
    last: Any = 0.02,
    loss: Any = Loss.MARGIN,
    target: Any = 0,
    aimed: Any = 0,
    direction: Any = 0.0,
    move: Any = 0.0,
) -> Arrays:
    """Takes the steps, and leaves each candidate at its best point. Settings may differ by row.

    Args:
        first: the first step's size as a share of ε. Sizes fall by a cosine towards `last`.
        target: the class that a targeted `loss` aims at.
        aimed: how many of the steps come first, at full size, and climb `direction` · logits.
        move: a full-sized step on the transform, as a share of its limits.
    """
    rows = len(candidates)
    whole = {"loss": loss, "target": target, "aimed": aimed}
    real = {"first": first, "last": last, "move": move}
    settings = {name: np.full(rows, value, np.int32) for name, value in whole.items()}
    settings |= {name: np.full(rows, value, np.float32) for name, value in real.items()}
    settings["direction"] = np.broadcast_to(np.float32(direction), (rows, context.num_classes))
    rule = _Ascent(moves=bool(np.any(move) and context.space.moves))
    return context.step(rule, candidates, steps + 1, False, **settings)


@dataclasses.dataclass(frozen=True)
class _Ascent(StepRule):
    moves: bool
    uses_gradient = True

    def loss(self, slots: Slots, logits: tf.Tensor) -> tf.Tensor:
        usual = objectives.value(logits, slots.label, slots.loss, slots.target)
        return tf.where(slots.done < slots.aimed, tf.reduce_sum(slots.direction * logits, 1), usual)

    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        way = tf.maximum(slots.done - slots.aimed, 0) / tf.maximum(slots.points - slots.aimed, 1)
        fall = (1 + tf.cos(math.pi * tf.cast(way, tf.float32))) / 2
        size, norm = slots.last + (slots.first - slots.last) * fall, slots.norm
        point = slots.project(
            slots.point + per_pixel(size * slots.epsilon) * norm.steepest(gradient)
        )
        if not self.moves:
            return {"point": point}
        epsilon = per_pixel(slots.epsilon)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(slots.transform)
            warped = slots.warped(slots.transform)
        following = gradient * norm.gradient_at_centre(point, slots.centre, epsilon)
        slope = tape.gradient(warped, slots.transform, following)
        radius = (slots.high - slots.low) / 2
        moved = slots.transform + (slots.move * size)[:, None] * radius * tf.sign(slope)
        transform = tf.clip_by_value(moved, slots.low, slots.high)
        centre = slots.warped(transform)
        point = norm.reproject_after_warp(point, slots.centre, centre, epsilon)
        return {"point": point, "transform": transform, "centre": centre}
