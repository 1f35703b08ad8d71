"""`standard`: cheap attacks before dear ones, and none on an example whose verdict is known."""

import math
from collections.abc import Collection

import numpy as np

from tf_crobust.attacks import square
from tf_crobust.attacks.arena import Arena
from tf_crobust.attacks.candidates import highest
from tf_crobust.evaluation.stages import Stage, survivors
from tf_crobust.evaluation.suite import Suite, unwarped

_BRIEF_QUERIES = 200
# The dear attacks take this share of the survivors at a time, nearest the boundary first. They
# go on to the next share as long as they break enough of the last.
_SHARE, _FEWEST, _WORTHWHILE = 0.05, 8, 0.2


def standard(suite: Suite, threats: Collection[str]) -> list[Stage]:
    """Its stages against these threats, on the examples that no proof covers."""
    everyone, suite = suite, suite.unproved("composition" if "composition" in threats else "rt")
    examples, noisy = suite.examples, everyone.unproved("linf").examples
    stages = suite.rt_refined() if set(threats) - {"linf"} else []
    if "linf" in threats:
        stages = stages + _linf(everyone, noisy)
    elif "union" in threats:
        stages = stages + _linf(everyone, survivors(noisy, stages))
    if "composition" in threats:
        stages = stages + suite.joint(survivors(examples, stages))
        stages = stages + suite.joint(survivors(examples, stages), from_grey=True)
        if not {"linf", "union"} & set(threats):
            stages = stages + _linf(everyone, survivors(noisy, stages))
    return stages


def _linf(suite: Suite, examples: np.ndarray) -> list[Stage]:
    if not len(examples):
        return []
    whole = len(examples) == len(suite.unproved("linf").examples)
    stages = suite.noise("aaa", examples, set_size=None if whole else len(examples))
    margin = np.full(len(suite.bench.labels), -np.inf)
    margin[examples] = stages[0].value.margin

    def brief(arena: Arena, rows: np.ndarray) -> None:
        best = square.square(arena, rows, unwarped(rows), arena.scaled(_BRIEF_QUERIES))
        margin[best.example] = np.maximum(margin[best.example], best.margin)

    stages.append(suite.bench.run("square_brief", survivors(examples, stages), brief))
    waiting = survivors(examples, stages)
    count = max(_FEWEST, math.ceil(_SHARE * suite.bench.config.effort * len(waiting)))
    while len(waiting):
        nearest = waiting[highest(margin[waiting], count)]
        waiting = np.setdiff1d(waiting, nearest)
        stages += suite.noise("apgd", nearest)
        if not suite.bench.masked:  # Else it has just run.
            stages += suite.noise("square", survivors(nearest, stages))
        if len(survivors(nearest, stages)) > (1 - _WORTHWHILE) * len(nearest):
            break
    return stages
