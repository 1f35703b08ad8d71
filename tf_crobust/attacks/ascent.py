"""Signed gradient steps on the noise, and on the transform too where a step asks for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_crobust.attacks.arena import Arena
from tf_crobust.attacks.box import Box
from tf_crobust.attacks.candidates import Candidates
from tf_crobust.attacks.objectives import Objective


class Step(NamedTuple):
    """`size` is in pixel values, and `move` a share of the limits on (θ, dx, dy)."""

    size: float
    objective: Objective = Objective()
    move: float = 0.0


def cosine(first: float, last: float, count: int) -> list[float]:
    """Sizes that fall from `first` towards `last`."""
    fall = (1 + np.cos(np.pi * np.arange(count) / (count + 1))) / 2
    return (last + (first - last) * fall).tolist()


def ascend(arena: Arena, candidates: Candidates, plan: Sequence[Step]) -> np.ndarray:
    """Takes the steps, and leaves each candidate at the best point on its way.

    Returns how many gradients each row took before its example broke or the plan ended.
    """
    taken = np.zeros(len(candidates), np.int64)
    rows = np.flatnonzero(~arena.broken[candidates.example])
    if not len(rows):
        return taken
    start = candidates.take(rows)
    transforms, points, box = start.transform, start.image, start.box(arena)
    for step in plan:
        labels = arena.labels[candidates.example[rows]]
        reading, _, gradient = arena.engine.slope(points, labels, step.objective.take(rows))
        taken[rows] += 1
        standing = candidates.observe(arena, rows, transforms, points, reading)
        if not standing.any():
            return taken
        if not standing.all():
            rows, transforms, points = rows[standing], transforms[standing], points[standing]
            gradient, box = gradient[standing], box.take(standing)
        points = box.clip(points + step.size * np.sign(gradient))
        if step.move and arena.threat.limits.any():
            share = box.share_of(points)
            examples = candidates.example[rows]
            transforms = _moved(arena, examples, transforms, box, share, gradient, step.move)
            box = Box.around(arena.centres(examples, transforms), arena.threat.epsilon)
            points = box.at_share(share)
    reading = arena.engine.read(points, arena.labels[candidates.example[rows]])
    candidates.observe(arena, rows, transforms, points, reading)
    return taken


def _moved(
    arena: Arena,
    examples: np.ndarray,
    transforms: np.ndarray,
    box: Box,
    share: np.ndarray,
    gradient: np.ndarray,
    move: float,
) -> np.ndarray:
    """A step on the transform, during which each pixel keeps its share of the box."""
    # A wall that rests on 0 or 1 does not follow the centre.
    follows = (1 - share) * (box.low > 0) + share * (box.high < 1)
    threat = arena.threat
    slope = arena.engine.warp_slope(
        arena.clean(examples), transforms, threat.fill, gradient * follows
    )
    limits = threat.limits
    return np.clip(transforms + move * limits * np.sign(slope), -limits, limits)
