"""`standard` as it was in version 3 of the attacks, for comparing with figures from then."""

import math
from collections.abc import Collection

import numpy as np

from tf_crobust.attacks.aaa import AAA
from tf_crobust.attacks.apgd import APGD
from tf_crobust.attacks.candidates import highest
from tf_crobust.attacks.joint import Joint
from tf_crobust.attacks.rt_refined import RefinedRT
from tf_crobust.attacks.runner import Runner, Stage, survivors
from tf_crobust.attacks.square import Square

_FROM_GREY = Joint(sizes=(0.5, 0.1), finish=(0, 0), from_grey=True)
# The dear attacks take this share of the survivors at a time, nearest the boundary first. They
# go on to the next share as long as they break enough of the last.
_SHARE, _FEWEST, _WORTHWHILE = 0.05, 8, 0.2


def standard_v3(runner: Runner, examples: np.ndarray, threats: Collection[str]) -> list[Stage]:
    """Its stages against these threats, on the examples that no proof covers."""
    norm, noisy = runner.threat.norm, runner.unproved(examples, "linf")
    examples = runner.unproved(examples, "composition" if "composition" in threats else "rt")
    stages = RefinedRT().stages(runner, examples) if set(threats) - {norm} else []
    if norm in threats:
        stages += _noise(runner, noisy, None)
    elif "union" in threats:
        stages += _noise(runner, standing := survivors(noisy, stages), len(standing))
    if "composition" in threats:
        for attack in (Joint(), _FROM_GREY):
            stages += attack.stages(runner, survivors(examples, stages))
        if not {norm, "union"} & set(threats):
            stages += _noise(runner, standing := survivors(noisy, stages), len(standing))
    return stages


def _noise(runner: Runner, examples: np.ndarray, set_size: int | None) -> list[Stage]:
    stages = AAA(runner.config.aaa_schedule, set_size).stages(runner, examples)
    stages += Square(200).stages(runner, survivors(examples, stages), name="square_brief")
    margin, waiting = np.maximum(stages[0].margin, stages[-1].margin), survivors(examples, stages)
    count = max(_FEWEST, math.ceil(_SHARE * runner.config.effort * len(waiting)))
    while len(waiting):
        nearest = waiting[highest(margin[waiting], count)]
        waiting = np.setdiff1d(waiting, nearest)
        stages += APGD().stages(runner, nearest)
        if not runner.masked:  # Else it has just run.
            stages += Square().stages(runner, survivors(nearest, stages))
        if len(survivors(nearest, stages)) > (1 - _WORTHWHILE) * len(nearest):
            break
    return stages
