"""Try fixed transforms on every example. One scan serves all the attacks that start from it."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust import losses
from tf_crobust.attacks.arena import Arena, Arrays
from tf_crobust.attacks.candidates import rivals

_CHUNK = 12
_TARGETS = 9


class Survey(NamedTuple):
    """What a scan learnt of each example. Rows are whole only for examples that it did not break.

    Args:
        transforms: [G, 3].
        margin: [N, G].
        targets: [N, T], the wrong classes that came nearest to winning, nearest first.
        target_transforms: [N, T, 3], where each did so.
        farthest: [N, 3], the transform of highest KL from the clean prediction, if asked for.
    """

    examples: np.ndarray
    transforms: np.ndarray
    margin: np.ndarray
    targets: np.ndarray
    target_transforms: np.ndarray
    farthest: np.ndarray

    def of(self, examples: np.ndarray) -> "Survey":
        rows = np.searchsorted(self.examples, examples)
        return Survey(examples, self.transforms, *(part[rows] for part in self[2:]))

    def with_points_of(self, other: "Survey") -> "Survey":
        """Of the other survey's examples, with the margins at both sets of transforms."""
        own = self.of(other.examples)
        return own._replace(
            transforms=np.vstack([own.transforms, other.transforms]),
            margin=np.hstack([own.margin, other.margin]),
        )

    @property
    def worst(self) -> np.ndarray:
        return self.transforms[self.margin.argmax(axis=1)]


def scan(arena: Arena, examples: np.ndarray, transforms: np.ndarray, by_kl: bool = False) -> Survey:
    """An example leaves once it is broken, unless `by_kl` needs its whole grid."""
    arena.expect(len(examples) * len(transforms))
    found = arena.in_blocks(
        examples, lambda block: _scan_block(arena, examples[block], transforms, by_kl), _CHUNK
    )
    return Survey(examples, transforms, **found)


def _scan_block(arena: Arena, examples: np.ndarray, transforms: np.ndarray, by_kl: bool) -> Arrays:
    count, labels = len(examples), arena.labels[examples]
    margin = np.full((count, len(transforms)), -np.inf, np.float32)
    divergence = margin.copy()
    gap = np.full((count, arena.num_classes), -np.inf, np.float32)
    gap_place = np.zeros(gap.shape, np.int64)
    clean = arena.engine.read(arena.clean(examples), labels).logits if by_kl else None
    # Far transforms break most, so they come first.
    reach = np.abs(transforms / np.maximum(arena.threat.limits, 1e-9)) @ [2, 1, 1]
    order = np.argsort(-reach, kind="stable")
    for places in np.split(order, range(_CHUNK, len(order), _CHUNK)):
        rows = np.flatnonzero(by_kl | ~arena.broken[examples])
        if not len(rows):
            break
        owners, tried = np.repeat(examples[rows], len(places)), np.tile(places, len(rows))
        points = arena.centres(owners, transforms[tried])
        reading = arena.engine.read(points, arena.labels[owners])
        margins = reading.margin.reshape(len(rows), -1)
        margin[np.ix_(rows, places)] = margins
        worst = (margins == margins.max(axis=1, keepdims=True)).ravel()
        for suspect in (reading.suspect & worst, reading.suspect & ~worst):
            arena.claim(suspect, owners, transforms[tried], points)
        logits = np.nan_to_num(reading.logits, posinf=0, neginf=0).reshape(*margins.shape, -1)
        gaps = logits - np.take_along_axis(logits, labels[rows, None, None], axis=2)
        nearer = gaps.max(axis=1) > gap[rows]
        gap_place[rows] = np.where(nearer, places[gaps.argmax(axis=1)], gap_place[rows])
        gap[rows] = np.maximum(gap[rows], gaps.max(axis=1))
        if clean is not None:
            kl = losses.kl_divergence(tf.constant(clean[:, None]), tf.constant(logits))
            divergence[:, places] = np.where(np.isinf(margins), np.inf, kl.numpy())
    targets = rivals(gap, labels, _TARGETS)
    return {
        "margin": margin,
        "targets": targets,
        "target_transforms": transforms[np.take_along_axis(gap_place, targets, axis=1)],
        "farthest": transforms[divergence.argmax(axis=1)],
    }


def diverse(survey: Survey, limits: np.ndarray, count: int, apart: float) -> np.ndarray:
    """Each example's `count` worst transforms, passing over near neighbours: [N, count, 3].

    Args:
        apart: how near is too near, as a distance in which each limit is 1.
    """
    scaled = survey.transforms / np.maximum(limits, 1e-9)
    near = np.linalg.norm(scaled[:, None] - scaled, axis=-1) < apart
    score = survey.margin.argsort(axis=1, kind="stable").argsort(axis=1).astype(np.float32)
    picks = []
    for _ in range(min(count, len(scaled))):
        pick = score.argmax(axis=1)
        score -= len(scaled) * near[pick]
        score[np.arange(len(pick)), pick] = -np.inf
        picks.append(pick)
    return survey.transforms[np.stack(picks, axis=1)]
