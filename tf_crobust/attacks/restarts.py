"""Short ascents from many starts, spent on the examples that are nearest to breaking."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np

from tf_crobust.attacks import masking
from tf_crobust.attacks.ascent import ascend
from tf_crobust.attacks.engine.candidates import Candidates, join, rivals
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.runner import Runner, Stage, survivors
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.fallbacks import GradientAttack
from tf_crobust.attacks.grid import logits_at
from tf_crobust.attacks.objectives import Loss
from tf_crobust.attacks.rt_refined import RefinedRT, from_worst_warps

_TARGETS = 9
_LOSSES = (Loss.CROSS_ENTROPY, Loss.MARGIN)
# The first step of a fresh start, and of one from a point that is already good, as shares of ε.
_FRESH_STEP, _REFINING_STEP = 0.7, 0.35
# A round that breaks this share of its examples is run again, up to so many times.
_WORTHWHILE, _MOST_REPEATS = 0.05, 2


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

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        stages = super().stages(runner, examples, name)
        if runner.masked or stages[0].leads.best is None:
            return stages
        runner, finish = runner.following(stages[0].leads), masking.SquareWhereMasked(self.threat)
        return [
            *stages,
            runner.run(finish, survivors(examples, stages), f"square_after_{self.name}"),
        ]

    def search(self, context: Context, examples: np.ndarray) -> Candidates | None:
        if not context.threat.epsilon:
            return None
        kind = _JointSearch if self.threat == "composition" else _Search
        search, root = kind(self, context), math.sqrt(context.config.effort)
        search.open(examples)
        # Effort goes half to wider rounds and half to more of them, or below 1 to shorter ascents.
        shares = np.repeat(self.shares, max(1, round(root)))[: context.scaled(len(self.shares))]
        for share in np.minimum(1, shares * root):
            for _ in range(1 + _MOST_REPEATS):
                if search.round(share) < _WORTHWHILE or share == 1:
                    break
        return context.standing(search.best).best()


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

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        warps = RefinedRT(half_pixels=True).stages(runner, examples)
        runner = from_worst_warps(runner, warps[-1])
        return warps + super().stages(runner, survivors(examples, warps), name)


@dataclasses.dataclass
class _Search:
    """`best` holds each survivor's best points for its two nearest wrong classes."""

    plan: Restarts
    context: Context
    move = 0.0

    def open(self, examples: np.ndarray) -> None:
        """One ascent on every example, and a brief random search to measure it against."""
        context = self.context
        self.steps = max(3, round(self.plan.steps * math.sqrt(min(1, context.config.effort))))
        self.numbers, self.rounds = itertools.count(), 0
        self.targets = np.zeros((len(context.labels), min(_TARGETS, context.num_classes - 1)), int)
        targets = context.in_blocks(examples, lambda block: self._targets(examples[block]))
        self.targets[examples] = targets["targets"]
        opened = context.in_blocks(examples, lambda block: self._opened(examples[block]))
        self.best, moved_by_gradients = Candidates(**opened), context.seen.moved.copy()
        context.leads.doubtful = masking.keeping_up(context, self.best)
        context.seen.moved[:] = moved_by_gradients

    def _opened(self, examples: np.ndarray) -> Arrays:
        start = self.context.candidates(examples, self.context.starts(examples), Start.GREY)
        ascend(
            self.context, start, self.steps, _FRESH_STEP, loss=Loss.CROSS_ENTROPY, move=self.move
        )
        return self.context.standing(start).arrays()

    def round(self, share: float) -> float:
        """Attacks that share of the survivors. Returns the share of those that it broke."""
        attacked = self._improve(self.best.best(), share, self.plan.starts, self._fresh)
        for _ in range(self.plan.refinements):
            self._improve(self.best, share / 2, 2, self._refined)
        self.rounds += 1
        return self.context.broken[attacked].mean() if len(attacked) else 0.0

    def _improve(self, rows: Candidates, share: float, copies: int, work: Any) -> np.ndarray:
        """Continues from the rows nearest the boundary, with enough copies to fill all slots."""
        context, rows = self.context, self.context.standing(rows)
        if not len(rows):
            return rows.example
        wanted = math.ceil(share * len(np.unique(rows.example))) * copies
        whole_batches = math.ceil(wanted / context.side_by_side) * context.side_by_side
        rows = rows.nearest(whole_batches // copies)
        copies = max(copies, min(4 * copies, context.side_by_side // len(rows)))
        work = functools.partial(work, copies=copies, number=next(self.numbers))
        found = context.in_blocks(
            rows.example,
            lambda block: self._kept(work(rows.take(block))).arrays(),
            context.block_size(copies),
        )
        self.best = self._kept(join(self.best, Candidates(**found)))
        return rows.example

    def _kept(self, field: Candidates) -> Candidates:
        order = np.lexsort((-field.margin, field.rival, field.example))
        pairs = np.stack([field.example, field.rival], axis=1)[order]
        firsts = order[np.unique(pairs, axis=0, return_index=True)[1]]
        return field.take(firsts[~self.context.broken[field.example[firsts]]]).best(2)

    def _fresh(self, best: Candidates, copies: int, number: int) -> Candidates:
        """Each start first climbs towards one class. Later ones add random weights on logits."""
        context, copy = self.context, np.arange(copies) + self.rounds * self.plan.starts
        ranks, transforms, moves = self._places(best, copy, number)
        from_grey = (copy + self.rounds) % 3 != 2
        field = context.candidates(
            best.example, transforms, np.where(from_grey, Start.GREY, Start.RANDOM), number
        )
        direction = context.uniform(best.example, [copies, context.num_classes], number, 0)
        direction *= (from_grey & (copy >= _TARGETS))[:, None] * min(0.5, 5 / context.num_classes)
        direction, each = direction.reshape(len(field), -1), np.arange(len(field))
        direction[each, self.targets[best.example][:, ranks].ravel()] = 0.8
        direction[each, context.labels[field.example]] = -1
        aim = {"aimed": self.steps // 2, "direction": direction, "move": np.tile(moves, len(best))}
        ascend(context, field, self.steps, _FRESH_STEP, loss=_LOSSES[number % 2], **aim)
        return field

    def _refined(self, best: Candidates, copies: int, number: int) -> Candidates:
        field = best.take(np.arange(len(best)).repeat(copies))
        seeds = self.context.uniform(best.example, [copies], number).view(np.int32).ravel()
        field.seed, field.start = (
            seeds + field.rival,
            np.resize(np.array([Start.PATCH, Start.SPECKS], np.int32), len(field)),
        )
        loss = _LOSSES[number % 2]
        ascend(self.context, field, self.steps, _REFINING_STEP, loss=loss, move=self.move / 3)
        return field

    def _targets(self, examples: np.ndarray) -> Arrays:
        start = self.context.candidates(examples, self.context.starts(examples), Start.CENTRE)
        logits = logits_at(self.context, start)
        return {"targets": rivals(logits, self.context.labels[examples], _TARGETS)}

    def _places(self, best: Candidates, copy: np.ndarray, number: int) -> tuple[np.ndarray, ...]:
        """For each copy: the rank of its target, each example's transform, and its step on that."""
        transforms = best.transform[:, None].repeat(len(copy), axis=1)
        return copy % self.targets.shape[1], transforms, np.zeros(len(copy))


class _JointSearch(_Search):
    move = 0.06

    def _targets(self, examples: np.ndarray) -> Arrays:
        return {"targets": self.context.scan(examples).targets}

    def _places(self, best: Candidates, copy: np.ndarray, number: int) -> tuple[np.ndarray, ...]:
        context, space = self.context, self.context.space
        scan, ranks = context.scan(best.example), copy // 2 % self.targets.shape[1]
        draws = context.uniform(best.example, [len(copy), len(space.names)], number, 1)
        blurred = context.threat.half_pixel_shifts()
        blurred = blurred[((draws[..., 0] + 1) / 2 * len(blurred)).astype(int) % len(blurred)]
        diverse = scan.diverse(space.radius, len(copy) // 2 + 1)
        others = [
            scan.target_transforms[:, ranks] + 0.15 * draws * space.radius,
            best.transform[:, None] + 0.3 * draws * space.radius,
            diverse[:, copy // 2 % diverse.shape[1]],
            space.at(2 * draws),
        ]
        is_blurred = copy % 2 == 0
        kinds = (copy // 2 + self.rounds) % len(others) * bool(self.rounds)
        transforms = np.choose(kinds[:, None], others)
        transforms[:, is_blurred, :3] = blurred[:, is_blurred, :3]
        transforms[:, 2 * (self.rounds % (len(copy) // 2 or 1))] = 0
        return (
            ranks,
            space.clip(transforms),
            np.where(is_blurred, self.move / 3, self.move),
        )
