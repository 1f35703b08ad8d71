"""Adaptive AutoAttack (Liu et al., CVPR 2022): restarts that the whole set learns from."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tf_crobust.attacks.arena import Arena, Arrays
from tf_crobust.attacks.ascent import Step, ascend, cosine
from tf_crobust.attacks.candidates import Candidates, highest, rivals
from tf_crobust.attacks.objectives import Loss, Objective


class Round(NamedTuple):
    share: float
    direction_steps: int
    margin_steps: int
    restarts: int


_OPENING = [Round(1, 0, 8, 1), Round(1, 7, 15, 1), Round(1, 7, 15, 1)]
SCHEDULES = {
    "first": _OPENING
    + list(
        map(
            Round,
            (0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.1, 0.065, 0.03),
            (7,) * 10,
            (32, 37, 37, 42, 47, 52, 57, 57, 62, 67),
            (1, 1, 1, 1, 1, 1, 1, 4, 4, 50),
        )
    ),
    "second": _OPENING
    + list(
        map(
            Round,
            (1, 1, 1, 1, 1, 1, 1, 0.8, 0.5, 0.5),
            (10, 15, 15, 10, 10, 10, 10, 10, 10, 10),
            (15, 20, 25, 20, 25, 28, 30, 35, 45, 55),
            (10, 1, 1, 1, 1, 1, 1, 5, 5, 20),
        )
    ),
}
GRADIENTS_PER_IMAGE = 1000
_NOISE, _DIRECTION, _PROBE = range(3)


class Outcome(NamedTuple):
    """Each example's best margin, and the schedule that ran."""

    margin: np.ndarray
    schedule: str


def aaa(
    arena: Arena,
    examples: np.ndarray,
    transforms: np.ndarray,
    schedule: str = "auto",
    set_size: int | None = None,
) -> Outcome:
    """Adds noise around one transform of each example.

    Args:
        schedule: `first`, `second`, or `auto` to choose before each round after the opening ones.
        set_size: what budgets and shares refer to; by default all examples, the wrong ones too.
    """
    return _Search(arena, examples, transforms, set_size or len(arena.labels)).run(schedule)


