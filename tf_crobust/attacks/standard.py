"""`standard`: cheap attacks before costly ones, and none on an example whose verdict is known."""

import dataclasses
from collections.abc import Collection

import numpy as np

from tf_crobust.attacks.audit import Searches, audited
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, survivors
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.pull import Pull
from tf_crobust.attacks.race import JointRace, Race
from tf_crobust.attacks.restarts import JointRestarts, Restarts
from tf_crobust.attacks.rt_refined import BRIEF_RT, FINER_RT, FULL_RT, needs_full_rt
from tf_crobust.threat import Threat, ThreatModel

_RT = Searches(BRIEF_RT, FINER_RT, FINER_RT, FULL_RT)
# An audit is the long search's first rounds, which are all that most examples get of it. Its last
# rounds narrow down to the nearest examples, which under noise alone the few within reach are.
_NOISE = Searches(Race(), Restarts((1.0, 0.5)), Restarts((1.0, 1.0, 0.5, 0.5)), Restarts())
_JOINT = Searches(JointRace(), JointRestarts((1.0,)), JointRestarts(), JointRestarts())


@dataclasses.dataclass(frozen=True)
class AuditedRT(PooledAttack):
    """A coarse scan with a short search between its points, and `RefinedRT` where that is close."""

    threat = "rt"

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        if needs_full_rt(runner):
            return FULL_RT.stages(runner, examples)
        return audited(runner, examples, _RT)


@dataclasses.dataclass(frozen=True)
class AuditedNoise(PooledAttack):
    """A race towards each likely wrong class, and `Restarts` where that is close."""

    threat = "linf"

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        return audited(runner, examples, _NOISE) if runner.threat.epsilon else []


@dataclasses.dataclass(frozen=True)
class AuditedJoint(PooledAttack):
    """A race of transforms and noise together, and `JointRestarts` where that is close.

    The worst transform alone is seldom the one that noise does most with. `Pull` comes last.
    """

    name = "joint"

    def cost(self, effort: float) -> float:
        return _JOINT.for_all.cost(effort)

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        if not runner.threat.epsilon:
            return AuditedRT().stages(runner, examples)
        stages = audited(runner, examples, _JOINT)
        return [*stages, runner.run(Pull(), survivors(examples, stages))]


Joint = AuditedJoint
STANDARD = (AuditedRT(), AuditedNoise(), AuditedJoint())


def standard(runner: Runner, examples: np.ndarray, threats: Collection[Threat]) -> list[Stage]:
    """Its stages against these threats, on the examples that no proof covers."""
    runner = runner.with_pool(quick=True)
    stages: list[Stage] = []
    for attack in STANDARD:
        own = Threat(attack.threat)
        if served := served_by(own, threats):
            # A part of the union that is asked for by itself needs a verdict on every example.
            is_asked_alone = own in threats and own in Threat.UNION.parts
            standing = examples if is_asked_alone else survivors(examples, stages)
            # The composition starts from the RT scan, so scan every example that it will attack.
            widest = Threat.COMPOSITION if Threat.COMPOSITION in served else own
            stages += attack.stages(runner, runner.unproved(standing, widest))
    return stages


def cost_of_standard(
    threats: Collection[Threat], effort: float, threat: ThreatModel, image_shape: tuple[int, ...]
) -> float:
    """About how many passes an example costs if it stands."""
    parts = {Threat.RT: _RT, Threat.NOISE: _NOISE, Threat.COMPOSITION: _JOINT}
    return sum(
        parts[own].cost(effort, threat, image_shape) for own in parts if served_by(own, threats)
    )


def served_by(own: Threat, threats: Collection[Threat]) -> list[Threat]:
    """Those of `threats` that an attack within `own` is run for.

    The composition needs no attack by noise alone, as its own search starts from there too.
    """
    spared = Threat.COMPOSITION if own is Threat.NOISE else None
    return [threat for threat in threats if threat.contains(own) and threat is not spared]
