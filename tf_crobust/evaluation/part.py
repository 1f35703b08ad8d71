"""Attack and prove as many examples as fit in memory, and turn their breaks into verdicts."""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.attacks.engine.leads import Leads
from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, Stage, survivors
from tf_crobust.attacks.failed_proofs import AT_FAILED_PROOFS
from tf_crobust.attacks.smallest import smallest_budgets
from tf_crobust.attacks.standard import served_by, standard
from tf_crobust.evaluation import surveys, withholding
from tf_crobust.evaluation.plan import Plan, without
from tf_crobust.evidence import membership, witnesses
from tf_crobust.evidence.curves import Measured
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.proofs.prover.search import ProofStatus
from tf_crobust.proofs.record import Proofs
from tf_crobust.threat import Threat

_ARRAY_GROUPS = ("verdicts", "details", "unsearched", "steps", "weakness")
_PLAIN = ("first", "stages", "masking", "proof_seconds", "passes")


class Methods(NamedTuple):
    """What measures a part, besides `standard`.

    Args:
        prove: gives the proofs of the correct examples, and their seconds.
        find_failures: gives a transform at which each example's bound fails, or NaN.
    """

    attacks: dict[str, PooledAttack]
    prove: Callable[[Runner, np.ndarray], tuple[Proofs, float]] | None = None
    find_failures: Callable[..., np.ndarray] | None = None


@dataclasses.dataclass
class Part:
    """What was found on some consecutive examples, in arrays and plain values alone.

    Args:
        first: the place among all the examples of the one that it numbers 0.
        verdicts: as in the results, with `robust_` for every threat, searched or not.
        unsearched: for each column of verdicts, why each example could not be searched.
        steps: for each curve, the lowest step at which each example is wrong.
        weakness: the mean margins of a sample over a map of transforms, if they were taken.
        masking: a warning, if the model's gradients are of little use.
        passes: the `Passes.counts` that it took.
    """

    first: int
    verdicts: Arrays = dataclasses.field(default_factory=dict)
    details: Arrays = dataclasses.field(default_factory=dict)
    witnesses: dict[str, Witnesses] = dataclasses.field(default_factory=dict)
    stages: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    unsearched: Arrays = dataclasses.field(default_factory=dict)
    steps: Arrays = dataclasses.field(default_factory=dict)
    weakness: Arrays = dataclasses.field(default_factory=dict)
    masking: str | None = None
    proofs: Proofs | None = None
    proof_seconds: float = 0.0
    passes: list[int] = dataclasses.field(default_factory=list)

    def as_arrays(self) -> Arrays:
        """As a journal keeps it."""
        groups = {name: getattr(self, name) for name in _ARRAY_GROUPS}
        groups["proofs"] = self.proofs.as_arrays() if self.proofs else {}
        groups |= {f"witnesses {name}": w.as_arrays() for name, w in self.witnesses.items()}
        plain = json.dumps({name: getattr(self, name) for name in _PLAIN})
        arrays = {f"{g}:{name}": a for g, group in groups.items() for name, a in group.items()}
        return arrays | {"plain:": np.array(plain)}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Part":
        """From what `as_arrays` gave."""
        groups: dict[str, Arrays] = collections.defaultdict(dict)
        for key, array in arrays.items():
            group, name = key.split(":")
            groups[group][name] = array
        part = cls(**json.loads(str(groups["plain"][""])) | {n: groups[n] for n in _ARRAY_GROUPS})
        part.proofs = Proofs.from_arrays(groups["proofs"]) if groups["proofs"] else None
        for key in (key for key in groups if key.startswith("witnesses ")):
            part.witnesses[key.removeprefix("witnesses ")] = Witnesses.from_arrays(groups[key])
        return part


def measure(plan: Plan, runner: Runner, methods: Methods) -> Part:
    """Runs the clean pass, the proofs, the named attacks, `standard` and the curves."""
    before = runner.pool.passes.counts()
    part = _Measuring(plan, runner, methods).run()
    part.passes = (runner.pool.passes.counts() - before).tolist()
    return part


