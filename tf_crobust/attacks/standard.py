"""`standard`: cheap attacks before dear ones, and none on an example whose verdict is known."""

from collections.abc import Collection

import numpy as np

from tf_crobust.attacks.restarts import JointRestarts, Restarts
from tf_crobust.attacks.rt_refined import RefinedRT
from tf_crobust.attacks.runner import Runner, Stage, survivors

STANDARD = (RefinedRT(half_pixels=True), Restarts(), JointRestarts())


def standard(runner: Runner, examples: np.ndarray, threats: Collection[str]) -> list[Stage]:
    """Its stages against these threats, on the examples that no proof covers."""
    runner = runner.with_pool(quick=True)
    stages: list[Stage] = []
    for attack in STANDARD:
        if served := served_by(attack.threat, threats, runner.threat.norm):
            # A threat that is asked for by itself needs a verdict on every example.
            is_asked_alone = served[0] not in ("union", "composition")
            standing = examples if is_asked_alone else survivors(examples, stages)
            # The composition's search starts from the warps of all that it is to attack.
            widest = "composition" if "composition" in served else attack.threat
            stages += attack.stages(runner, runner.unproved(standing, widest))
    return stages


def served_by(threat: str, threats: Collection[str], norm: str) -> list[str]:
    """Those of `threats` that an attack within `threat` is run for, narrowest first.

    The composition needs no attack by noise alone, as its own search starts from there too.
    """
    wider = {"linf": (norm, "union"), "rt": ("rt", "union", "composition")}
    return [name for name in wider.get(threat, (threat,)) if name in threats]
