"""Try fixed transforms on every example. One scan serves all the attacks that start from it."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.attacks.engine.candidates import Candidates, rivals
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.leads import Scan
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, Stage
from tf_crobust.attacks.engine.slots import Slots, Start, StepRule, Tensors

PER_SLOT, _TARGETS = 12, 9


@dataclasses.dataclass(frozen=True)
class Grid(PooledAttack):
    """Evenly spaced rotations and shifts. The default is the paper's grid of 300.

    Args:
        by_kl: scan a broken example to the end too, and note where its prediction moves most.
    """

    angles: int = 12
    shifts: int = 5
    by_kl: bool = False
    name, threat = "rt", "rt"

    def cost(self, effort: float) -> float:
        return self.angles * self.shifts**2

    def stages(self, runner: Runner, examples: np.ndarray) -> list[Stage]:
        whole = dataclasses.replace(self, by_kl=True)
        return [
            runner.finished(whole, examples, "grid", True)
            or runner.run(self, examples, name="grid", separable=True)
        ]

    def search(self, context: Context, examples: np.ndarray) -> None:
        transforms = context.threat.grid(self.angles, self.shifts)
        context.leads.scan = scan(context, examples, transforms, self.by_kl)


def scan(
    context: Context, examples: np.ndarray, transforms: np.ndarray, whole: bool = False
) -> Scan:
    """Tries the transforms on each example: until it breaks, or all of them if `whole`."""
    # Far transforms break most, so they come first.
    shares = np.abs(transforms / np.maximum(context.space.radius, 1e-9))
    reach = shares.sum(axis=1, dtype=float) + shares[:, 0]
    groups = math.ceil(len(transforms) / PER_SLOT)
    order = np.resize(np.argsort(-reach, kind="stable"), (groups, PER_SLOT))

    def work(block: slice) -> Arrays:
        rows = examples[block]
        count, labels, places = len(rows), context.labels[rows], np.tile(order, (len(rows), 1))
        field = context.candidates(rows, transforms[np.tile(order[:, 0], (count, 1))], Start.CENTRE)
        clean = np.zeros((count, context.num_classes), np.float32)
        if whole:
            clean = logits_at(
                context, context.candidates(rows, context.space.identity(count), Start.CENTRE)
            )
        settings = {"route": transforms[places], "reference": clean.repeat(groups, axis=0)}
        seen = context.step(_Visit(), field, PER_SLOT, whole, **settings)
        margin, divergence = np.zeros((2, count, len(transforms)), np.float32)
        margin[:, order.ravel()] = seen["margins"].reshape(count, -1)
        divergence[:, order.ravel()] = seen["divergences"].reshape(count, -1)
        gaps, stops = (seen[name].reshape(count, groups, -1) for name in ("gap", "gap_stop"))
        targets = rivals(gaps.max(axis=1), labels, _TARGETS)
        group = np.take_along_axis(gaps.argmax(axis=1), targets, axis=1)
        stop = stops[np.arange(count)[:, None], group, targets]
        return {
            "margin": margin,
            "targets": targets,
            "target_transforms": transforms[order[group, stop]],
            "farthest": transforms[divergence.argmax(axis=1)],
        }

    return Scan(
        examples, transforms, **context.in_blocks(examples, work, context.block_size(groups))
    )


def margins_at(context: Context, examples: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """The margins [N, G] at transforms [N, G, P]. A broken example's row may be incomplete."""
    count = transforms.shape[1]
    routes = transforms[:, np.resize(np.arange(count), (math.ceil(count / PER_SLOT), PER_SLOT))]
    field = context.candidates(examples, routes[:, :, 0], Start.CENTRE)
    reference = np.zeros((len(field), context.num_classes), np.float32)
    route = routes.reshape(-1, PER_SLOT, transforms.shape[2])
    seen = context.step(_Visit(), field, PER_SLOT, route=route, reference=reference)
    return seen["margins"].reshape(len(examples), -1)[:, :count]


def logits_at(context: Context, candidates: Candidates) -> np.ndarray:
    """The logits at each candidate's start, less that of its label."""
    count = len(candidates)
    route = candidates.transform[:, None].repeat(PER_SLOT, axis=1)
    reference = np.zeros((count, context.num_classes), np.float32)
    return context.step(_Visit(), candidates, 1, True, route=route, reference=reference)["gap"]


@dataclasses.dataclass(frozen=True)
class _Visit(StepRule):
    """Goes along a `route` of transforms. `gap` is the most that each class beat the label by."""

    reports = ("margins", "divergences", "gap", "gap_stop")

    def begin(self, slots: Slots) -> Tensors:
        along = dict.fromkeys(("margins", "divergences"), tf.zeros(tf.shape(slots.route)[:2]))
        shape = tf.shape(slots.reference)
        return along | {"gap": tf.fill(shape, -np.inf), "gap_stop": tf.zeros(shape, tf.int32)}

    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        margin, is_here = (
            losses.margin(logits, slots.label),
            tf.range(PER_SLOT) == slots.done[:, None],
        )
        logits = tf.where(tf.math.is_finite(logits), logits, 0.0)
        divergence = tf.where(
            margin < np.inf, losses.kl_divergence(slots.reference, logits), np.inf
        )
        gap = logits - tf.gather(logits, slots.label[:, None], batch_dims=1)
        transform = tf.gather(slots.route, tf.minimum(slots.done + 1, PER_SLOT - 1), batch_dims=1)
        return {
            "margins": tf.where(is_here, margin[:, None], slots.margins),
            "divergences": tf.where(is_here, divergence[:, None], slots.divergences),
            "gap": tf.maximum(gap, slots.gap),
            "gap_stop": tf.where(gap > slots.gap, slots.done[:, None], slots.gap_stop),
            "transform": transform,
            "point": slots.warped(transform),
        }
