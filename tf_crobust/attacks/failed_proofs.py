"""Attacks at the transform where the prover's bound failed.

A network that was trained on bounds errs in patches of transforms too small for a search to meet.
The prover cannot pass over one, and so it points at them.
"""

import dataclasses

import numpy as np

from tf_crobust.attacks.context import Context
from tf_crobust.attacks.pool import Arrays
from tf_crobust.attacks.pooled import PooledAttack
from tf_crobust.attacks.restarts import Restarts


@dataclasses.dataclass(frozen=True)
class WarpAtFailedProof(PooledAttack):
    """Without noise the bound at one transform is exact, so the warp there is a break."""

    threat = "rt"

    def search(self, context: Context, examples: np.ndarray, transforms: np.ndarray) -> None:
        def work(block: slice) -> Arrays:
            tries = examples[block], transforms[examples[block]]
            context.claim(*tries, context.centres(*tries))
            return {}

        context.in_blocks(examples, work)


@dataclasses.dataclass(frozen=True)
class NoiseAtFailedProof(Restarts):
    """Few examples are left to it, so every round attacks them all."""

    shares: tuple[float, ...] = (1.0,) * 6
    starts: int = 18


AT_FAILED_PROOFS = {"rt": WarpAtFailedProof(), "composition": NoiseAtFailedProof()}
