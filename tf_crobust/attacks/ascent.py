"""Steepest steps on the noise, and on the transform too where they are asked for."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.attacks.engine.candidates import Candidates
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.slots import Slots, StepRule, Tensors, per_pixel
from tf_crobust.attacks.engine.stage import Stage

# A step of ε on the noise goes with one of this share of the limits on the transform.
MOVE = 0.06


class Loss(enum.IntEnum):
    """What a step climbs. Each row names its own, so one compiled kernel serves all."""

    MARGIN = 0
    CROSS_ENTROPY = 1
    TARGETED_MARGIN = 2


def ascend(
    stage: Stage,
    candidates: Candidates,
    steps: int,
    first: Any = 1.0,
    last: Any = 0.02,
    loss: Any = Loss.MARGIN,
    target: Any = 0,
    aimed: Any = 0,
    direction: Any = 0.0,
    move: Any = 0.0,
    reports: Sequence[str] = (),
    claims: bool = True,
    held: np.ndarray | None = None,
) -> Arrays:
    """Takes the steps, and leaves each candidate at its best point. Settings may differ by row.

    Args:
        first: the first step's size as a share of ε. Sizes fall by a cosine towards `last`.
        target: the class that a targeted `loss` aims at.
        aimed: how many of the steps come first, at full size, and climb `direction` · logits.
        move: a full-sized step on the transform, as a share of its limits.
        reports: what to return, such as `first_loss` and `top_loss`, or the `point` and the
            `transform` that one more step leads to.
        claims: as for a `StepRule`.
        held: for each parameter, whether it keeps its value.
    """
    rows = len(candidates)
    whole = {"loss": loss, "target": target, "aimed": aimed}
    real = {"first": first, "last": last, "move": move}
    settings = {name: np.full(rows, value, np.int32) for name, value in whole.items()}
    settings |= {name: np.full(rows, value, np.float32) for name, value in real.items()}
    settings["direction"] = np.broadcast_to(np.float32(direction), (rows, stage.num_classes))
    if held is not None:
        for name in ("low", "high"):
            settings[name] = np.where(held, candidates.transform, getattr(stage.space, name))
    rule = _Ascent(bool(np.any(move) and stage.space.moves), claims)
    return stage.step(rule, candidates, steps + 1, reports, False, **settings)


@dataclasses.dataclass(frozen=True)
class _Ascent(StepRule):
    moves: bool
    claims: bool = True
    uses_gradient = True

    def begin(self, slots: Slots) -> Tensors:
        return dict.fromkeys(("first_loss", "top_loss"), slots.best_margin)

    def loss(self, slots: Slots, logits: tf.Tensor) -> tf.Tensor:
        merged = slots.merged(logits)
        by_kind = {
            Loss.MARGIN: losses.margin(merged, slots.label),
            Loss.CROSS_ENTROPY: slots.criterion.log_odds(logits, slots.label),
            Loss.TARGETED_MARGIN: losses.targeted_margin(merged, slots.label, slots.target),
        }
        usual = sum(tf.where(slots.loss == int(kind), each, 0.0) for kind, each in by_kind.items())
        return tf.where(slots.done < slots.aimed, tf.reduce_sum(slots.direction * merged, 1), usual)

    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        way = tf.maximum(slots.done - slots.aimed, 0) / tf.maximum(slots.points - slots.aimed, 1)
        fall = (1 + tf.cos(math.pi * tf.cast(way, tf.float32))) / 2
        size = tf.where(way < 1, slots.last + (slots.first - slots.last) * fall, 0.0)
        norm, epsilon, loss = slots.norm, per_pixel(slots.epsilon), self.loss(slots, logits)
        point = slots.project(slots.point + per_pixel(size) * epsilon * norm.steepest(gradient))
        changes = {
            "point": point,
            "first_loss": tf.where(slots.done == 0, loss, slots.first_loss),
            "top_loss": tf.maximum(loss, slots.top_loss),
        }
        if not self.moves:
            return changes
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
        return changes | {"point": point, "transform": transform, "centre": centre}
