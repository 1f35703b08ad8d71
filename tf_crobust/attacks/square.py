"""Square (Andriushchenko et al., ECCV 2020)."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.engine.candidates import Candidates
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.slots import Slots, Start, StepRule, Tensors, per_pixel
from tf_crobust.attacks.engine.stage import Stage, Unsearched
from tf_crobust.errors import check_range
from tf_crobust.runtime.steps import choose

# The authors' schedule: after each of these queries, a square's area halves.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
# A step of many copies side by side counts for at most so many queries.
_MOST_PACE = 16
# The queries between two pieces of work that a stopped evaluation keeps, and between two merges.
_LEG, _SIDE_BY_SIDE_LEG = 1007, 31
# An example whose scores have not moved after so many queries is given up.
_TRIAL = 207
# The queries of a trial, and of each further leg for the examples on which it shows promise.
_BRIEF, _FURTHER = 31, (200, 1000, 3800)
# A point goes on while this multiple of its last leg's gain would break it.
_PATIENCE = 10
# Where the schedule has reached squares of a tenth of the image's side.
_MIDDLE_SQUARES = 501


@dataclasses.dataclass(frozen=True)
class Square(PooledAttack):
    """Random search that needs no gradient: it moves one square of pixels at a time.

    In the ℓ2 norm it makes the same moves and projects them, which is not its authors' ℓ2 form.

    Args:
        queries: for each example, at an effort of 1.
    """

    queries: int = 5000
    threat = "linf"

    def __post_init__(self) -> None:
        check_range("queries", self.queries, 1)

    def cost(self, effort: float) -> float:
        return effort * self.queries

    def search(self, stage: Stage, examples: np.ndarray) -> None:
        queries = stage.scaled(self.queries)
        start = stage.candidates(examples, stage.starts(examples), Start.STRIPES)
        best = _continue(stage, start, 1, min(queries, _TRIAL))
        moving = best.take(stage.moved[best.example])
        _continue(stage, moving, 1 + _TRIAL, queries - _TRIAL)
        stage.unsearched[examples[~stage.moved[examples]]] = Unsearched.FLAT_SCORES


def where_gradients_fail(stage: Stage, opening: Candidates, best: Candidates) -> None:
    """Square, where it still gains on the gradients' `best`, or keeps up with them from scratch.

    Args:
        opening: the points after a first short ascent, which a trial of as many passes must match.
    """
    query, before = _MIDDLE_SQUARES, best
    for queries in (_BRIEF, _FURTHER[0], *map(stage.scaled, _FURTHER[1:])):
        after = _continue(stage, before, query, queries)
        gain = after.margin - _margins_in(before, after)
        before, query = after.take(after.margin + _PATIENCE * gain >= 0), query + queries
    query, rows = 1, stage.candidates(best.example, stage.starts(best.example), Start.STRIPES)
    for queries, to_match in ((_BRIEF, opening), (_FURTHER[0], best)):
        rows = _continue(stage, rows, query, queries)
        rows, query = rows.take(rows.margin >= _margins_in(to_match, rows)), query + queries
    _continue(stage, rows, query, stage.scaled(Square.queries))


def try_starts(stage: Stage, field: Candidates) -> None:
    """Tries each row's first point alone, in the kernel that Square has compiled."""
    unused = np.zeros(len(field), np.float32)
    stage.step(_SquareStep(), field, 1, query=unused, pace=unused)


def _margins_in(others: Candidates, rows: Candidates) -> np.ndarray:
    return others.margin[np.searchsorted(others.example, rows.example)]


def _continue(stage: Stage, best: Candidates, query: int, count: int) -> Candidates:
    """Spends `count` queries on each row, from that place in the schedule. Returns survivors."""
    end = query + count
    while query < end and len(best := stage.standing(best)):
        copies = max(1, stage.side_by_side // len(best))
        # Copies cannot build on each other's moves at once, so they count for half or less.
        pace = min(_MOST_PACE, (copies + 1) / 2)
        leg = min(_LEG if copies == 1 else _SIDE_BY_SIDE_LEG, math.ceil((end - query) / pace))
        work = functools.partial(_leg, stage, best, copies, query, pace, leg)
        best = Candidates(**stage.in_blocks(best.example, work, stage.block_size(copies)))
        query += math.ceil(leg * pace)
    return stage.standing(best)


def _side(query: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """The side of the square at each query."""
    shares = 0.8 / 2 ** np.arange(len(_HALVINGS) + 1)
    sides = np.sqrt(shares * height * width).round().clip(1, min(height, width))
    halvings = tf.reduce_sum(tf.cast(query[:, None] > _HALVINGS, tf.int32), axis=1)
    return tf.gather(sides.astype(np.float32), halvings)


def _leg(
    stage: Stage, best: Candidates, copies: int, query: int, pace: float, leg: int, block: slice
) -> Arrays:
    best = best.take(block)
    field = best.take(np.arange(len(best)).repeat(copies))
    field.seed += np.tile(np.arange(copies, dtype=np.int32) << 16, len(best))
    schedule = {"query": query, "pace": pace}
    settings: dict[str, Any] = {
        name: np.full(len(field), value, np.float32) for name, value in schedule.items()
    }
    stage.step(_SquareStep(), field, leg + 1, **settings)
    if copies > 1:
        # Small squares seldom overlap, so the moves of several copies mostly add up.
        order = np.argsort(-field.margin.reshape(-1, copies), axis=1)
        tried = field.take((order + copies * np.arange(len(best))[:, None]).ravel())
        images = tried.image.reshape(len(best), copies, *stage.image_shape)
        for copy in range(1, copies):
            unmoved = images[:, copy - 1] == best.image
            images[:, copy] = np.where(unmoved, images[:, copy], images[:, copy - 1])
        try_starts(stage, tried)
        field = tried
    return field.best().arrays()


@dataclasses.dataclass(frozen=True)
class _SquareStep(StepRule):
    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        _, height, width, channels = slots.point.shape
        size = _side(slots.query + slots.pace * tf.cast(slots.done, tf.float32), height, width)
        draws = slots.uniform((2 + channels,))

        def span(draw: tf.Tensor, length: int) -> tf.Tensor:
            first = tf.floor((draw + 1) / 2 * (length - size + 1))
            places = tf.range(length, dtype=tf.float32) - first[:, None]
            return tf.cast((places >= 0) & (places < size[:, None]), tf.float32)

        window = span(draws[:, 0], height)[:, :, None] * span(draws[:, 1], width)[:, None]
        signs = window[..., None] * tf.sign(draws[:, None, None, 2:])
        move = per_pixel(slots.norm.square_step * slots.epsilon) * slots.norm.steepest(signs)
        point, opposite = (slots.project(slots.best_point + way * move) for way in (1, -1))
        # A square that is already there would waste the query, so its opposite is tried.
        is_same = tf.reduce_all(point == slots.best_point, [1, 2, 3])
        return {"point": choose(is_same, opposite, point)}
