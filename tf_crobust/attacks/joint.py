"""Search the transform and the noise together."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tf_crobust.attacks import square
from tf_crobust.attacks.ascent import ascend
from tf_crobust.attacks.engine.candidates import Candidates, join
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.runner import Runner, Stage, survivors
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.fallbacks import GradientAttack
from tf_crobust.attacks.objectives import Loss
from tf_crobust.attacks.rt_refined import RefinedRT, from_worst_warps

Heats = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Joint(GradientAttack):
    """Many transforms race, the losers drop out, and the rest climb in transform and noise at once.

    The worst transform alone is seldom the one that noise does most with. The settings are the
    work at an effort of 1. A heat is (candidates kept per example, steps that each takes).

    Args:
        opening: steps from the worst warp alone, which settle the easy examples.
        race: the heats among diverse transforms of the grid.
        shares: of the survivors, nearest the boundary first, that each later round attacks.
        rematch: the heats of such a round, of which the first aims at one wrong class.
        sizes: of the first and the last step of a heat, as shares of ε.
        move: a step of ε's size on the transform, as a share of the limits.
        finish: the share of survivors, and the Square queries, of the gradient-free finish.
    """

    opening: int = 12
    race: Heats = ((24, 4), (8, 8), (3, 16), (1, 30))
    shares: tuple[float, ...] = (0.7, 0.4, 0.25, 0.15, 0.1)
    rematch: Heats = ((16, 6), (5, 14), (2, 40))
    sizes: tuple[float, float] = (1.0, 0.02)
    move: float = 0.06
    finish: tuple[float, int] = (0.1, 500)

    def cost(self, effort: float) -> float:
        race, rematch = (sum(n * (s + 1) for n, s in heats) for heats in (self.race, self.rematch))
        return 2 * effort * (race + sum(self.shares) * rematch)

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        warps = RefinedRT().stages(runner, examples)
        runner = from_worst_warps(runner, warps[-1])
        return warps + super().stages(runner, survivors(examples, warps), name)

    def search(self, context: Context, examples: np.ndarray) -> None:
        effort = context.config.effort
        shares = np.resize(
            np.repeat(self.shares, math.ceil(effort)), context.scaled(len(self.shares))
        )
        race, rematch = _scaled(self.race, effort), _scaled(self.rematch, min(1, effort))

        best = context.candidates(examples, context.starts(examples), Start.CENTRE)
        best = _improve(context, best, 1.0, ((1, self.opening),), self._halve)
        best = _improve(context, best, 1.0, race, self._race)
        for number, share in enumerate(shares):
            work = functools.partial(self._rematch, number=number)
            best = _improve(context, best, share, rematch, work)
        share, queries = self.finish
        finalists = best.nearest(math.ceil(share * len(best)))
        square.continue_square(context, finalists, square.SMALL_SQUARES, context.scaled(queries))

    def _race(self, context: Context, best: Candidates, heats: Heats) -> Candidates:
        spread = context.scan(best.example).diverse(context.space.radius, max(1, heats[0][0] - 2))
        known = np.stack([best.transform, 0 * best.transform], axis=1)
        field = context.candidates(best.example, np.hstack([known, spread]), Start.RANDOM, 0)
        return self._halve(context, field, heats)

    def _rematch(self, context: Context, best: Candidates, heats: Heats, number: int) -> Candidates:
        """Half of the starts aim at a class where it came nearest; the rest start near the best."""
        count, space, scan = heats[0][0], context.space, context.scan(best.example)
        aimed = count // 2
        ranks = (np.arange(aimed) + number * aimed) % scan.targets.shape[1]
        around = np.repeat(best.transform[:, None], count - aimed, axis=1)
        reach = np.r_[[0.25] * aimed, np.geomspace(0.1, 1, count - aimed)][:, None] * space.radius
        transforms = np.hstack([scan.target_transforms[:, ranks], around])
        transforms += context.uniform(best.example, transforms.shape[1:], number) * reach
        rival = np.repeat(best.rival[:, None], count - aimed, axis=1)
        targets = np.hstack([scan.targets[:, ranks], rival]).ravel()
        field = context.candidates(best.example, space.clip(transforms), Start.RANDOM, number + 1)
        return self._halve(context, field, heats, loss=Loss.TARGETED_MARGIN, target=targets)

    def _halve(self, context: Context, field: Candidates, heats: Heats, **aim: Any) -> Candidates:
        for number, (kept, steps) in enumerate(heats):
            field = context.standing(field).best(kept) if number else field
            ascend(context, field, steps, *self.sizes, move=self.move, **({} if number else aim))
        return field


def _improve(
    context: Context,
    best: Candidates,
    share: float,
    heats: Heats,
    work: Callable[[Context, Candidates, Heats], Candidates],
) -> Candidates:
    """Each survivor's best point, once `work` has run the heats on the nearest share of them."""
    chosen = best.nearest(math.ceil(share * len(best)))
    if not len(chosen):
        return best
    found = context.in_blocks(
        chosen.example,
        lambda block: context.standing(work(context, chosen.take(block), heats)).best().arrays(),
        context.block_size(heats[0][0]),
    )
    return context.standing(join(best, Candidates(**found))).best()


def _scaled(heats: Heats, effort: float) -> Heats:
    """Effort goes half to more candidates and half to more steps."""
    root = math.sqrt(effort)
    return tuple((max(1, round(kept * root)), max(1, round(steps * root))) for kept, steps in heats)
