"""The measurements behind the paper's three figures."""

import dataclasses
import logging
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.pool import Arrays, Pool, slots_for
from tf_crobust.attacks.engine.slots import Slots, Start, StepRule, Tensors, per_pixel
from tf_crobust.config import AttackConfig, ModelConfig
from tf_crobust.data.arrays import clean_examples
from tf_crobust.models.attacked import model_for_attacks
from tf_crobust.models.examination import examined
from tf_crobust.models.loading import load
from tf_crobust.results.stability import Stability
from tf_crobust.runtime import hardware
from tf_crobust.runtime.progress import progress_bar
from tf_crobust.runtime.steps import choose
from tf_crobust.threat import ThreatModel

log = logging.getLogger(__name__)

PGD_STEPS = 10
_STEP_SHARE, _SPECIMENS = 1 / 4, 3


def measure_stability(
    model: Any, images: Any, labels: Any, threat: ThreatModel, **options: Any
) -> Stability:
    """Follows the logits to each point of the grid, and through ten PGD steps around it.

        measure_stability("runs/all", images[:128], labels[:128], threat).by_strength()

    Args:
        **options: any field of `ModelConfig`, such as `input_range=255`.
    """
    images, labels = clean_examples(images, labels)
    with hardware.full_precision():
        config = ModelConfig(**options)
        classifier = examined(
            load(model, config.signature, output_key=config.output_key), config, images, labels
        )
        pool = Pool(model_for_attacks(classifier, threat), slots_for(128, images.shape))
        warnings = tuple(finding.text for finding in classifier.findings)
        for sentence in warnings:
            log.warning(sentence)
        found = _measure(Context(pool, images, labels, threat, AttackConfig()))
    return dataclasses.replace(found, warnings=warnings)


def _measure(context: Context) -> Stability:
    grid, labels = context.threat.grid(), context.labels
    upright = _follow(context, context.space.identity())
    clean = upright["logits"][0]
    distance, margin = np.zeros((2, 2, len(labels), len(grid)), np.float32)
    for place in progress_bar(iterable=range(len(grid)), desc="Stability", leave=False):
        logits = _follow(context, grid[place])["logits"]
        distance[..., place] = np.linalg.norm(logits - clean, axis=2)
        margin[..., place] = losses.margin(logits, labels)
    size = np.maximum(np.linalg.norm(clean, axis=1, keepdims=True), 1e-30)
    distances, worst = np.stack([distance, distance / size], axis=1), margin[0].argmax(axis=1)
    withstands_warps = (losses.margin(clean, labels).numpy() < 0) & (margin[0] < 0).all(axis=1)
    return Stability(
        grid,
        np.median(distances, axis=2),
        np.median(distances, axis=3),
        withstands_warps & (margin[1, np.arange(len(labels)), worst] < 0),
        withstands_warps & (margin[1] < 0).all(axis=1),
        *_specimens(labels, upright, _follow(context, grid[worst])),
    )


def _follow(context: Context, transforms: np.ndarray) -> Arrays:
    """The `images` and their `logits`, [2, N, ...]: warped, and at the last point of PGD."""
    count = len(context.labels)
    start = context.candidates(
        np.arange(count), np.broadcast_to(transforms, (count, transforms.shape[-1])), Start.CENTRE
    )
    seen = context.step(_Step(context.num_classes), start, PGD_STEPS + 1)
    return {
        "images": np.stack([seen["centre"], seen["last_point"]]),
        "logits": np.stack([seen["first_logits"], seen["last_logits"]]),
    }


def _specimens(labels: np.ndarray, *followed: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A few images in four forms, above all those that only the composition breaks."""
    forms, logits = (
        np.vstack([part[name] for part in followed]).swapaxes(0, 1) for name in ("images", "logits")
    )
    predicted = logits.argmax(axis=2)
    telling = ((predicted == labels[:, None]) == [True, True, True, False]) @ [4, 1, 1, 2]
    shown = np.argsort(-telling, kind="stable")[:_SPECIMENS]
    return np.round(255 * forms[shown]).astype(np.uint8), labels[shown], predicted[shown]


@dataclasses.dataclass(frozen=True)
class _Step(StepRule):
    num_classes: int
    uses_gradient, claims = True, False
    reports = ("centre", "last_point", "first_logits", "last_logits")

    def begin(self, slots: Slots) -> Tensors:
        logits = tf.zeros([tf.shape(slots.label)[0], self.num_classes])
        return {"last_point": slots.point, "first_logits": logits, "last_logits": logits}

    def loss(self, slots: Slots, logits: tf.Tensor) -> tf.Tensor:
        return losses.log_odds_against(logits, slots.label)

    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        move = per_pixel(_STEP_SHARE * slots.epsilon) * slots.norm.steepest(gradient)
        return {
            "point": slots.project(slots.point + move),
            "last_point": slots.point,
            "first_logits": choose(slots.done == 0, logits, slots.first_logits),
            "last_logits": logits,
        }
