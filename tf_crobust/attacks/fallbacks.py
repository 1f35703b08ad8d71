"""What follows a gradient attack when the model's own gradients may be of no use."""

from typing import Any

import numpy as np

from tf_crobust.attacks.candidates import Candidates
from tf_crobust.attacks.fitted import Fitting
from tf_crobust.attacks.pooled import PooledAttack
from tf_crobust.attacks.rays import RayS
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
        standing = survivors(examples, stages)
        stuck = standing[~np.any([stage.moved[standing] for stage in stages], axis=0)]
        blind = standing if runner.masked else stuck
        if not len(blind) or not runner.threat.epsilon:
            return stages
        guide = runner.run(Fitting(), np.arange(len(runner.labels))).value
        guided = runner.with_pool(guide=guide)
        stages.append(guided.run(self, blind, around, *shared, name=f"{guide.name}_{name}"))
        best = self.best_points(stages[-1])
        if best is not None and around is not None:
            around = around.copy()
            around[best.example] = best.transform
        label = "square" if around is None else f"square_after_{name}"
        stages.append(runner.run(Square(), survivors(blind, stages), around, name=label))
        rays, label = RayS(moves=self.threat == "composition"), f"decisions_after_{name}"
        return [
            *stages,
            runner.run(rays, survivors(blind, stages), around, best, stuck, name=label),
        ]

    def best_points(self, stage: Stage) -> Candidates | None:
        """Each survivor's best point, if the attack keeps it."""
        return None
