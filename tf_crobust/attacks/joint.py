"""`joint`: search the transform and the noise together.

The worst transform is seldom the one that noise does most with. So many transforms race, the
losers drop out, and the rest climb in (θ, dx, dy) and in the noise at once. Further rounds go to
the examples nearest the boundary, with fresh starts aimed at each wrong class.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from tf_crobust.attacks import grid, square
from tf_crobust.attacks.arena import Arena
from tf_crobust.attacks.ascent import Step, ascend, cosine
from tf_crobust.attacks.candidates import Candidates, identity, join
from tf_crobust.attacks.objectives import Loss, Objective

Heats = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The work at effort 1. A heat is (candidates kept per example, steps that each takes).

    Args:
        opening: steps from the RT optimum alone, which settle the easy examples.
        race: the heats among diverse transforms of the grid.
        apart: how far those lie from each other, with each limit as 1.
        shares: of the survivors, nearest first, that each later round attacks.
        rematch: the heats of such a round, of which the first aims at one wrong class.
        move: the first step on the transform, as a share of the limits.
        finish: the share of survivors, and the Square queries, of the gradient-free finish.
        from_grey: start at the allowed image nearest mid-grey, and not at a random one.
    """

    opening: int = 12
    race: Heats = ((24, 4), (8, 8), (3, 16), (1, 30))
    apart: float = 0.55
    shares: tuple[float, ...] = (0.7, 0.4, 0.25, 0.15, 0.1)
    rematch: Heats = ((16, 6), (5, 14), (2, 40))
    move: float = 0.06
    first_size: float = 1.0
    last_size: float = 0.02
    finish: tuple[float, int] = (0.1, 500)
    from_grey: bool = False


PLAN = Plan()
# A network that thresholds its pixels has its gradients near mid-grey.
FROM_GREY = Plan(first_size=0.5, last_size=0.1, finish=(0, 0), from_grey=True)
_NOISE, _TRANSFORMS = range(2)
# Where Square's schedule has reached squares of a few pixels.
_FINISH_FROM = 2001


def joint(arena: Arena, survey: grid.Survey, optimum: np.ndarray, plan: Plan = PLAN) -> None:
    """Attacks the survey's examples; `optimum` is the worst transform known for each."""
    shares = np.resize(
        np.repeat(plan.shares, math.ceil(arena.effort)), arena.scaled(len(plan.shares))
    )
    heats = _scaled(plan.race, arena.effort), _scaled(plan.rematch, min(1, arena.effort))
    race_cost, rematch_cost = (2 * sum(kept * steps for kept, steps in part) for part in heats)
    search = _Search(arena, survey, optimum, plan)
    best = search.each(survey.examples, 1, search.open)
    arena.expect(len(best) * (race_cost + shares.sum() * rematch_cost))
    best = search.improve(best, 1.0, heats[0][0][0], lambda part: search.race(part, heats[0]))
    for number, share in enumerate(shares):
        arena.expect(len(best) * shares[number:].sum() * rematch_cost)
        search.round = number + 1
        best = search.improve(
            best, share, heats[1][0][0], lambda part: search.rematch(part, heats[1])
        )
    share, queries = plan.finish
    finalists = best.nearest(math.ceil(share * len(best)))
    square.resume(arena, finalists, range(_FINISH_FROM, _FINISH_FROM + arena.scaled(queries)))


def _scaled(heats: Heats, effort: float) -> Heats:
    """Effort goes half to more candidates and half to more steps."""
    root = math.sqrt(effort)
    return tuple((max(1, round(kept * root)), max(1, round(steps * root))) for kept, steps in heats)


@dataclasses.dataclass
class _Search:
    arena: Arena
    survey: grid.Survey
    optimum: np.ndarray
    plan: Plan
    round: int = 0

    def each(
        self, examples: np.ndarray, rows_each: int, work: Callable[[slice], Candidates]
    ) -> Candidates:
        """The best point of each example that `work` leaves standing."""
        arena = self.arena
        found = arena.in_blocks(
            examples, lambda block: work(block).standing(arena).best().arrays(), rows_each
        )
        return Candidates(**found)

    def improve(
        self,
        best: Candidates,
        share: float,
        rows_each: int,
        work: Callable[[Candidates], Candidates],
    ) -> Candidates:
        chosen = best.nearest(math.ceil(share * len(best)))
        if not len(chosen):
            return best
        found = self.each(chosen.example, rows_each, lambda block: work(chosen.take(block)))
        return join(best, found).standing(self.arena).best()

    def open(self, block: slice) -> Candidates:
        start = Candidates.at(self.arena, self.survey.examples[block], self.optimum[block])
        ascend(self.arena, start, self._steps(self.plan.opening, Objective()))
        return start

    def race(self, best: Candidates, heats: Heats) -> Candidates:
        limits, survey = self.arena.threat.limits, self.survey.of(best.example)
        spread = grid.diverse(survey, limits, max(1, heats[0][0] - 2), self.plan.apart)
        known = np.stack([best.transform, identity(len(best))], axis=1)
        return self._halve(self._start(best.example, np.hstack([known, spread])), heats, None)

    def rematch(self, best: Candidates, heats: Heats) -> Candidates:
        """Half of the starts aim at a class where it came nearest; the rest start near the best."""
        arena, count = self.arena, heats[0][0]
        limits, survey = arena.threat.limits, self.survey.of(best.example)
        draws = arena.uniform(best.example, [count, 3], _TRANSFORMS, self.round)
        aimed = count // 2
        ranks = (np.arange(aimed) + (self.round - 1) * aimed) % survey.targets.shape[1]
        around = np.repeat(best.transform[:, None], count - aimed, axis=1)
        reach = np.r_[[0.25] * aimed, np.geomspace(0.1, 1, count - aimed)].astype(np.float32)[
            :, None
        ]
        transforms = (
            np.hstack([survey.target_transforms[:, ranks], around]) + draws * reach * limits
        )
        rival = np.repeat(best.rival[:, None], count - aimed, axis=1)
        targets = np.hstack([survey.targets[:, ranks], rival]).ravel()
        start = self._start(best.example, np.clip(transforms, -limits, limits))
        return self._halve(start, heats, targets)

    def _start(self, examples: np.ndarray, transforms: np.ndarray) -> Candidates:
        arena, count = self.arena, transforms.shape[1]
        owners, transforms = np.repeat(examples, count), transforms.reshape(-1, 3)
        if self.plan.from_grey:
            start = Candidates.at(arena, owners, transforms)
            start.image = start.box(arena).clip(np.full_like(start.image, 0.5))
            return start
        noise = arena.uniform(examples, [count, *arena.image_shape], _NOISE, self.round)
        return Candidates.at(arena, owners, transforms, noise.reshape(-1, *arena.image_shape))

    def _halve(self, field: Candidates, heats: Heats, targets: np.ndarray | None) -> Candidates:
        for number, (kept, steps) in enumerate(heats):
            objective = Objective()
            if number:
                field = field.standing(self.arena).best(kept)
            elif targets is not None:
                objective = Objective(Loss.TARGETED_MARGIN, targets)
            ascend(self.arena, field, self._steps(steps, objective))
        return field

    def _steps(self, count: int, objective: Objective) -> list[Step]:
        plan, epsilon = self.plan, self.arena.threat.epsilon
        sizes = cosine(plan.first_size, plan.last_size, count)
        return [Step(epsilon * size, objective, plan.move * size) for size in sizes]
