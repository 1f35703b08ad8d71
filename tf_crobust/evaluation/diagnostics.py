"""Signs that a figure may be too high, or may not mean what it seems to, as plain sentences."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.attacks.context import Context
from tf_crobust.attacks.given import OUTSIDE
from tf_crobust.attacks.pool import Arrays, Pool
from tf_crobust.attacks.pooled import PooledAttack
from tf_crobust.attacks.runner import Runner
from tf_crobust.attacks.slots import Slots, Start, StepRule, Tensors, per_pixel
from tf_crobust.models.protocol import VERDICT_DRAWS, WRONG_SHARE
from tf_crobust.runtime.steps import choose

_PROBED = 64
_OTHERS_RAN = "so searches that need none ran after each gradient attack, and count in it."


def of_clean_pass(pool: Pool, labels: np.ndarray, accuracy: float) -> Iterator[str]:
    """Warns of a randomised model, and of clean figures that say little."""
    if pool.model.randomised:
        yield (
            f"The model is randomised. Gradients were averaged over {pool.draws} draws, "
            f"and an image is wrong if {WRONG_SHARE:.0%} or more of {VERDICT_DRAWS} draws are."
        )
    chance = 1 / pool.model.num_classes
    if accuracy <= chance + min(0.1, chance):
        yield (
            f"Clean accuracy is {accuracy:.1%}, near chance ({chance:.1%}). Check the labels, and "
            "--input_range, --input_mean and --input_std."
        )
    if len(np.unique(labels)) == 1 < len(labels):
        yield "All the examples are of one class, on which a constant model would look robust."


def of_gradients(runner: Runner, examples: np.ndarray) -> str | None:
    """A warning if gradients are missing, or point no better than at random."""
    if not runner.threat.epsilon or not len(examples):
        return None
    seen = runner.run(Probe(), examples[:_PROBED]).value
    if (flat := seen["flat"].mean()) >= 0.25:
        return f"Gradients vanish or are missing on {flat:.0%} of a sample, {_OTHERS_RAN}"
    if (helped := seen["helped"].mean()) < 0.65:
        return (
            f"A step up the gradient beats a step down it on only {helped:.0%} of a sample. The "
            f"gradients mislead, {_OTHERS_RAN}"
        )
    return None


@dataclasses.dataclass(frozen=True)
class Probe(PooledAttack):
    """Takes half a step up each example's gradient, and half a step down."""

    def search(self, context: Context, examples: np.ndarray) -> Arrays:
        def work(block: slice) -> Arrays:
            rows = examples[block]
            seen = context.step(
                _UpAndDown(), context.candidates(rows, np.zeros((len(rows), 3)), Start.CENTRE), 3
            )
            return {"flat": seen["length"] == 0, "helped": seen["rise"] > 0}

        return context.in_blocks(examples, work)


@dataclasses.dataclass(frozen=True)
class _UpAndDown(StepRule):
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


def of_square(
    accuracy: dict[str, float], stages: Iterable[dict[str, Any]], count: int
) -> Iterator[str]:
    """Warns where a search without gradients did better than those with them."""
    # Square that was asked for by name has had no gradient attack before it.
    asked = "square" if "square" in accuracy else None
    records = [stage for stage in stages if stage["name"] != asked and "curve" not in stage]
    missed = sum(record["broken"] for record in records if record["name"].startswith("square"))
    by_gradients = [accuracy[name] for name in ("pgd", "aaa", "apgd") if name in accuracy]
    if by_gradients and "square" in accuracy:
        missed = max(missed, round((min(by_gradients) - accuracy["square"]) * count))
    if missed >= max(2, 0.01 * count):
        yield (
            f"Square, which uses no gradient, broke {missed} examples more than the gradient "
            "attacks. The model may mask its gradients: try a higher --effort or a --surrogate."
        )


def of_outside(counts: Mapping[str, int]) -> Iterator[str]:
    """Warns of tries from outside the package that the threat does not allow."""
    for name, count in counts.items():
        if count:
            yield f"The attack {name} did not search {count} examples. {OUTSIDE}"


def of_levels(levels: int | None) -> Iterator[str]:
    """Says that the figures are for a narrower threat."""
    if levels:
        yield (
            f"Only breaks that survive rounding to {levels} pixel levels count, so the figures may "
            "be higher than those for any pixel value."
        )


def of_non_finite(count: int) -> Iterator[str]:
    """Warns of outputs that are NaN or infinite."""
    if count:
        yield f"The model gave non-finite outputs (NaN or infinity) {count} times; each is wrong."
