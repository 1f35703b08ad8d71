"""A race of short ascents, from which a candidate drops once a break is out of its reach."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.attacks.ascent import MOVE, Loss, ascend
from tf_crobust.attacks.engine.candidates import RIVALS, Candidates
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, survivors
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.grid import Scan, half_pixel_shifts, random_transforms
from tf_crobust.attacks.rt_refined import BRIEF_RT, FULL_RT, needs_full_rt


class Heat(NamedTuple):
    """So many points, with steps from `first` to `last` as shares of ε.

    A candidate goes on if its gain so far, times `still_to_gain`, would break its example.
    """

    points: int
    first: float
    last: float
    still_to_gain: float


# One step across the whole ball gains most of what there is on a network that is locally linear.
_HEATS = (
    Heat(2, 2.0, 0.0, 0.5),
    Heat(4, 0.7, 0.3, 0.15),
    Heat(8, 0.3, 0.12, 0.04),
    Heat(16, 0.15, 0.03, 0.02),
)
# Besides one for each rival, a joint race has so many transforms of each further kind.
_OF_EACH_KIND = 8


@dataclasses.dataclass(frozen=True)
class Race(PooledAttack):
    """Aims from the image at each of its likeliest wrong classes. Its outcome is for `audited`.

    Attributes:
        move: its step on the transform, and `caution` a factor on what is still to gain.
        leeway: the share of its gain by which a start that it did not try may do better.
    """

    threat, move, caution, leeway = "linf", 0.0, 1, 0.0

    def cost(self, effort: float) -> float:
        return 8 * RIVALS

    def search(self, stage: Stage, examples: np.ndarray, **given: Any) -> Arrays:
        def work(block: slice) -> Arrays:
            return self._run(stage, examples[block], *self._field(stage, examples[block], **given))

        return stage.in_blocks(examples, work, stage.block_size(4 * RIVALS))

    def _field(self, stage: Stage, examples: np.ndarray, **given: Any) -> tuple[np.ndarray, ...]:
        """The transforms [N, K, P] to start from, and the class [N, K] to aim at, or −1 for any."""
        transforms = stage.starts(examples)
        targets = stage.rivals(examples, transforms, RIVALS)
        return transforms[:, None].repeat(targets.shape[1], axis=1), targets

    def _run(
        self, stage: Stage, examples: np.ndarray, transforms: np.ndarray, targets: np.ndarray
    ) -> Arrays:
        field: Candidates = stage.candidates(examples, transforms, Start.CENTRE)
        target = targets.ravel()
        loss, rows = np.where(target < 0, Loss.MARGIN, Loss.TARGETED_MARGIN), np.arange(len(field))
        start, top, ceiling = np.full((3, len(field)), -np.inf)
        for heat in _HEATS:
            aim = heat.first, heat.last, loss[rows], target[rows]
            reports = ("first_loss", "top_loss", "point", "transform")
            # Noise that was made for one transform is of little use after a long step away from it.
            move = 0 if heat is _HEATS[0] else self.move
            seen = ascend(stage, field, heat.points - 1, *aim, move=move, reports=reports)
            start = seen["first_loss"] if heat is _HEATS[0] else start
            top[rows] = np.fmax(top[rows], seen["top_loss"])
            ceiling[rows] = top[rows] + self.caution * heat.still_to_gain * (
                top[rows] - start[rows]
            )
            field.image, field.transform = seen["point"], seen["transform"]
            goes_on = (ceiling[rows] >= 0) & ~stage.broken[field.example]
            field, rows = field.take(goes_on), rows[goes_on]
            if not len(rows):
                break
        ceiling, gain = (values.reshape(targets.shape) for values in (ceiling, top - start))
        nearest = np.arange(len(examples)), ceiling.argmax(axis=1)
        return {"ceiling": (ceiling + self.leeway * gain)[nearest], "gain": gain[nearest]}


@dataclasses.dataclass(frozen=True)
class JointRace(Race):
    """Races transforms too.

    They are the worst for each wrong class, the worst of all, the identity, bad ones that lie well
    apart, shifts by half a pixel, and some at random.
    """

    threat, move, caution, leeway = "composition", 2 * MOVE, 2, 0.05

    def cost(self, effort: float) -> float:
        return 16 * (RIVALS + 3 * _OF_EACH_KIND) // 2

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        search = FULL_RT if needs_full_rt(runner) else BRIEF_RT
        scanned, refined = warps = search.stages(runner, examples)
        runner = dataclasses.replace(runner, around=refined.transform)
        return [*warps, runner.run(self, survivors(examples, warps), scan=scanned.outcome)]

    def _field(self, stage: Stage, examples: np.ndarray, **given: Scan) -> tuple[np.ndarray, ...]:
        scan, worst = given["scan"].of(examples), stage.starts(examples)[:, None]
        diverse = scan.diverse(stage.space.radius, _OF_EACH_KIND)
        blurred = half_pixel_shifts(stage, stage.uniform(examples, [_OF_EACH_KIND, 1], 1))
        drawn = random_transforms(stage, examples, _OF_EACH_KIND)
        others = np.hstack([worst, 0 * worst, diverse, blurred, drawn])
        targets = np.hstack([scan.targets, np.full(others.shape[:2], -1)])
        return np.hstack([scan.target_transforms, others]), targets
