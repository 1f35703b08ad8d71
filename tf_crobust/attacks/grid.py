"""Try fixed transforms on every example. One scan serves all the attacks that start from it."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.attacks.engine.candidates import RIVALS
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.attacks.engine.slots import Slots, Start, StepRule, Tensors
from tf_crobust.attacks.engine.stage import Stage

# A slot visits so many transforms in one call.
PER_SLOT = 12
# Two transforms are neighbours within this distance, where each parameter's radius is 1.
_NEAR = 0.55
# Transforms are drawn from limits this much wider and clipped, as most worst cases lie on a limit.
_WIDER = 1.5


class Scan(NamedTuple):
    """What a scan learnt of each example. Rows are whole only for examples that it did not break.

    Args:
        transforms: [G, P].
        margin: [N, G].
        targets: [N, T], the wrong classes that came nearest to winning, nearest first.
        target_transforms: [N, T, P], where each did so.
        farthest: [N, P], the transform of highest KL from the clean prediction, if asked for.
    """

    examples: np.ndarray
    transforms: np.ndarray
    margin: np.ndarray
    targets: np.ndarray
    target_transforms: np.ndarray
    farthest: np.ndarray

    def of(self, examples: np.ndarray) -> "Scan":
        """The rows of some of its examples."""
        rows = np.searchsorted(self.examples, examples)
        return Scan(examples, self.transforms, *(part[rows] for part in self[2:]))

    @property
    def worst(self) -> np.ndarray:
        """Each example's transform of highest margin."""
        return self.transforms[self.margin.argmax(axis=1)]

    def diverse(self, radius: np.ndarray, count: int) -> np.ndarray:
        """Each example's `count` worst transforms, passing over neighbours: [N, count, P]."""
        scaled = self.transforms / np.maximum(radius, 1e-9)
        lengths = (scaled**2).sum(axis=1)
        score = self.margin.argsort(axis=1, kind="stable").argsort(axis=1).astype(np.float32)
        picks = []
        for _ in range(min(count, len(scaled))):
            pick = score.argmax(axis=1)
            squares = lengths[pick, None] + lengths - 2 * scaled[pick] @ scaled.T
            score -= len(scaled) * (squares < _NEAR**2)
            score[np.arange(len(pick)), pick] = -np.inf
            picks.append(pick)
        return self.transforms[np.stack(picks, axis=1)]


@dataclasses.dataclass(frozen=True)
class Grid(PooledAttack):
    """Evenly spaced rotations and shifts. The default is the paper's grid of 300.

    Args:
        by_kl: scan a broken example to the end too, and note where its prediction moves most.
    """

    angles: int = 12
    shifts: int = 5
    by_kl: bool = False
    name, threat, is_separable = "rt", "rt", True

    def cost(self, effort: float) -> float:
        return self.angles * self.shifts**2

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        whole = dataclasses.replace(self, by_kl=True)
        return [runner.finished(whole, examples) or runner.run(self, examples, "grid")]

    def search(self, stage: Stage, examples: np.ndarray) -> Scan:
        return scan(stage, examples, stage.threat.grid(self.angles, self.shifts), self.by_kl)


def scan(stage: Stage, examples: np.ndarray, transforms: np.ndarray, whole: bool = False) -> Scan:
    """Tries the transforms on each example: until it breaks, or all of them if `whole`."""
    # Far transforms break most, so they come first.
    shares = np.abs(transforms / np.maximum(stage.space.radius, 1e-9))
    reach = shares.sum(axis=1, dtype=float) + shares[:, 0]
    groups = math.ceil(len(transforms) / PER_SLOT)
    order = np.resize(np.argsort(-reach, kind="stable"), (groups, PER_SLOT))

    def work(block: slice) -> Arrays:
        rows = examples[block]
        count, places = len(rows), np.tile(order, (len(rows), 1))
        field = stage.candidates(rows, transforms[np.tile(order[:, 0], (count, 1))], Start.CENTRE)
        clean = np.zeros((count, stage.num_classes), np.float32)
        if whole:
            clean = np.nan_to_num(stage.pool.logits(stage.clean(rows)), posinf=0, neginf=0)
        settings = {"route": transforms[places], "reference": clean.repeat(groups, axis=0)}
        reports = ("margins", "divergences", "gap", "gap_stop")
        seen = stage.step(_Visit(), field, PER_SLOT, reports, whole, **settings)
        margin, divergence = np.zeros((2, count, len(transforms)), np.float32)
        margin[:, order.ravel()] = seen["margins"].reshape(count, -1)
        divergence[:, order.ravel()] = seen["divergences"].reshape(count, -1)
        gaps, stops = (seen[name].reshape(count, groups, -1) for name in ("gap", "gap_stop"))
        targets = stage.rivals_by(gaps.max(axis=1), rows, RIVALS)
        group = np.take_along_axis(gaps.argmax(axis=1), targets, axis=1)
        stop = stops[np.arange(count)[:, None], group, targets]
        return {
            "margin": margin,
            "targets": targets,
            "target_transforms": transforms[order[group, stop]],
            "farthest": transforms[divergence.argmax(axis=1)],
        }

    return Scan(examples, transforms, **stage.in_blocks(examples, work, stage.block_size(groups)))


