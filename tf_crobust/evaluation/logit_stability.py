"""The measurements behind the paper's three figures."""

import dataclasses
import logging
from typing import Any

import numpy as np

from tf_crobust import losses
from tf_crobust.attacks.ascent import Loss, ascend
from tf_crobust.attacks.engine.pool import Arrays, Pool, slots_for
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.config import AttackConfig, ModelConfig
from tf_crobust.data import held
from tf_crobust.models.attacked import model_for_attacks
from tf_crobust.models.examination import examined
from tf_crobust.models.loading import load
from tf_crobust.results.stability import Stability
from tf_crobust.runtime import hardware
from tf_crobust.runtime.progress import progress_bar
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
    images, labels = held.labelled(images, labels)
    with hardware.full_precision():
        config = ModelConfig(**options)
        classifier = examined(
            load(model, config.signature, output_key=config.output_key), config, images, labels
        )
        pool = Pool(model_for_attacks(classifier, threat), slots_for(128, images.shape))
        warnings = tuple(finding.text for finding in classifier.findings)
        for sentence in warnings:
            log.warning(sentence)
        found = _measure(Stage(pool, images, labels, threat, AttackConfig()))
    return dataclasses.replace(found, warnings=warnings)


def _measure(stage: Stage) -> Stability:
    grid, labels = stage.threat.grid(), stage.labels
    upright = _follow(stage, stage.space.identity())
    clean = upright["logits"][0]
    distance, margin = np.zeros((2, 2, len(labels), len(grid)), np.float32)
    for place in progress_bar(iterable=range(len(grid)), desc="Stability", leave=False):
        logits = _follow(stage, grid[place])["logits"]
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
        *_specimens(labels, upright, _follow(stage, grid[worst])),
    )


def _follow(stage: Stage, transforms: np.ndarray) -> Arrays:
    """The `images` and their `logits`, [2, N, ...]: warped, and at the last point of PGD."""
    count = len(stage.labels)
    start = stage.candidates(
        np.arange(count), np.broadcast_to(transforms, (count, transforms.shape[-1])), Start.CENTRE
    )
    steps = PGD_STEPS - 1, _STEP_SHARE, _STEP_SHARE, Loss.CROSS_ENTROPY
    seen = ascend(stage, start, *steps, reports=["centre", "point"], claims=False)
    images = np.stack([seen["centre"], seen["point"]])
    return {"images": images, "logits": np.stack([*map(stage.pool.logits, images)])}


def _specimens(labels: np.ndarray, *followed: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A few images in four forms, above all those that only the composition breaks."""
    forms, logits = (
        np.vstack([part[name] for part in followed]).swapaxes(0, 1) for name in ("images", "logits")
    )
    predicted = logits.argmax(axis=2)
    telling = ((predicted == labels[:, None]) == [True, True, True, False]) @ [4, 1, 1, 2]
    shown = np.argsort(-telling, kind="stable")[:_SPECIMENS]
    return np.round(255 * forms[shown]).astype(np.uint8), labels[shown], predicted[shown]
