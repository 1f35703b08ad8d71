"""Attacks at the transform where the prover's bound failed.

A network that was trained on bounds errs in patches of transforms too small for a search to meet.
The prover cannot pass over one, and so it points at them.
"""

import dataclasses

import numpy as np

from tf_crobust.attacks.engine.context import Context
from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.restarts import Restarts
from tf_crobust.threat import Threat


@dataclasses.dataclass(frozen=True)
class WarpAtFailedProof(PooledAttack):
    """Without noise the bound at one transform is exact, so the warp there is a break."""

    threat = "rt"

    def search_block(self, context: Context, examples: np.ndarray) -> None:
        tries = examples, context.starts(examples)
        context.claim(*tries, context.centres(*tries))


@dataclasses.dataclass(frozen=True)
class NoiseAtFailedProof(Restarts):
    """Few examples are left to it, so every round attacks them all."""

    shares: tuple[float, ...] = (1.0,) * 6
    starts: int = 18


AT_FAILED_PROOFS = {Threat.RT: WarpAtFailedProof(), Threat.COMPOSITION: NoiseAtFailedProof()}
