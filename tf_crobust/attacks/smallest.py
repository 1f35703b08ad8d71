"""Find the least budget at which each broken example still breaks."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from tf_crobust.attacks import grid
from tf_crobust.attacks.ascent import MOVE, Loss, ascend
from tf_crobust.attacks.engine.candidates import RIVALS, Candidates, join
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.fallbacks import GradientAttack
from tf_crobust.attacks.standard import standard
from tf_crobust.config import MAX_SEED
from tf_crobust.evidence.curves import STEPS, UNBROKEN, Curve, Measured
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.threat import Threat

# `standard` runs again while it lowers this share of a curve's examples, up to so many times.
_WORTHWHILE, _MOST_CONFIRMATIONS = 0.1, 3
# Below this share of its effort, `standard` confirms nothing.
_LEAST_EFFORT = 0.05
_COUNTED = ("forward", "gradient", "seconds")


def smallest_budgets(
    runner: Runner, curve: Curve, known: Iterable[Measured], correct: np.ndarray
) -> Stage:
    """One stage with the smallest witness of each example that the `known` ones break.

    Bisection from the last witness comes near at little cost. A wider search then tries the step
    below, and last comes `standard`, whose work on all the examples is about that of the verdict.
    """
    # bfloat16 was tried at the whole ε, and cannot resolve a small share of it.
    pool = (
        runner.pool.variant(quick=True) if curve.threat is Threat.RT else runner.pool.in_float32()
    )
    search = _Bisection(dataclasses.replace(runner, pool=pool), curve, known, correct)
    examples = unsettled = search.open(np.flatnonzero(correct))
    search.narrow(examples, thorough=False)
    search.narrow(examples, thorough=True)
    standing = np.sum(search.steps == UNBROKEN)
    share = 1 if runner.masked else np.clip(standing / max(1, len(examples)), _LEAST_EFFORT, 1)
    for _ in range(_MOST_CONFIRMATIONS):
        unsettled = search.confirm(search.open(unsettled), share * runner.config.effort)
        search.narrow(unsettled, thorough=True)
        if len(unsettled) < _WORTHWHILE * len(examples):
            break
    return search.as_stage(examples)


class _Bisection:
    """`steps` has the lowest step at which each example is broken, and `best` its witness there."""

    def __init__(
        self, runner: Runner, curve: Curve, known: Iterable[Measured], correct: np.ndarray
    ) -> None:
        self._runner, self._curve, count = runner, curve, len(correct)
        self._columns, self._correct = curve.columns(runner.threat), correct
        # Without noise the composition is RT, whose search has run.
        self._first_step = int(curve.budget == "epsilon")
        self.steps = np.where(correct, UNBROKEN, 0)
        images = np.zeros(runner.images.shape, np.float32)
        self.best = Witnesses(np.arange(count), runner.threat.space.identity(count), images)
        data = runner.pool, runner.images, runner.labels, runner.threat, runner.config
        self._stage, self._tries = Stage(*data, "smallest", within=curve.threat), 0
        self._stage.record |= dict.fromkeys(_COUNTED, 0)
        for measured in known:
            self._keep(measured)
        self._first_steps = self.steps.copy()

    def open(self, examples: np.ndarray) -> np.ndarray:
        """Those that are broken, and have a step below theirs."""
        steps = self.steps[examples]
        return examples[(steps > self._first_step) & (steps < UNBROKEN)]

    def narrow(self, examples: np.ndarray, thorough: bool) -> None:
        """Bisects. A thorough search starts one step down, and doubles that while it succeeds."""
        failed, stride = np.full(len(self.steps), self._first_step - 1), 1 if thorough else STEPS
        while len(examples := examples[self.steps[examples] - failed[examples] > 1]):
            trial = np.maximum(self.steps - stride, (self.steps + failed) // 2)
            runner = self._runner_at(trial, self._runner.config.effort)
            # A search moves within the whole limits, so the witnesses are scaled up to them.
            whole = self.best.transform / np.maximum(self._shares(trial)[:, 1:], 1e-9)
            start = self.best._replace(transform=runner.threat.space.clip(whole))
            kind = _NearbyTransforms if self._curve.threat is Threat.RT else _NearbyNoise
            self._learn(kind(start, thorough, self._curve.threat).stages(runner, examples), runner)
            failed, stride = np.where(self.steps > trial, trial, failed), 2 * stride

    def confirm(self, examples: np.ndarray, effort: float) -> np.ndarray:
        """Runs `standard` one step below each example's witness. Returns those that it broke."""
        before, runner = self.steps.copy(), self._runner_at(self.steps - 1, effort)
        stages = standard(runner, examples, [self._curve.threat])
        self._learn(stages, runner)
        for stage in (stage for stage in stages if stage.within is self._curve.threat):
            self._stage.unsearched = np.maximum(self._stage.unsearched, stage.unsearched)
        return examples[self.steps[examples] < before[examples]]

    def as_stage(self, examples: np.ndarray) -> Stage:
        """All the work as one stage. Its witnesses are those of every broken example."""
        stage, found = self._stage, self.best.take((self.steps < UNBROKEN) & self._correct)
        if len(rows := found.example):
            judged = stage.pool.judge(found.image, stage.labels[rows])
            stage.margin[rows], stage.predicted[rows] = judged
        stage.add(found)
        lowered = int(np.sum(self.steps < self._first_steps))
        stage.record |= {"attacked": len(examples), "broken": lowered}
        return stage

    def _shares(self, steps: np.ndarray) -> np.ndarray:
        return np.where(self._columns, steps.clip(0, STEPS)[:, None] / STEPS, 1.0)

    def _runner_at(self, steps: np.ndarray, effort: float) -> Runner:
        self._tries += 1
        seed = (self._runner.config.seed + self._tries) % MAX_SEED
        config = dataclasses.replace(self._runner.config, effort=max(0.01, effort), seed=seed)
        return dataclasses.replace(
            self._runner, config=config, shares=self._shares(steps), strongest=None, done={}
        )

    def _learn(self, stages: list[Stage], runner: Runner) -> None:
        for stage in stages:
            self._keep(Measured.of(stage.found, runner.images, runner.threat))
        for name in _COUNTED:
            spent = sum(stage.record[name] for stage in (self._stage, *runner.done))
            self._stage.record[name] = round(spent, 2)

    def _keep(self, measured: Measured) -> None:
        steps = self._curve.steps(measured, self._runner.threat)
        is_lower = steps < self.steps[measured.found.example]
        rows, self.best.transform[rows], self.best.image[rows] = measured.found.take(is_lower)
        self.steps[rows] = steps[is_lower]


