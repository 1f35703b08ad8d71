"""The paper's PGD: cross-entropy, steps of one size, no random start."""

import numpy as np

from tf_crobust.attacks.arena import Arena, Arrays
from tf_crobust.attacks.ascent import Step, ascend
from tf_crobust.attacks.candidates import Candidates
from tf_crobust.attacks.objectives import Loss, Objective


def pgd(
    arena: Arena,
    examples: np.ndarray,
    transforms: np.ndarray,
    steps: int = 40,
    step_size: float | None = None,
) -> None:
    """Adds noise around one transform of each example."""
    plan = [Step(step_size or arena.threat.epsilon / 30, Objective(Loss.CROSS_ENTROPY))] * steps
    arena.expect(len(examples) * (2 * steps + 1))

    def work(block: slice) -> Arrays:
        ascend(arena, Candidates.at(arena, examples[block], transforms[block]), plan)
        return {}

    arena.in_blocks(examples, work)
