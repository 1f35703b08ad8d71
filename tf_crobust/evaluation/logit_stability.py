"""The measurements behind the paper's three figures."""

import dataclasses
import logging
from typing import Any

import numpy as np

from tf_crobust import hardware
from tf_crobust.attacks.box import Box
from tf_crobust.attacks.candidates import identity
from tf_crobust.attacks.engine import Engine, Reading
from tf_crobust.attacks.objectives import Loss, Objective
from tf_crobust.config import ModelConfig
from tf_crobust.data.arrays import as_unit, clean_images, clean_labels
from tf_crobust.evaluation.classifier import Classifier
from tf_crobust.evaluation.loading import load
from tf_crobust.progress import progress_bar
from tf_crobust.stability import Stability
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
    images = clean_images(images)
    labels = clean_labels(labels, len(images))
    with hardware.full_precision():
        config = ModelConfig(**options)
        classifier = Classifier(load(model, config.signature), config, images, labels)
        classifier.refuse_other_conventions()
        engine = Engine(classifier.target(threat.epsilon))
        for sentence in classifier.warnings:
            log.warning(sentence)
        found = _Probe(engine, images, labels, threat).measure()
    return dataclasses.replace(found, warnings=tuple(classifier.warnings))


class _Probe:
    def __init__(
        self, engine: Engine, images: np.ndarray, labels: np.ndarray, threat: ThreatModel
    ) -> None:
        self._engine, self._labels, self._threat = engine, labels, threat
        self._images = as_unit(images)

    def measure(self) -> Stability:
        grid, count = self._threat.grid(), len(self._labels)
        clean = self._read(self._images)
        distance, margin = np.zeros((2, 2, count, len(grid)), np.float32)
        for place in progress_bar(iterable=range(len(grid)), desc="Stability", leave=False):
            for kind, points in enumerate(self._attacked(np.tile(grid[place], (count, 1)))):
                reading = self._read(points)
                distance[kind, :, place] = np.linalg.norm(reading.logits - clean.logits, axis=1)
                margin[kind, :, place] = reading.margin
        size = np.maximum(np.linalg.norm(clean.logits, axis=1, keepdims=True), 1e-30)
        distances = np.stack([distance, distance / size], axis=1)
        worst = margin[0].argmax(axis=1)
        withstands_warps = (clean.margin < 0) & (margin[0] < 0).all(axis=1)
        return Stability(
            grid,
            np.median(distances, axis=2),
            np.median(distances, axis=3),
            withstands_warps & (margin[1, np.arange(count), worst] < 0),
            withstands_warps & (margin[1] < 0).all(axis=1),
            *self._specimens(grid[worst]),
        )

    def _read(self, points: np.ndarray) -> Reading:
        return self._engine.read(points, self._labels)

    def _attacked(self, transforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The warped images, and the last point of PGD around them."""
        threat, objective = self._threat, Objective(Loss.CROSS_ENTROPY)
        points = warped = self._engine.warp(self._images, transforms, threat.fill)
        box = Box.around(warped, threat.epsilon)
        for _ in range(PGD_STEPS):
            gradient = self._engine.slope(points, self._labels, objective).gradient
            points = box.clip(points + _STEP_SHARE * threat.epsilon * np.sign(gradient))
        return warped, points

    def _specimens(self, worst: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A few images in four forms, above all those that only the composition breaks."""
        forms = [*self._attacked(identity(len(worst))), *self._attacked(worst)]
        predicted = np.stack([self._read(form).logits.argmax(axis=1) for form in forms], axis=1)
        telling = ((predicted == self._labels[:, None]) == [True, True, True, False]) @ [4, 1, 1, 2]
        shown = np.argsort(-telling, kind="stable")[:_SPECIMENS]
        pixels = np.stack([form[shown] for form in forms], axis=1)
        return np.round(255 * pixels).astype(np.uint8), self._labels[shown], predicted[shown]
