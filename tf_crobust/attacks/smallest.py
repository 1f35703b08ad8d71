"""Find the least budget at which each broken example still breaks."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from tf_crobust.attacks import grid
from tf_crobust.attacks.ascent import ascend
from tf_crobust.attacks.engine.candidates import Candidates, join, rivals
from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, Stage
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.fallbacks import GradientAttack
from tf_crobust.attacks.objectives import Loss
from tf_crobust.attacks.standard import standard
from tf_crobust.config import MAX_SEED
from tf_crobust.evidence.curves import STEPS, UNBROKEN, Curve, Measured
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.threat import Threat

_TARGETS, _MOVE = 9, 0.06
# `standard` runs again while it lowers this share of a curve's examples, up to so many times.
_WORTHWHILE, _MOST_CONFIRMATIONS = 0.1, 3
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
    search = _Search(dataclasses.replace(runner, pool=pool), curve, known, correct)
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


class _Search:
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
        self._seen = Context(
            runner.pool, runner.images, runner.labels, runner.threat, runner.config
        ).seen
        self._spent, self._tries = dict.fromkeys(_COUNTED, 0), 0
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
            start = self.best._replace(transform=_unscaled(self.best.transform, runner))
            attack: PooledAttack = (
                _NearbyTransforms(start, thorough)
                if self._curve.threat is Threat.RT
                else _NearbyNoise(start, thorough, self._curve.threat)
            )
            self._learn(attack.stages(runner, examples), runner)
            failed, stride = np.where(self.steps > trial, trial, failed), 2 * stride

    def confirm(self, examples: np.ndarray, effort: float) -> np.ndarray:
        """Runs `standard` one step below each example's witness. Returns those that it broke."""
        before, runner = self.steps.copy(), self._runner_at(self.steps - 1, effort)
        stages = standard(runner, examples, [self._curve.threat]) if len(examples) else []
        self._learn(stages, runner)
        for stage in (stage for stage in stages if stage.threat is self._curve.threat):
            is_unsearched = stage.seen.unsearched != ""
            self._seen.unsearched[is_unsearched] = stage.seen.unsearched[is_unsearched]
        return examples[self.steps[examples] < before[examples]]

    def as_stage(self, examples: np.ndarray) -> Stage:
        """All the work as one stage. Its witnesses are those of every broken example."""
        found = self.best.take((self.steps < UNBROKEN) & self._correct)
        margin, predicted = self._seen.margin, self._seen.predicted
        if len(rows := found.example):
            judged = self._runner.pool.judge(found.image, self._runner.labels[rows])
            margin[rows], predicted[rows] = judged
        lowered = int(np.sum(self.steps < self._first_steps))
        record: dict[str, Any] = {"name": "smallest", "attacked": len(examples), "broken": lowered}
        record |= {name: round(value, 2) for name, value in self._spent.items()}
        return Stage(examples, self._curve.threat, found, self._seen, self._runner.leads, record)

    def _runner_at(self, steps: np.ndarray, effort: float) -> Runner:
        self._tries += 1
        config = self._runner.config
        seed = (config.seed + self._tries) % MAX_SEED
        return dataclasses.replace(
            self._runner,
            config=dataclasses.replace(config, effort=max(0.01, effort), seed=seed),
            shares=np.where(self._columns, steps.clip(0, STEPS)[:, None] / STEPS, 1.0),
            strongest=None,
            done=[],
        )

    def _learn(self, stages: list[Stage], runner: Runner) -> None:
        for stage in stages:
            self._keep(Measured.of(stage.found, runner.images, runner.threat))
        for _, stage in runner.done:
            self._spent = {name: self._spent[name] + stage.record[name] for name in _COUNTED}

    def _keep(self, measured: Measured) -> None:
        steps = self._curve.steps(measured, self._runner.threat)
        is_lower = steps < self.steps[measured.found.example]
        rows, self.best.transform[rows], self.best.image[rows] = measured.found.take(is_lower)
        self.steps[rows] = steps[is_lower]


def _unscaled(transforms: np.ndarray, runner: Runner) -> np.ndarray:
    """The nearest rows that the runner's shares allow, as a search has them."""
    assert runner.shares is not None
    return runner.threat.space.clip(transforms / np.maximum(runner.shares[:, 1:], 1e-9))


@dataclasses.dataclass(frozen=True)
class _NearbyNoise(GradientAttack):
    """Climbs from a witness that is cut down to the budget. A thorough one tries each class."""

    start: Witnesses = dataclasses.field(repr=False)
    thorough: bool
    threat: str
    name = "nearby_noise"

    def cost(self, effort: float) -> float:
        return 2 * (75 if self.thorough else 6)

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        if runner.masked or runner.pool.guides:
            return super().stages(runner, examples, name)
        return [runner.run(self, examples)]  # `standard` follows up on any that do not move.

    def block_size(self, context: Context) -> int:
        return context.block_size(_TARGETS)

    def search_block(self, context: Context, examples: np.ndarray) -> None:
        moves = self.threat == Threat.COMPOSITION
        transforms = self.start.transform[examples] * moves
        field = context.candidates(examples, transforms, Start.GIVEN)
        field.image[:] = self.start.image[examples]
        if self.thorough:
            patched = dataclasses.replace(field, start=field.start * 0 + Start.PATCH)
            field = context.standing(join(field, patched, self._raced(context, field, moves)))
        ascend(context, field, 12 if self.thorough else 5, 0.5, move=_MOVE / 2 * moves)

    def _raced(self, context: Context, field: Candidates, moves: bool) -> Candidates:
        """The best of some brief ascents, each towards one of the likeliest classes."""
        examples, transforms = field.example, field.transform
        labels = context.labels[examples]
        scores = context.pool.decide(context.centres(examples, transforms), labels)[0]
        targets = rivals(scores, labels, _TARGETS)
        race = context.candidates(
            examples, transforms[:, None].repeat(targets.shape[1], 1), Start.GREY, 1
        )
        aim = {"loss": Loss.TARGETED_MARGIN, "target": targets.ravel()}
        ascend(context, race, 3, 2.0, 0.5, move=_MOVE * moves, **aim)
        return race.best()


@dataclasses.dataclass(frozen=True)
class _NearbyTransforms(PooledAttack):
    """Tries a witness's transform within the limits, random steps from it, and far corners."""

    start: Witnesses = dataclasses.field(repr=False)
    thorough: bool
    name, threat = "nearby_transforms", "rt"

    def cost(self, effort: float) -> float:
        return grid.PER_SLOT * (8 if self.thorough else 2)

    def block_size(self, context: Context) -> int:
        return context.block_size(8)

    def search_block(self, context: Context, examples: np.ndarray) -> None:
        space, count = context.space, int(self.cost(1))
        draws = context.uniform(examples, [2, count, len(space.names)])
        reach = np.r_[0, np.geomspace(0.05, 8, count - 1)][:, None] * space.radius
        # Half of the parameters keep their values, as the worst often lies on their limits.
        moved = self.start.transform[examples, None] + reach * draws[:, 0] * (draws[:, 1] > 0)
        grid.margins_at(context, examples, space.clip(moved))
