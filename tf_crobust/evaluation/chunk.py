"""Attack and prove as many examples as fit in memory, and turn their breaks into verdicts."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import numpy as np

from tf_crobust.attacks import membership
from tf_crobust.attacks.failed_proofs import AT_FAILED_PROOFS
from tf_crobust.attacks.given import OUTSIDE
from tf_crobust.attacks.pool import Arrays
from tf_crobust.attacks.pooled import PooledAttack
from tf_crobust.attacks.runner import Runner, Stage, survivors
from tf_crobust.attacks.standard import served_by, standard
from tf_crobust.attacks.witnesses import Witnesses, merge
from tf_crobust.bounds.proofs import Proofs
from tf_crobust.bounds.search import Outcome
from tf_crobust.evaluation import diagnostics, withholding
from tf_crobust.evaluation.guidance import Bounding
from tf_crobust.evaluation.scope import CURVES, PERCENTS, Scope, without
from tf_crobust.evaluation.surveys import Clean, Weakness

Prove = Callable[[Runner, np.ndarray], tuple[Proofs, float]]


@dataclasses.dataclass
class Chunk:
    """What was found on some consecutive examples, which it numbers from 0.

    Args:
        bounding: for each threat, a search for where the bounds fail, if no proofs are asked for.

    Attributes:
        verdicts: as in the results, with `robust_` for every threat, searched or not.
        details: as in the results.
        outside: for each attack from outside the package, how many tries broke its threat's limits.
        unsearched: for each attack and each `robust_` threat, why it could not search each example.
        masking: a warning, if the model's gradients are of little use.
        weakness: the mean margins of a sample over a map of transforms, if they were taken.
    """

    runner: Runner
    scope: Scope
    bounding: dict[str, Bounding]
    verdicts: Arrays = dataclasses.field(default_factory=dict)
    details: Arrays = dataclasses.field(default_factory=dict)
    witnesses: dict[str, Witnesses] = dataclasses.field(default_factory=dict)
    outside: dict[str, int] = dataclasses.field(default_factory=dict)
    unsearched: Arrays = dataclasses.field(default_factory=dict)
    weakness: Arrays = dataclasses.field(default_factory=dict)
    masking: str | None = None
    proofs: Proofs | None = None
    proof_seconds: float = 0.0
    # For each stage that counts, in order: which of its witnesses lie within each threat.
    _inside: dict[Stage, Arrays] = dataclasses.field(default_factory=dict)

    def measure(self, attacks: dict[str, PooledAttack], prove: Prove | None) -> None:
        """Runs the clean pass, the proofs, the named attacks, `standard` and the curves."""
        runner, scope = self.runner, self.scope
        clean = runner.run(Clean(), np.arange(len(runner.labels))).value
        self.details |= {f"clean_{name}": values for name, values in clean.items()}
        self.verdicts["clean"] = correct = clean["margin"] < 0
        examples = np.flatnonzero(correct)
        if prove:
            self.proofs, self.proof_seconds = prove(runner, correct)
            runner.proved = {} if runner.config.attack_proved else self.proofs.proved
        if set(scope.searched) - {"rt"}:
            self.masking = diagnostics.of_gradients(
                runner, runner.unproved(examples, "composition")
            )
            runner.masked = bool(self.masking)
        # A scan that goes to the end serves every other attack as well.
        for name in sorted(scope.named, key=lambda name: not name.endswith("_kl")):
            stages = attacks[name].stages(runner, runner.unproved(examples, scope.named[name]))
            self.verdicts[name] = without(correct, [self._keep(name, stages).example])
            self.unsearched[name] = withholding.causes_in(stages, len(correct))
            self.outside[name] = int((self.unsearched[name] == OUTSIDE).sum())
        stages = self._run_standard(examples) if scope.standard_threats else []
        self.unsearched = withholding.by_column(scope, self.unsearched, stages, len(correct))
        for threat, proved in self.proofs.proved.items() if self.proofs else ():
            if f"robust_{threat}" in self.unsearched:
                self.unsearched[f"robust_{threat}"][proved] = ""
        self._judge()
        for curve in scope.curves:
            self._descend(curve)
        if scope.curves:  # Their breaks count like any other.
            self._judge()
        self._note_details()

    def _keep(self, name: str, stages: Sequence[Stage], threat: str | None = None) -> Witnesses:
        for stage in stages:
            if stage not in self._inside:
                self._inside[stage] = self._within(stage.found)
        parts = [s.found.take(self._inside[s][threat]) if threat else s.found for s in stages]
        self.witnesses[name] = merge(parts, self.runner.images.shape[1:])
        return self.witnesses[name]

    def _within(self, found: Witnesses) -> dict[str, np.ndarray]:
        return membership.within(found, self.runner.images, self.runner.threat)

    def _run_standard(self, examples: np.ndarray) -> list[Stage]:
        runner, scope = self.runner, self.scope
        stages = self._standard(runner, examples, scope.standard_threats)
        if not runner.first and scope.standard_threats - {runner.threat.norm}:
            stages += Weakness().stages(runner.with_pool(quick=True), examples)
            self.weakness = stages[-1].value or {}
        for name, threat in scope.standard_sets.items():
            self._keep(name, stages, None if name == "standard" else threat)
        return stages

    def _standard(
        self, runner: Runner, examples: np.ndarray, threats: Collection[str]
    ) -> list[Stage]:
        """Its stages, and then attacks on what still stands where a bound fails."""
        stages = standard(runner, examples, threats)
        runner = runner.with_pool(quick=True)
        for threat, attack in AT_FAILED_PROOFS.items():
            if served_by(threat, threats, runner.threat.norm):
                known = [stage for stage in stages if threat in (stage.threat, "composition")]
                standing = survivors(examples, known)
                transforms = self._failing_transforms(runner, threat, standing)
                # A point of a curve may have narrower limits than the proof had.
                failed = np.asarray((abs(transforms) <= runner.threat.limits).all(axis=1))
                if failed[standing].any():
                    stages.append(runner.run(attack, standing[failed[standing]], transforms))
        return stages

    def _failing_transforms(self, runner: Runner, threat: str, examples: np.ndarray) -> np.ndarray:
        """For each example, a transform at which the bound fails, or else NaN."""
        if self.proofs and threat in self.proofs.attempts:
            failed = self.proofs.outcomes[threat] == Outcome.FAILS_AT_A_TRANSFORM
            return np.where(failed[:, None], self.proofs.transforms[threat], np.float32(np.nan))
        if threat in self.bounding and len(examples) and not runner.curve:
            return runner.run(self.bounding[threat], examples, name=f"bounds_for_{threat}").value
        return np.full((len(runner.labels), 3), np.nan, np.float32)

    def _descend(self, curve: str) -> None:
        """What stood at one budget counts as standing below it, so only the broken are attacked."""
        threat = self.scope.curves[curve]
        broken = np.flatnonzero(self.verdicts["clean"] & ~self.verdicts[f"robust_{threat}"])
        for percent in PERCENTS:
            name, budgets = f"{curve}_{percent}", self.scope.budgets_at(curve, percent)
            runner = dataclasses.replace(self.runner, threat=budgets, curve=name)
            stages = []
            if budgets.epsilon or CURVES[curve][0] != "linf":
                stages = self._standard(runner, broken, [threat])
            broken = np.setdiff1d(broken, survivors(broken, stages))
            self._keep(name, stages)

    def _judge(self) -> None:
        """A witness counts against its set's threat, and any other that its pixels lie within."""
        norm, terms = self.runner.threat.norm, self.scope.witness_sets
        broken: dict[str, list[np.ndarray]] = {threat: [] for threat in self.runner.threat.threats}
        for name, found in self.witnesses.items():
            for threat, inside in self._within(found).items():
                broken[threat].append(found.example[inside | (threat == terms[name]["threat"])])
        broken["union"] += broken[norm] + broken["rt"]
        broken["composition"] += broken["union"]
        for threat, examples in broken.items():
            self.verdicts[f"robust_{threat}"] = without(self.verdicts["clean"], examples)

    def _note_details(self) -> None:
        """For each threat: the first break's stage, margin and class, or the highest margin."""
        budgets, correct = self.runner.threat, self.verdicts["clean"]
        parts = {"union": (budgets.norm, "rt"), "composition": budgets.threats}
        for threat in self.scope.searched:
            margin, predicted = (
                self.details[f"clean_{name}"].copy() for name in ("margin", "predicted")
            )
            names = np.where(correct, "", "clean").astype(object)
            for stage, within in self._inside.items():
                if budgets.key(stage.threat) in (threat, *parts.get(threat, ())):
                    standing = self.verdicts[f"robust_{threat}"]
                    margin[standing] = np.fmax(margin, np.minimum(stage.margin, -1e-9))[standing]
                first = [row for row in stage.found.example[within[threat]] if not names[row]]
                margin[first], predicted[first] = stage.margin[first], stage.predicted[first]
                names[first] = stage.record["name"]
            columns = {"margin": margin, "predicted": predicted, "stage": names.astype(str)}
            self.details |= {f"{threat}_{name}": values for name, values in columns.items()}
