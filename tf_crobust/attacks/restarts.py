"""Short ascents from many starts, spent on the examples that are nearest to breaking."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np

from tf_crobust.attacks import square
from tf_crobust.attacks.ascent import MOVE, Loss, ascend
from tf_crobust.attacks.engine.candidates import RIVALS, Candidates, join
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.runner import Runner, survivors
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.fallbacks import GradientAttack
from tf_crobust.attacks.grid import Scan, half_pixel_shifts
from tf_crobust.attacks.rt_refined import FINER_RT, FULL_RT, needs_full_rt

_LOSSES = (Loss.CROSS_ENTROPY, Loss.MARGIN)
# The first step of a fresh start, and of one from a point that is already good, as shares of ε.
_FRESH_STEP, _REFINING_STEP = 0.7, 0.35
# A round that breaks this share of its examples is run again, up to so many times.
_WORTHWHILE, _MOST_REPEATS = 0.05, 2
# A fresh start first climbs its target's logit by this weight, as in Adaptive AutoAttack.
_TARGET_WEIGHT = 0.8
# For each long ascent: the share of the survivors that it takes, its steps, and its first step.
_SETTLING = ((0.5, 60, 0.3), (0.1, 150, 0.1))
# The steps of the ascent in float32 that follows a search in bfloat16, and its first step.
_FINISHING = (30, 0.1)
# How far a start strays from a class's worst transform, and from the best, as shares of the limits.
_NEAR_TARGET, _NEAR_BEST = 0.15, 0.3


@dataclasses.dataclass(frozen=True)
class Restarts(GradientAttack):
    """Rounds of fresh starts aimed at each likely class, and of partial restarts of the best.

    A partial restart forgets the noise on some of the pixels and climbs again in small steps,
    which breaks about twice as many hard examples as fresh starts of the same cost. Square then
    follows on the examples whose gradients seem to be masked.

    Args:
        shares: of the survivors, nearest the boundary first, that each round attacks.
        starts: the fresh starts of a round, for each example.
        refinements: how often a round then restarts the best points in part, twice each.
        steps: of each ascent.
    """

    shares: tuple[float, ...] = (1.0, 0.4, 0.2, 0.12, 0.08, 0.05, 0.04, 0.03, 0.02, 0.02)
    starts: int = 4
    refinements: int = 3
    steps: int = 15
    threat = "linf"

    def cost(self, effort: float) -> float:
        ascents = 2 + effort * sum(self.shares) * (self.starts + self.refinements)
        return 2 * (self.steps + 1) * ascents

    def search(self, stage: Stage, examples: np.ndarray, scan: Scan | None = None) -> None:
        if not stage.threat.epsilon:
            return
        search = _JointRounds(self, stage, scan) if scan else _Rounds(self, stage)
        root = math.sqrt(stage.config.effort)
        opening = search.open(examples)
        # Effort goes half to wider rounds and half to more of them, or below 1 to shorter ascents.
        shares = np.repeat(self.shares, max(1, round(root)))[: stage.scaled(len(self.shares))]
        for share in np.minimum(1, shares * root):
            for _ in range(1 + _MOST_REPEATS):
                if search.round(share) < _WORTHWHILE or share == 1:
                    break
        if stage.criterion.has_harmless_mistakes(stage.labels, stage.num_classes):
            search.settle()
        if stage.pool.guide is None:
            moved, broken = stage.moved.copy(), stage.broken.sum()
            square.where_gradients_fail(stage, opening, stage.standing(search.best).best())
            stage.moved, stage.record["by_square"] = moved, int(stage.broken.sum() - broken)
        if stage.pool.quick:
            search.finish_in_float32()


@dataclasses.dataclass(frozen=True)
class JointRestarts(Restarts):
    """`Restarts` in the transform and the noise together.

    Half of the fresh starts are upright and half a pixel off the grid, where the warp blurs most.
    The others are the image as it is, the worst points of the grid, and draws near the best.
    """

    shares: tuple[float, ...] = (1.0, 0.6, 0.4, 0.25, 0.18, 0.12, 0.08, 0.05, 0.04)
    starts: int = 18
    refinements: int = 4
    threat = "composition"

    def stages(
        self, runner: Runner, examples: np.ndarray, name: str | None = None, **given: Any
    ) -> list[Stage]:
        # A few examples that are known to be near gain little from the longest search of RT.
        search = FULL_RT if runner.fill == 1 or needs_full_rt(runner) else FINER_RT
        scanned, refined = warps = search.stages(runner, examples)
        runner = dataclasses.replace(runner, around=refined.transform)
        return warps + super().stages(
            runner, survivors(examples, warps), name, scan=scanned.outcome
        )


@dataclasses.dataclass
class _Rounds:
    """`best` holds each survivor's best points for its two nearest wrong classes."""

    plan: Restarts
    stage: Stage
    move = 0.0

    def open(self, examples: np.ndarray) -> Candidates:
        """One ascent on every example."""
        stage = self.stage
        self.steps = max(3, round(self.plan.steps * math.sqrt(min(1, stage.config.effort))))
        self.numbers, self.rounds = itertools.count(), 0
        self.targets = np.zeros((len(stage.labels), min(RIVALS, stage.most_rivals)), int)
        opened = stage.in_blocks(examples, lambda block: self._opened(examples[block]))
        self.targets[examples] = opened.pop("targets")
        self.best = stage.standing(Candidates(**opened))
        return self.best

    def _opened(self, examples: np.ndarray) -> Arrays:
        start = self.stage.candidates(examples, self.stage.starts(examples), Start.GREY)
        ascend(self.stage, start, self.steps, _FRESH_STEP, loss=Loss.CROSS_ENTROPY, move=self.move)
        return start.arrays() | {"targets": self._targets(examples)}

    def round(self, share: float) -> float:
        """Attacks that share of the survivors. Returns the share of those that it broke."""
        attacked = self._improve(self.best.best(), share, self.plan.starts, self._fresh)
        for _ in range(self.plan.refinements):
            self._improve(self.best, share / 2, 2, self._refined)
        self.rounds += 1
        return self.stage.broken[attacked].mean() if len(attacked) else 0.0

    def settle(self) -> None:
        """Long ascents in small steps, which it takes to pass several harmless classes at once."""
        for share, steps, size in _SETTLING:
            steps = self.stage.scaled(steps)
            self._improve(self.best, share, 1, functools.partial(self._settled, steps, size))

    def finish_in_float32(self) -> None:
        """Goes on from the points that bfloat16 puts at a break, or within its error of one.

        An ascent keeps the point that rounding flatters most, and can stall there short of a break.
        """
        stage, quick = self.stage, self.stage.pool
        self.best = stage.standing(self.best.take(self.best.margin >= -quick.tolerance))
        self.best.margin[:] = -np.inf
        stage.pool = quick.variant(quick=False, guide=quick.guide)
        # A share of 2 takes both rows of every example.
        self._improve(self.best, 2, 1, functools.partial(self._settled, *_FINISHING))
        for _ in range(self.plan.refinements):
            self._improve(self.best, 1, 2, self._refined)
        stage.pool = quick

    def _settled(self, steps: int, size: float, best: Candidates, **_: int) -> Candidates:
        ascend(self.stage, best, steps, size, size / 50, move=self.move / 3)
        return best

    def _improve(self, rows: Candidates, share: float, copies: int, work: Any) -> np.ndarray:
        """Continues from the rows nearest the boundary, with enough copies to fill all slots."""
        stage, rows = self.stage, self.stage.standing(rows)
        if not len(rows):
            return rows.example
        wanted = math.ceil(share * len(np.unique(rows.example))) * copies
        whole_batches = math.ceil(wanted / stage.side_by_side) * stage.side_by_side
        rows = rows.nearest(whole_batches // copies)
        copies = max(copies, min(4 * copies, stage.side_by_side // len(rows)))
        work = functools.partial(work, copies=copies, number=next(self.numbers))
        found = stage.in_blocks(
            rows.example,
            lambda block: self._kept(work(rows.take(block))).arrays(),
            stage.block_size(copies),
        )
        self.best = self._kept(join(self.best, Candidates(**found)))
        return rows.example

    def _kept(self, field: Candidates) -> Candidates:
        order = np.lexsort((-field.margin, field.rival, field.example))
        pairs = np.stack([field.example, field.rival], axis=1)[order]
        firsts = order[np.unique(pairs, axis=0, return_index=True)[1]]
        return field.take(firsts[~self.stage.broken[field.example[firsts]]]).best(2)

    def _fresh(self, best: Candidates, copies: int, number: int) -> Candidates:
        """Each start first climbs towards one class. Later ones add random weights on logits."""
        stage, copy = self.stage, np.arange(copies) + self.rounds * self.plan.starts
        ranks, transforms, moves = self._places(best, copy, number)
        from_grey = (copy + self.rounds) % 3 != 2
        field = stage.candidates(
            best.example, transforms, np.where(from_grey, Start.GREY, Start.RANDOM), number
        )
        direction = stage.uniform(best.example, [copies, stage.num_classes], number, 0)
        direction *= (from_grey & (copy >= RIVALS))[:, None] * min(0.5, 5 / stage.num_classes)
        direction, each = direction.reshape(len(field), -1), np.arange(len(field))
        direction[each, self.targets[best.example][:, ranks].ravel()] = _TARGET_WEIGHT
        direction[each, stage.labels[field.example]] = -1
        aim: dict[str, Any] = {
            "aimed": self.steps // 2,
            "direction": direction,
            "move": np.tile(moves, len(best)),
        }
        ascend(stage, field, self.steps, _FRESH_STEP, loss=_LOSSES[number % 2], **aim)
        return field

    def _refined(self, best: Candidates, copies: int, number: int) -> Candidates:
        field = best.take(np.arange(len(best)).repeat(copies))
        seeds = self.stage.uniform(best.example, [copies], number).view(np.int32).ravel()
        field.seed, field.start = (
            seeds + field.rival,
            np.resize(np.array([Start.PATCH, Start.SPECKS], np.int32), len(field)),
        )
        loss = _LOSSES[number % 2]
        ascend(self.stage, field, self.steps, _REFINING_STEP, loss=loss, move=self.move / 3)
        return field

    def _targets(self, examples: np.ndarray) -> np.ndarray:
        return self.stage.rivals(examples, self.stage.starts(examples), RIVALS)

    def _places(self, best: Candidates, copy: np.ndarray, number: int) -> tuple[np.ndarray, ...]:
        """For each copy: the rank of its target, each example's transform, and its step on that."""
        transforms = best.transform[:, None].repeat(len(copy), axis=1)
        return copy % self.targets.shape[1], transforms, np.zeros(len(copy))


@dataclasses.dataclass
class _JointRounds(_Rounds):
    scan: Scan
    move = MOVE

    def _targets(self, examples: np.ndarray) -> np.ndarray:
        return self.scan.of(examples).targets

    def _places(self, best: Candidates, copy: np.ndarray, number: int) -> tuple[np.ndarray, ...]:
        stage, space = self.stage, self.stage.space
        scan, ranks = self.scan.of(best.example), copy // 2 % self.targets.shape[1]
        draws = stage.uniform(best.example, [len(copy), len(space.names)], number, 1)
        blurred = half_pixel_shifts(stage, draws)
        diverse = scan.diverse(space.radius, len(copy) // 2 + 1)
        others = [
            scan.target_transforms[:, ranks] + _NEAR_TARGET * draws * space.radius,
            best.transform[:, None] + _NEAR_BEST * draws * space.radius,
            diverse[:, copy // 2 % diverse.shape[1]],
            space.at(2 * draws),
        ]
        is_blurred = copy % 2 == 0
        kinds = (copy // 2 + self.rounds) % len(others) * bool(self.rounds)
        transforms = np.choose(kinds[:, None], others)
        transforms[:, is_blurred, :3] = blurred[:, is_blurred, :3]
        transforms[:, 2 * (self.rounds % (len(copy) // 2 or 1))] = 0
        return ranks, space.clip(transforms), np.where(is_blurred, self.move / 3, self.move)