class _Measuring:
    def __init__(self, plan: Plan, runner: Runner, methods: Methods) -> None:
        self.plan, self.runner, self.methods, self.part = plan, runner, methods, Part(runner.first)
        # The witnesses of each stage that counts, in order, and of each stored set.
        self.of_stage: dict[Stage, Measured] = {}
        self.sets: dict[str, Measured] = {}

    def run(self) -> Part:
        plan, runner, part = self.plan, self.runner, self.part
        clean = runner.survey("clean", np.arange(len(runner.labels)), surveys.clean_pass)
        part.details |= {f"clean_{name}": values for name, values in clean.items()}
        part.verdicts["clean"] = correct = clean["margin"] < 0
        examples, proved = np.flatnonzero(correct), {}
        if self.methods.prove:
            part.proofs, part.proof_seconds = self.methods.prove(runner, correct)
            proved = {Threat.named(key): rows for key, rows in part.proofs.proved.items()}
            runner.proved = {} if runner.config.attack_proved else proved
        if set(plan.searched) - {Threat.RT}:
            probed = runner.unproved(examples, Threat.COMPOSITION)
            part.masking = surveys.masking(runner.with_pool(quick=True), probed)
            runner.masked = bool(part.masking)
        named = {}
        # A scan that goes to the end serves every other attack as well.
        for name in sorted(plan.named, key=lambda name: not name.endswith("_kl")):
            attacked = runner.unproved(examples, plan.named[name])
            named[name] = self.methods.attacks[name].stages(runner, attacked)
            part.verdicts[name] = without(correct, [self._keep(name, named[name]).example])
        stages = self._standard(runner, examples, plan.standard)
        part.unsearched = withholding.causes(plan, named, stages, proved, len(correct))
        if not runner.first and plan.standard - {Threat.NOISE} and len(examples):
            part.weakness = runner.with_pool(quick=True).survey(
                "weakness", examples, surveys.weakness
            )
            stages.append(runner.done[-1][1])
        for name, threat in plan.standard_sets.items():
            self._keep(name, stages, None if name == "standard" else threat)
        for name, curve in plan.curves.items():
            stage = smallest_budgets(runner, curve, self.sets.values(), correct)
            stage.record["curve"] = name
            runner.done.append((name, stage))
            self._keep(f"smallest_{name}", [stage])
            part.unsearched[f"smallest_{name}"] = stage.seen.unsearched
        for name, curve in plan.curves.items():
            part.steps[name] = curve.lowest_steps(self.sets.values(), correct, plan.budgets)
        self._judge()
        self._note_details()
        part.stages = [stage.record for _, stage in runner.done if len(stage.examples)]
        return part

    def _keep(self, name: str, stages: Sequence[Stage], threat: Threat | None = None) -> Witnesses:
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

    def _standard(
        self, runner: Runner, examples: np.ndarray, threats: Collection[Threat]
    ) -> list[Stage]:
        """Its stages, and then attacks on what still stands where a bound fails."""
        stages, runner = standard(runner, examples, threats), runner.with_pool(quick=True)
        for threat, attack in AT_FAILED_PROOFS.items():
            if served_by(threat, threats):
                standing = survivors(examples, [s for s in stages if threat.contains(s.threat)])
                transforms = self._failing_transforms(runner, threat, standing)
                if len(failed := standing[runner.threat.space.contains(transforms[standing])]):
                    stages.append(runner.following(Leads(transforms)).run(attack, failed))
        return stages

    def _failing_transforms(
        self, runner: Runner, threat: Threat, examples: np.ndarray
    ) -> np.ndarray:
        """For each example, a transform at which the bound fails, or else NaN."""
        proofs, find = self.part.proofs, self.methods.find_failures
        if proofs and threat in proofs.attempts:
            failed = proofs.outcomes[threat] == ProofStatus.FAILS_AT_A_TRANSFORM
            transforms = runner.threat.space.padded(proofs.transforms[threat])
            return np.where(failed[:, None], transforms, np.float32(np.nan))
        if find and len(examples):
            return runner.survey(f"bounds_for_{threat}", examples, functools.partial(find, threat))
        return np.nan * runner.threat.space.identity(len(runner.labels))

    def _judge(self) -> None:
        """A witness counts against its set's threat, and any other that its pixels lie within."""
        part, sets = self.part, self.plan.witness_sets
        broken: dict[Threat, list[np.ndarray]] = {threat: [] for threat in Threat}
        for name, measured in self.sets.items():
            found, inside = measured.found, self._within(measured)
            for threat in Threat:
                broken[threat].append(
                    found.example[inside[threat] | threat.contains(sets[name].threat)]
                )
        for threat, examples in broken.items():
            part.verdicts[self.plan.column(threat)] = without(part.verdicts["clean"], examples)

    def _note_details(self) -> None:
        """For each threat: the first break's stage, margin and class, or the highest margin."""
        verdicts, details = self.part.verdicts, self.part.details
        for threat in self.plan.searched:
            margin, predicted = details["clean_margin"].copy(), details["clean_predicted"].copy()
            names = np.where(verdicts["clean"], "", "clean").astype(object)
            standing = verdicts[self.plan.column(threat)]
            for stage, measured in self.of_stage.items():
                seen, within = stage.seen, self._within(measured)
                if threat.contains(stage.threat):
                    margin[standing] = np.fmax(margin, np.minimum(seen.margin, -1e-9))[standing]
                first = [row for row in stage.found.example[within[threat]] if not names[row]]
                margin[first], predicted[first] = seen.margin[first], seen.predicted[first]
                names[first] = stage.record["name"]
            columns = {"margin": margin, "predicted": predicted, "stage": names.astype(str)}
            details |= {f"{self.plan.budgets.key(threat)}_{n}": v for n, v in columns.items()}
