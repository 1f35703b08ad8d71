"""The paper's PGD."""

import dataclasses

import numpy as np

from tf_crobust.attacks.ascent import Loss, ascend
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.fallbacks import GradientAttack
from tf_crobust.errors import check_range


@dataclasses.dataclass(frozen=True)
class PGD(GradientAttack):
    """Projected gradient descent on cross-entropy, with steps of one size and no random start.

    Args:
        step_size: by default ε/30, or ε/10 in the ℓ2 norm, whose steps also turn. Fewer than 40
            steps are longer, so that they go as far.
    """

    steps: int = 40
    step_size: float | None = None
    threat = "linf"

    def __post_init__(self) -> None:
        check_range("steps", self.steps, 1)
        check_range("step_size", self.step_size, 1e-9)

    def cost(self, effort: float) -> float:
        return 2 * (self.steps + 1)

    def search_block(self, stage: Stage, examples: np.ndarray) -> None:
        threat = stage.threat
        usual = threat.noise.pgd_step * max(1, PGD.steps / self.steps)
        size = self.step_size / (threat.epsilon or 1) if self.step_size else usual
        start = stage.candidates(examples, stage.starts(examples), Start.CENTRE)
        ascend(stage, start, self.steps, size, size, Loss.CROSS_ENTROPY)