def margins_at(stage: Stage, examples: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """The margins [N, G] at transforms [N, G, P]. A broken example's row may be incomplete."""
    count = transforms.shape[1]
    routes = transforms[:, np.resize(np.arange(count), (math.ceil(count / PER_SLOT), PER_SLOT))]
    field = stage.candidates(examples, routes[:, :, 0], Start.CENTRE)
    reference = np.zeros((len(field), stage.num_classes), np.float32)
    route = routes.reshape(-1, PER_SLOT, transforms.shape[2])
    seen = stage.step(_Visit(), field, PER_SLOT, ["margins"], route=route, reference=reference)
    margins = seen.get("margins", np.zeros(route.shape[:2], np.float32))  # All may be broken.
    return margins.reshape(len(examples), -1)[:, :count]


def random_transforms(stage: Stage, examples: np.ndarray, count: int) -> np.ndarray:
    """So many for each example: [N, count, P]."""
    draws = stage.uniform(examples, [count, len(stage.space.names)])
    return stage.space.clip(stage.space.at(_WIDER * draws))


def half_pixel_shifts(stage: Stage, draws: np.ndarray) -> np.ndarray:
    """For each row of draws from −1 to 1, one of the upright shifts at which a warp blurs most."""
    shifts = stage.threat.half_pixel_shifts()
    return shifts[((draws[..., 0] + 1) / 2 * len(shifts)).astype(int) % len(shifts)]


def try_nearby(
    stage: Stage, examples: np.ndarray, around: np.ndarray, sizes: np.ndarray, *purpose: int
) -> None:
    """Tries a random step of each size, as a share of the limits, from each example's transform."""
    draws = stage.uniform(examples, [2, len(sizes), len(stage.space.names)], *purpose)
    # Half of the parameters keep their values, as the worst point often lies on their limits.
    moves = sizes[:, None] * stage.space.radius * draws[:, 0] * (draws[:, 1] > 0)
    margins_at(stage, examples, stage.space.clip(around[:, None] + moves))


@dataclasses.dataclass(frozen=True)
class _Visit(StepRule):
    """Goes along a `route` of transforms. `gap` is the most that each class beat the label by."""

    def begin(self, slots: Slots) -> Tensors:
        along = dict.fromkeys(("margins", "divergences"), tf.zeros(tf.shape(slots.route)[:2]))
        shape = tf.shape(slots.reference)
        return along | {"gap": tf.fill(shape, -np.inf), "gap_stop": tf.zeros(shape, tf.int32)}

    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        margin, is_here = (
            slots.criterion.margin(logits, slots.label),
            tf.range(PER_SLOT) == slots.done[:, None],
        )
        logits = tf.where(tf.math.is_finite(logits), logits, 0.0)
        divergence = tf.where(
            margin < np.inf, losses.kl_divergence(slots.reference, logits), np.inf
        )
        gap = logits - tf.gather(slots.merged(logits), slots.label[:, None], batch_dims=1)
        transform = tf.gather(slots.route, tf.minimum(slots.done + 1, PER_SLOT - 1), batch_dims=1)
        return {
            "margins": tf.where(is_here, margin[:, None], slots.margins),
            "divergences": tf.where(is_here, divergence[:, None], slots.divergences),
            "gap": tf.maximum(gap, slots.gap),
            "gap_stop": tf.where(gap > slots.gap, slots.done[:, None], slots.gap_stop),
            "transform": transform,
            "point": slots.warped(transform),
        }
