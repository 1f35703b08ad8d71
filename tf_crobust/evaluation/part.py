"""Attack and prove as many examples as fit in memory, and turn their breaks into verdicts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.smallest import smallest_budgets
from tf_crobust.attacks.standard import standard
from tf_crobust.evaluation import guidance, random_draws, surveys, withholding
from tf_crobust.evaluation.plan import EvaluationPlan, without
from tf_crobust.evidence import membership, witnesses
from tf_crobust.evidence.curves import Measured
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.proofs.record import Proofs
from tf_crobust.threat import Threat

# Gives the proofs of the examples that a mask picks, and their seconds.
Proving = Callable[[Runner, np.ndarray], tuple[Proofs, float]]


@dataclasses.dataclass
class Part:
    """What was found on some consecutive examples.

    Args:
        first: the place among all the examples of the one that it numbers 0.
        verdicts: as in the results, with `robust_` for every threat, searched or not.
        unsearched: for each column of verdicts, each example's `Unsearched`.
        steps: for each curve, the lowest step at which each example is wrong.
        weakness: the mean margins of a sample over a map of transforms, if they were taken.
        drawn: what random draws found, if any were made.
        masking: a warning, if the model's gradients are of little use.
    """

    first: int
    verdicts: Arrays = dataclasses.field(default_factory=dict)
    details: Arrays = dataclasses.field(default_factory=dict)
    witnesses: dict[str, Witnesses] = dataclasses.field(default_factory=dict)
    stages: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    unsearched: Arrays = dataclasses.field(default_factory=dict)
    steps: Arrays = dataclasses.field(default_factory=dict)
    weakness: Arrays = dataclasses.field(default_factory=dict)
    drawn: random_draws.Drawn | None = None
    masking: str | None = None
    proofs: Proofs | None = None
    proof_seconds: float = 0.0


def measure(
    plan: EvaluationPlan,
    runner: Runner,
    attacks: dict[str, PooledAttack],
    amounts: random_draws.Amounts,
    prove: Proving | None = None,
    find_failures: guidance.FailureFinder | None = None,
) -> Part:
    """Runs the clean pass, the proofs, the named attacks, `standard`, the draws and the curves."""
    part = Part(runner.first)
    evidence, every = _Evidence(plan, runner, part), np.arange(len(runner.labels))
    clean = runner.search("clean", Threat.COMPOSITION, every, surveys.clean_pass).outcome
    part.details |= {f"clean_{name}": values for name, values in clean.items()}
    part.verdicts["clean"] = correct = clean["margin"] < 0
    examples, proved = every[correct], {}
    if prove:
        part.proofs, part.proof_seconds = prove(runner, correct)
        proved = {Threat.named(key): rows for key, rows in part.proofs.proved.items()}
        runner.proved = {} if runner.config.attack_proved else proved
    if set(plan.searched) - {Threat.RT}:
        part.masking = surveys.masking(
            runner.with_pool(quick=True), runner.unproved(examples, Threat.COMPOSITION)
        )
        runner.masked = bool(part.masking)
    named = {}
    # A scan that goes to the end serves every other attack as well.
    for name in sorted(plan.named, key=lambda name: not getattr(attacks[name], "by_kl", False)):
        named[name] = attacks[name].stages(
            runner, runner.unproved(examples, plan.named[name]), name
        )
        part.verdicts[name] = without(correct, [evidence.keep(name, named[name]).example])
    stages, quick = standard(runner, examples, plan.standard), runner.with_pool(quick=True)
    if source := part.proofs or find_failures:
        stages = guidance.where_bounds_fail(quick, examples, plan.standard, stages, source)
    part.proofs = part.proofs and part.proofs.without_noise()
    part.unsearched = withholding.causes(plan, named, stages, proved, len(every))
    if not runner.first and plan.standard - {Threat.NOISE} and len(examples):
        stages.append(quick.search("weakness", Threat.COMPOSITION, examples, surveys.weakness))
        part.weakness = stages[-1].outcome
    for name, threat in plan.standard_sets.items():
        evidence.keep(name, stages, None if name == "standard" else threat)
    if amounts.draws:
        evidence.judge()
        standing = {t: part.verdicts[plan.column(t)] for t in (*plan.searched, *proved)}
        known = clean["margin"], part.witnesses.get(plan.shown_set or ""), standing
        part.drawn, missed = random_draws.measure(runner, amounts, *known)
        for threat, stage in missed.items():
            evidence.keep(plan.column(threat, "drawn"), [stage])
    for name, curve in plan.curves.items():
        stage = smallest_budgets(runner, curve, evidence.sets.values(), correct)
        stage.record["curve"], runner.done[stage] = name, None
        evidence.keep(f"smallest_{name}", [stage])
        part.unsearched[f"smallest_{name}"] = stage.unsearched
    for name, curve in plan.curves.items():
        part.steps[name] = curve.lowest_steps(evidence.sets.values(), correct, plan.budgets)
    evidence.judge()
    evidence.note_details()
    part.stages = [stage.record for stage in runner.done if stage.record["attacked"]]
    return part


class _Evidence:
    """The witnesses of each stage that counts, in order, and of each set that is stored."""

    def __init__(self, plan: EvaluationPlan, runner: Runner, part: Part) -> None:
        self.plan, self.runner, self.part = plan, runner, part
        self.of_stage: dict[Stage, Measured] = {}
        self.sets: dict[str, Measured] = {}

    def keep(self, name: str, stages: Sequence[Stage], threat: Threat | None = None) -> Witnesses:
        """Stores the stages' witnesses as one set, or only those that lie within a threat."""
        runner, space = self.runner, self.plan.budgets.space
        none = witnesses.none_of(runner.images.shape[1:], len(space.names))
        parts = [Measured.of(none, runner.images, runner.threat)]
        for stage in stages:
            if stage not in self.of_stage:
                self.of_stage[stage] = Measured.of(stage.found, runner.images, runner.threat)
            whole = self.of_stage[stage]
            parts.append(whole.take(self._within(whole)[threat]) if threat else whole)
        self.sets[name] = Measured.merged(parts)
        self.part.witnesses[name] = self.sets[name].found
        return self.sets[name].found

    def _within(self, measured: Measured) -> dict[Threat, np.ndarray]:
        return membership.by_sizes(measured.sizes, self.plan.budgets.epsilon)

    def judge(self) -> None:
        """A witness counts against its set's threat, and any other that its pixels lie within."""
        part, sets = self.part, self.plan.witness_sets | self.plan.drawn_sets
        broken: dict[Threat, list[np.ndarray]] = {threat: [] for threat in Threat}
        for name, measured in self.sets.items():
            found, inside = measured.found, self._within(measured)
            for threat in Threat:
                broken[threat].append(found.example[inside[threat] | threat.contains(sets[name])])
        for threat, examples in broken.items():
            part.verdicts[self.plan.column(threat)] = without(part.verdicts["clean"], examples)

    def note_details(self) -> None:
        """For each threat: the first break's stage, margin and class, or the highest margin."""
        verdicts, details = self.part.verdicts, self.part.details
        for threat in self.plan.searched:
            margin, predicted = details["clean_margin"].copy(), details["clean_predicted"].copy()
            names = np.where(verdicts["clean"], "", "clean").astype(object)
            standing = verdicts[self.plan.column(threat)]
            for stage, measured in self.of_stage.items():
                if threat.contains(stage.within):
                    margin[standing] = np.fmax(margin, np.minimum(stage.margin, -1e-9))[standing]
                inside = measured.found.example[self._within(measured)[threat]]
                first = [row for row in inside if not names[row]]
                margin[first], predicted[first] = stage.margin[first], stage.predicted[first]
                names[first] = stage.name
            columns = {"margin": margin, "predicted": predicted, "stage": names.astype(str)}
            details |= {f"{self.plan.budgets.key(threat)}_{n}": v for n, v in columns.items()}
