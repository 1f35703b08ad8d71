"""Square (Andriushchenko et al., ECCV 2020)."""

import dataclasses
import functools
import math

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.engine.candidates import Candidates
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, Stage, survivors
from tf_crobust.attacks.engine.slots import Slots, Start, StepRule, Tensors, per_pixel
from tf_crobust.attacks.rays import RayS
from tf_crobust.errors import check_range
from tf_crobust.runtime.steps import choose

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_MOST_PACE = 16
# The queries between two pieces of work that a stopped evaluation keeps, and between two merges.
_LEG, _SIDE_BY_SIDE_LEG = 1007, 31
# An example whose scores have not moved after so many queries is given up.
_TRIAL = 207
# From here on the squares are a few pixels wide, as suits a point that gradients have polished.
SMALL_SQUARES = 2001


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

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        """As a gradient attack's. RayS follows it on the examples whose scores never move."""
        stage = runner.run(self, examples, name)
        standing = survivors(examples, [stage])
        if not len(flat := standing[~stage.seen.moved[standing]]) or not runner.threat.epsilon:
            return [stage]
        label = f"decisions_after_{name or self.name}"
        return [stage, runner.run(RayS(~stage.seen.moved), flat, label)]

    def search(self, context: Context, examples: np.ndarray) -> None:
        queries = context.scaled(self.queries)
        start = context.candidates(examples, context.starts(examples), Start.STRIPES)
        best = continue_square(context, start, 1, min(queries, _TRIAL))
        continue_square(
            context, best.take(context.seen.moved[best.example]), 1 + _TRIAL, queries - _TRIAL
        )


def continue_square(context: Context, best: Candidates, query: int, count: int) -> Candidates:
    """Spends `count` queries on each row, from that place in the schedule. Returns survivors."""
    end = query + count
    while query < end and len(best := context.standing(best)):
        copies = max(1, context.side_by_side // len(best))
        # Copies cannot build on each other's moves at once, so they count for half or less.
        pace = min(_MOST_PACE, (copies + 1) / 2)
        leg = min(_LEG if copies == 1 else _SIDE_BY_SIDE_LEG, math.ceil((end - query) / pace))
        work = functools.partial(_leg, context, best, copies, query, pace, leg)
        best = Candidates(**context.in_blocks(best.example, work, context.block_size(copies)))
        query += math.ceil(leg * pace)
    return context.standing(best)


def side(query: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """The side of the square at each query."""
    shares = 0.8 / 2 ** np.arange(len(_HALVINGS) + 1)
    sides = np.sqrt(shares * height * width).round().clip(1, min(height, width))
    halvings = tf.reduce_sum(tf.cast(query[:, None] > _HALVINGS, tf.int32), axis=1)
    return tf.gather(sides.astype(np.float32), halvings)


def _leg(
    context: Context, best: Candidates, copies: int, query: int, pace: float, leg: int, block: slice
) -> Arrays:
    best = best.take(block)
    field = best.take(np.arange(len(best)).repeat(copies))
    field.seed += np.tile(np.arange(copies, dtype=np.int32) << 16, len(best))
    schedule = {"query": query, "pace": pace}
    settings = {name: np.full(len(field), value, np.float32) for name, value in schedule.items()}
    context.step(_Step(), field, leg + 1, False, **settings)
    if copies > 1:
        # Small squares seldom overlap, so the moves of several copies mostly add up.
        order = np.argsort(-field.margin.reshape(-1, copies), axis=1)
        tried = field.take((order + copies * np.arange(len(best))[:, None]).ravel())
        images = tried.image.reshape(len(best), copies, *context.image_shape)
        for copy in range(1, copies):
            unmoved = images[:, copy - 1] == best.image
            images[:, copy] = np.where(unmoved, images[:, copy], images[:, copy - 1])
        context.step(_Step(), tried, 1, False, **settings)
        field = tried
    return field.best().arrays()


@dataclasses.dataclass(frozen=True)
class _Step(StepRule):
    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        _, height, width, channels = slots.point.shape
        size = side(slots.query + slots.pace * tf.cast(slots.done, tf.float32), height, width)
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
