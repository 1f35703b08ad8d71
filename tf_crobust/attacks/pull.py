"""Noise that pulls an image's centre of mass, and with it the window of a model that centres it."""

import dataclasses

import numpy as np

from tf_crobust.attacks import square
from tf_crobust.attacks.ascent import ascend
from tf_crobust.attacks.engine.candidates import Candidates, join
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.grid import random_transforms

# So many tries come first. Each further round has so many near each of the best few.
_TRIES, _ROUNDS, _KEPT, _NEIGHBOURS = 96, 4, 6, 16
# How far a neighbour lies, as a share of the limits. Every third one pulls another way.
_NEARBY, _NEW_DIRECTION = 0.3, 3
# The last ascents take small steps on the noise, which keep most of its pull.
_STEPS, _NOISE_STEP, _MOVE = 7, 0.1, 0.3


@dataclasses.dataclass(frozen=True)
class Pull(PooledAttack):
    """Lightens one side of a warped image and darkens the other, in many random directions.

    A window that moves by whole pixels has no gradient for that move, so no ascent looks for it.
    """

    def cost(self, effort: float) -> float:
        return 2 * _TRIES * effort

    def block_size(self, stage: Stage) -> int:
        return stage.block_size(max(stage.scaled(_TRIES), _KEPT * _NEIGHBOURS))

    def search_block(self, stage: Stage, examples: np.ndarray) -> None:
        transforms = random_transforms(stage, examples, stage.scaled(_TRIES))
        field = _tried(stage, stage.candidates(examples, transforms, Start.PULLED))
        typical = np.median(field.margin.reshape(len(examples), -1), axis=1)
        for number in range(stage.scaled(_ROUNDS)):
            # An example goes on if it would break at twice its best try's lead over a typical one.
            is_open = 2 * stage.margin[examples] - typical >= 0
            best = stage.standing(field.take(np.isin(field.example, examples[is_open]))).best(_KEPT)
            field = join(best, _tried(stage, _neighbours(stage, best, number)))
        ascend(stage, stage.standing(field).best(_KEPT), _STEPS, _NOISE_STEP, move=_MOVE)


def _neighbours(stage: Stage, best: Candidates, number: int) -> Candidates:
    shape = _NEIGHBOURS, len(stage.space.names)
    moves = _NEARBY * stage.space.radius * stage.uniform(best.example, shape, number)
    transforms = stage.space.clip(best.transform[:, None] + moves)
    field = stage.candidates(best.example, transforms, Start.PULLED, number)
    is_turned = np.arange(len(field)) % _NEW_DIRECTION == 0
    field.seed = best.seed.repeat(_NEIGHBOURS) + field.seed * is_turned
    return field


def _tried(stage: Stage, field: Candidates) -> Candidates:
    """The rows with their margins, and with the seeds that chose their directions."""
    seeds = field.seed.copy()
    square.try_starts(stage, field)
    return dataclasses.replace(field, seed=seeds)
