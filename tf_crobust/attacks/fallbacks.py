"""What follows a gradient attack when the model's own gradients may be of no use."""

from typing import Any

import numpy as np

from tf_crobust.attacks.candidates import Candidates
from tf_crobust.attacks.fitted import Fitting
from tf_crobust.attacks.pooled import PooledAttack
from tf_crobust.attacks.runner import Runner, Stage, survivors
from tf_crobust.attacks.square import Square


class GradientAttack(PooledAttack):
    """It runs again by each guide's gradients, and is followed up where it had none to go by."""

    def stages(
        self,
        runner: Runner,
        examples: np.ndarray,
        around: np.ndarray | None = None,
        *shared: Any,
        name: str | None = None,
    ) -> list[Stage]:
        """`around` has a transform for each of the runner's images, to add noise around."""
        name = name or self.name
        stages = [runner.run(self, examples, around, *shared, name=name)]
        for guide in runner.pool.guides:
            standing, guided = survivors(examples, stages), runner.with_pool(guide=guide)
            stages.append(guided.run(self, standing, around, *shared, name=f"{guide.name}_{name}"))
        blind = survivors(examples, stages)
        blind = blind if runner.masked else blind[~stages[0].moved[blind]]
        if not len(blind) or not runner.threat.epsilon:
            return stages
        guide = runner.run(Fitting(), np.arange(len(runner.labels))).value
        guided = runner.with_pool(guide=guide)
        stages.append(guided.run(self, blind, around, *shared, name=f"{guide.name}_{name}"))
        best = self.best_points(stages[-1])
        if best is not None and around is not None:
            around = around.copy()
            around[best.example] = best.transform
        standing = survivors(blind, stages)
        return stages + Square().stages(runner, standing, around, name, self.threat, best)

    def best_points(self, stage: Stage) -> Candidates | None:
        """Each survivor's best point, if the attack keeps it."""
        return None
