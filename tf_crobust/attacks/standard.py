"""`standard`: cheap attacks before costly ones, and none on an example whose verdict is known."""

from collections.abc import Collection

import numpy as np

from tf_crobust.attacks.engine.runner import Runner, Stage, survivors
from tf_crobust.attacks.restarts import JointRestarts, Restarts
from tf_crobust.attacks.rt_refined import RefinedRT
from tf_crobust.threat import Threat

STANDARD = (RefinedRT(half_pixels=True), Restarts(), JointRestarts())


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


def served_by(own: Threat, threats: Collection[Threat]) -> list[Threat]:
    """Those of `threats` that an attack within `own` is run for.

    The composition needs no attack by noise alone, as its own search starts from there too.
    """
    spared = Threat.COMPOSITION if own is Threat.NOISE else None
    return [threat for threat in threats if threat.contains(own) and threat is not spared]
