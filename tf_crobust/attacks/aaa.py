"""Adaptive AutoAttack (Liu et al., CVPR 2022): restarts that the whole set learns from."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tf_crobust.attacks.ascent import ascend
from tf_crobust.attacks.engine.candidates import highest
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.fallbacks import GradientAttack
from tf_crobust.config import AAA_SCHEDULES
from tf_crobust.errors import check_choice


class Round(NamedTuple):
    """The share of survivors that a round attacks, and the steps of each of its restarts."""

    share: float
    direction_steps: int
    margin_steps: int
    restarts: int


# These schedules, and every other number in this file, are those of the authors' code.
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


@dataclasses.dataclass(frozen=True)
class AAA(GradientAttack):
    """Restarts in directions that the whole set learns, on ever fewer of the nearest examples.

    Args:
        schedule: `first`, `second`, or `auto` to choose before each round after the opening ones.
    """

    schedule: str = "auto"
    threat = "linf"

    def __post_init__(self) -> None:
        check_choice("schedule", self.schedule, AAA_SCHEDULES)

    def cost(self, effort: float) -> float:
        return 2 * 350 * effort

    def search(self, stage: Stage, examples: np.ndarray) -> None:
        search = _AdaptiveRestarts(stage, examples, stage.starts(examples), len(stage.labels))
        stage.record["schedule"] = search.run(self.schedule)


@dataclasses.dataclass
class _AdaptiveRestarts:
    stage: Stage
    examples: np.ndarray
    transforms: np.ndarray
    set_size: int
    restart: int = -1
    broken_by_directions: int = 0
    wrong_sum: float = 0.0
    true_sum: float = 0.0

    def run(self, wanted: str) -> str:
        """Returns the schedule that ran."""
        self.ranks = self.stage.in_blocks(self.examples, self._probe)["ranks"]
        self.budget = self.stage.scaled(GRADIENTS_PER_IMAGE * self.set_size)
        self.schedule = "first" if wanted == "auto" else wanted
        after_first_round = 0
        for number in range(len(SCHEDULES["first"])):
            if number == 1:
                after_first_round = len(self._survivors())
            if wanted == "auto" and number >= len(_OPENING):
                misleading = self.broken_by_directions >= max(1, 0.05 * after_first_round)
                self.schedule = "second" if misleading else "first"
            self._run_round(number, self._round(number))
        return self.schedule

    def _survivors(self) -> np.ndarray:
        return np.flatnonzero(~self.stage.broken[self.examples])

    def _round(self, number: int) -> Round:
        plain = SCHEDULES[self.schedule][number]
        if len(self._survivors()) < 0.1 * self.set_size:
            plain = plain._replace(share=1, restarts=plain.restarts + 10)
        return plain._replace(restarts=self.stage.scaled(plain.restarts))

    def _run_round(self, number: int, plan: Round) -> None:
        least, left = min(100, max(1, self.set_size // 100)), plan.restarts
        while left:
            alive = self._survivors()
            affordable = self.budget // (plan.direction_steps + plan.margin_steps)
            count = min(max(least, int(plan.share * len(alive))), affordable)
            rows = alive[highest(self.stage.margin[self.examples[alive]], count)]
            if not len(rows):
                return
            together = max(1, min(left, min(self.stage.side_by_side, affordable) // len(rows)))
            self._restart(number, plan, rows, together)
            self.restart, left = self.restart + together, left - together

    def _restart(self, number: int, plan: Round, rows: np.ndarray, together: int) -> None:
        stage, examples = self.stage, self.examples[rows]
        done = stage.in_blocks(
            examples,
            lambda block: self._climb(number, plan, rows[block], together),
            stage.block_size(together),
        )
        broken = stage.broken[examples]
        # How soon a broken example leaves depends on the batch, so it is charged one restart.
        restarts = int(np.where(broken, 1, together).sum())
        self.budget -= restarts * (plan.direction_steps + plan.margin_steps + 1)
        if plan.direction_steps:
            self.broken_by_directions += (broken & done["by_direction"]).sum()
        if number == 1:
            self.wrong_sum += done["wrong_weight"][broken].sum()
            self.true_sum += done["true_weight"][broken].sum()

    def _probe(self, block: slice) -> Arrays:
        stage, examples = self.stage, self.examples[block]
        noise = stage.threat.noise.steepest(stage.uniform(examples, stage.image_shape, _PROBE))
        points = stage.centres(examples, self.transforms[block]) + stage.threat.epsilon * noise
        logits = stage.pool.logits(points.numpy().clip(0, 1))
        cycle = 14 if stage.num_classes <= 100 else 20
        return {"ranks": stage.rivals_by(logits, examples, cycle)}

    def _climb(self, number: int, plan: Round, rows: np.ndarray, together: int) -> Arrays:
        stage, examples, each = self.stage, self.examples[rows], np.arange(len(rows))
        transforms = self.transforms[rows, None].repeat(together, axis=1)
        start = stage.candidates(examples, transforms, Start.RANDOM, _NOISE, self.restart + 1)
        restarts = range(self.restart, self.restart + together)
        directions = np.stack([self._direction(number, rows, n) for n in restarts], axis=1)
        ascent = ascend(
            stage,
            start,
            plan.direction_steps + plan.margin_steps,
            last=0.1 if plan.margin_steps <= 10 else 0.001,
            aimed=plan.direction_steps,
            direction=directions.reshape(len(start), -1),
            reports=["first_wrong"],
        )
        copy = start.margin.reshape(-1, together).argmax(axis=1)
        winners, direction = each * together + copy, directions[each, copy]
        return {
            "by_direction": ascent["first_wrong"][winners] <= plan.direction_steps,
            "wrong_weight": direction[each, stage.predicted[examples]],
            "true_weight": direction[each, stage.labels[examples]],
        }

    def _direction(self, number: int, rows: np.ndarray, restart: int) -> np.ndarray:
        stage, examples, each = self.stage, self.examples[rows], np.arange(len(rows))
        classes = stage.num_classes
        direction = stage.uniform(examples, [classes], _DIRECTION, restart + 1)
        if number < 2:
            return direction
        labels, ranks = stage.labels[examples], self.ranks[rows]
        scale = max(1.0, classes / 10)
        draw = (direction[each, labels] + 1) / 2

        def aim(cycle: int, weight: float, low: float, high: float) -> None:
            direction[each, ranks[:, restart % min(cycle, ranks.shape[1])]] = scale * weight
            direction[each, labels] = scale * (low + (high - low) * draw)

        if self.schedule == "second" and number >= len(_OPENING):
            aim(classes, 0.8, *((0.0, 0.0) if number >= 11 else (-0.1, 0.5)))
            return direction
        many = classes > 10  # As the reference does for CIFAR-100 and ImageNet.
        true_range = (-0.1, 0.5) if self.true_sum > 0 and not many else (-0.5, 0.1)
        aim(classes, 0.8 if self.wrong_sum >= 0 or many else -0.8, *true_range)
        if number >= 10:
            aim(classes if many else 4, 0.8, -0.8, 0.1)
        return direction