@dataclasses.dataclass
class _Search:
    arena: Arena
    examples: np.ndarray
    transforms: np.ndarray
    set_size: int
    restart: int = -1
    broken_by_directions: int = 0
    wrong_sum: float = 0.0
    true_sum: float = 0.0

    def run(self, wanted: str) -> Outcome:
        probed = self.arena.in_blocks(self.examples, self._probe)
        self.margin, self.ranks = probed["margin"], probed["ranks"]
        self.budget = self.arena.scaled(GRADIENTS_PER_IMAGE * self.set_size)
        self.schedule = "first" if wanted == "auto" else wanted
        after_first_round = 0
        for number in range(len(SCHEDULES["first"])):
            if number == 1:
                after_first_round = len(self._survivors())
            if wanted == "auto" and number >= len(_OPENING):
                misleading = self.broken_by_directions >= max(1, 0.05 * after_first_round)
                self.schedule = "second" if misleading else "first"
            self._expect(number)
            self._run_round(number, self._round(number))
        return Outcome(self.margin, self.schedule)

    def _survivors(self) -> np.ndarray:
        return np.flatnonzero(~self.arena.broken[self.examples])

    def _round(self, number: int) -> Round:
        plain = SCHEDULES[self.schedule][number]
        if len(self._survivors()) < 0.1 * self.set_size:
            plain = plain._replace(share=1, restarts=plain.restarts + 10)
        return plain._replace(restarts=self.arena.scaled(plain.restarts))

    def _expect(self, number: int) -> None:
        rounds = map(self._round, range(number, len(SCHEDULES["first"])))
        each = sum(r.share * r.restarts * (r.direction_steps + r.margin_steps) for r in rounds)
        self.arena.expect(2 * min(self.budget, each * len(self._survivors())))

    def _run_round(self, number: int, plan: Round) -> None:
        least = min(100, max(1, self.set_size // 100))
        for _ in range(plan.restarts):
            alive = self._survivors()
            count = max(least, int(plan.share * len(alive)))
            affordable = self.budget // (plan.direction_steps + plan.margin_steps)
            rows = alive[highest(self.margin[alive], min(count, affordable))]
            if not len(rows):
                return
            self._restart(number, plan, rows)
            self.restart += 1

    def _restart(self, number: int, plan: Round, rows: np.ndarray) -> None:
        arena = self.arena
        done = arena.in_blocks(
            self.examples[rows], lambda block: self._climb(number, plan, rows[block])
        )
        self.margin[rows] = np.maximum(self.margin[rows], done["margin"])
        self.budget -= int(done["taken"].sum())
        broken = arena.broken[self.examples[rows]]
        if plan.direction_steps:
            # The point after the last direction step is seen by the next gradient.
            self.broken_by_directions += (
                broken & (done["taken"] <= plan.direction_steps + 1)
            ).sum()
        if number == 1:
            self.wrong_sum += done["wrong_weight"][broken].sum()
            self.true_sum += done["true_weight"][broken].sum()

    def _probe(self, block: slice) -> Arrays:
        arena, examples = self.arena, self.examples[block]
        noise = np.sign(arena.uniform(examples, arena.image_shape, _PROBE))
        start = Candidates.at(arena, examples, self.transforms[block], noise)
        reading = arena.engine.read(start.image, arena.labels[examples])
        arena.claim(reading.suspect, examples, start.transform, start.image)
        cycle = 14 if arena.num_classes <= 100 else 20
        ranks = rivals(reading.logits, arena.labels[examples], cycle)
        return {"margin": reading.margin, "ranks": ranks}

    def _climb(self, number: int, plan: Round, rows: np.ndarray) -> Arrays:
        arena, examples, epsilon = self.arena, self.examples[rows], self.arena.threat.epsilon
        noise = arena.uniform(examples, arena.image_shape, _NOISE, self.restart + 1)
        start = Candidates.at(arena, examples, self.transforms[rows], noise)
        direction = self._direction(number, rows)
        last = epsilon * (0.1 if plan.margin_steps <= 10 else 0.001)
        steps = [Step(epsilon, Objective(Loss.DIRECTION, direction=direction))]
        steps = steps * plan.direction_steps + [
            *map(Step, cosine(epsilon, last, plan.margin_steps))
        ]
        taken, each = ascend(arena, start, steps), np.arange(len(rows))
        return {
            "margin": start.margin,
            "taken": taken,
            "wrong_weight": direction[each, start.rival],
            "true_weight": direction[each, arena.labels[examples]],
        }

    def _direction(self, number: int, rows: np.ndarray) -> np.ndarray:
        arena, examples, each = self.arena, self.examples[rows], np.arange(len(rows))
        direction = arena.uniform(examples, [arena.num_classes], _DIRECTION, self.restart + 1)
        if number < 2:
            return direction
        labels, ranks = arena.labels[examples], self.ranks[rows]
        scale = max(1.0, arena.num_classes / 10)
        draw = (direction[each, labels] + 1) / 2

        def aim(cycle: int, weight: float, low: float, high: float) -> None:
            direction[each, ranks[:, self.restart % min(cycle, ranks.shape[1])]] = scale * weight
            direction[each, labels] = scale * (low + (high - low) * draw)

        if self.schedule == "second" and number >= len(_OPENING):
            aim(arena.num_classes, 0.8, *((0.0, 0.0) if number >= 11 else (-0.1, 0.5)))
            return direction
        many = arena.num_classes > 10  # As the reference does for CIFAR-100 and ImageNet.
        true_range = (-0.1, 0.5) if self.true_sum > 0 and not many else (-0.5, 0.1)
        aim(arena.num_classes, 0.8 if self.wrong_sum >= 0 or many else -0.8, *true_range)
        if number >= 10:
            aim(arena.num_classes if many else 4, 0.8, -0.8, 0.1)
        return direction
