"""APGD (Croce and Hein, ICML 2020)."""

import dataclasses

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.attacks.engine.slots import Slots, Start, StepRule, Tensors, per_pixel
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.fallbacks import GradientAttack
from tf_crobust.errors import check_range
from tf_crobust.runtime.steps import choose

_CHECKPOINT_PERCENTS = (22, 41, 57, 70, 80, 87, 93, 99)
_UNTARGETED = -1


@dataclasses.dataclass(frozen=True)
class APGD(GradientAttack):
    """PGD with momentum, and a step that each image halves when it stalls.

    It makes one run on cross-entropy, then one on the targeted DLR loss for each likely class.

    Args:
        steps: of each run, at an effort of 1.
        targets: how many wrong classes get a run, likeliest first.
    """

    steps: int = 100
    targets: int = 9
    threat = "linf"

    def __post_init__(self) -> None:
        check_range("steps", self.steps, 1)
        check_range("targets", self.targets, 0)

    def cost(self, effort: float) -> float:
        return 2 * (effort * self.steps + 1) * (1 + self.targets)

    def block_size(self, stage: Stage) -> int:
        return stage.block_size(1 + self.targets)

    def search_block(self, stage: Stage, examples: np.ndarray) -> None:
        steps = stage.scaled(self.steps)
        transforms = stage.starts(examples)
        targets = np.insert(stage.rivals(examples, transforms, self.targets), 0, _UNTARGETED, 1)
        transforms = transforms[:, None].repeat(targets.shape[1], axis=1)
        runs = stage.candidates(examples, transforms, Start.RANDOM)
        marks = np.tile(np.pad(checkpoints(steps), (0, 8), "edge")[:8], (len(runs), 1))
        settings = {"target": targets.astype(np.int32).ravel(), "marks": marks.astype(np.int32)}
        stage.step(_MomentumStep(), runs, steps + 1, (), False, **settings)


def checkpoints(steps: int) -> list[int]:
    """The steps after which a run may halve its step size."""
    return sorted({max(1, round(percent * steps / 100)) for percent in _CHECKPOINT_PERCENTS})


@dataclasses.dataclass(frozen=True)
class _MomentumStep(StepRule):
    """`top_` is by the loss. `rises` and `window` count since the last checkpoint."""

    uses_gradient = True

    def begin(self, slots: Slots) -> Tensors:
        zero = tf.zeros_like(slots.epsilon)
        images = dict.fromkeys(("previous", "top_point", "top_direction"), slots.point)
        state = {
            "last_loss": zero + np.inf,
            "top_loss": zero - np.inf,
            "checked_loss": zero - np.inf,
        }
        counts = {"rises": zero, "window": zero - 1, "just_halved": zero + 1}
        return images | state | counts | {"size": 2 * slots.epsilon}

    def loss(self, slots: Slots, logits: tf.Tensor) -> tf.Tensor:
        gap = losses.targeted_margin(slots.merged(logits), slots.label, slots.target)
        targeted = gap / losses.dlr_scale(logits)
        untargeted = slots.criterion.log_odds(logits, slots.label)
        return tf.where(slots.target == _UNTARGETED, untargeted, targeted)

    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        loss, direction = self.loss(slots, logits), slots.norm.steepest(gradient)
        rises, window = slots.rises + tf.cast(loss > slots.last_loss, tf.float32), slots.window + 1
        is_top = loss > slots.top_loss
        top_loss = tf.where(is_top, loss, slots.top_loss)
        top_point = choose(is_top, slots.point, slots.top_point)
        top_direction = choose(is_top, direction, slots.top_direction)

        checks = tf.reduce_any(slots.marks == slots.done[:, None], axis=1)
        stalled = (slots.just_halved == 0) & (top_loss <= slots.checked_loss)
        halves = checks & ((rises <= 0.75 * window) | stalled)
        size = tf.where(halves, slots.size / 2, slots.size)
        here, direction = (
            choose(halves, top_point, slots.point),
            choose(halves, top_direction, direction),
        )

        plain = slots.project(here + per_pixel(size) * direction)
        eased = slots.project(here + 0.75 * (plain - here) + 0.25 * (here - slots.previous))
        return {
            "point": choose(slots.done == 0, plain, eased),
            "previous": here,
            "size": size,
            "last_loss": loss,
            "top_loss": top_loss,
            "top_point": top_point,
            "top_direction": top_direction,
            "checked_loss": tf.where(checks, top_loss, slots.checked_loss),
            "just_halved": tf.where(checks, tf.cast(halves, tf.float32), slots.just_halved),
            "rises": tf.where(checks, 0.0, rises),
            "window": tf.where(checks, 0.0, window),
        }