@dataclasses.dataclass(frozen=True, eq=False)
class _Nearby(PooledAttack):
    """A search from witnesses that are cut down to the budget."""

    start: Witnesses
    thorough: bool
    threat: str

    def block_size(self, stage: Stage) -> int:
        return stage.block_size(RIVALS)


class _NearbyNoise(_Nearby, GradientAttack):
    """Climbs from the witness. A thorough one also tries each class."""

    def stages(
        self, runner: Runner, examples: np.ndarray, name: str | None = None, **given: Any
    ) -> list[Stage]:
        if runner.masked or runner.pool.guides:
            return super().stages(runner, examples, name)
        return [runner.run(self, examples)]  # `standard` follows up on any that do not move.

    def search_block(self, stage: Stage, examples: np.ndarray) -> None:
        moves = self.threat == Threat.COMPOSITION
        field = stage.candidates(examples, self.start.transform[examples] * moves, Start.GIVEN)
        field.image[:] = self.start.image[examples]
        if self.thorough:
            patched = dataclasses.replace(field, start=field.start * 0 + Start.PATCH)
            field = stage.standing(join(field, patched, self._raced(stage, field, moves)))
        ascend(stage, field, 12 if self.thorough else 5, 0.5, move=MOVE / 2 * moves)

    def _raced(self, stage: Stage, field: Candidates, moves: bool) -> Candidates:
        """The best of some brief ascents, each towards one of the likeliest classes."""
        targets = stage.rivals(field.example, field.transform, RIVALS)
        transforms = field.transform[:, None].repeat(targets.shape[1], axis=1)
        race = stage.candidates(field.example, transforms, Start.GREY, 1)
        ascend(stage, race, 3, 2.0, 0.5, Loss.TARGETED_MARGIN, targets.ravel(), move=MOVE * moves)
        return race.best()


class _NearbyTransforms(_Nearby):
    """Tries the witness's transform, and random steps from it that grow to reach the corners."""

    def search_block(self, stage: Stage, examples: np.ndarray) -> None:
        sizes = np.r_[0, np.geomspace(0.05, 8, grid.PER_SLOT * (8 if self.thorough else 2) - 1)]
        grid.try_nearby(stage, examples, self.start.transform[examples], sizes)
