"""What follows a gradient attack when the model's own gradients may be of no use."""

import dataclasses

import numpy as np

from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, Stage, survivors
from tf_crobust.attacks.fitted import fit_network
from tf_crobust.attacks.rays import RayS
from tf_crobust.attacks.square import Square
from tf_crobust.models.protocol import Guide


class GradientAttack(PooledAttack):
    """It runs again by each guide's gradients, and is followed up where it had none to go by."""

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        """`name` is that of the stages, if the attack is part of another."""
        name = name or self.name

        def guided_by(guide: Guide, examples: np.ndarray) -> Stage:
            return runner.with_pool(guide=guide).run(self, examples, f"{guide.name}_{name}")

        stages = [runner.run(self, examples, name)]
        for guide in runner.pool.guides:
            stages.append(guided_by(guide, survivors(examples, stages)))
        standing = survivors(examples, stages)
        is_stuck = ~np.any([stage.seen.moved for stage in stages], axis=0)
        blind = standing if runner.masked else standing[is_stuck[standing]]
        if not len(blind) or not runner.threat.epsilon:
            return stages
        if not runner.fitted:
            runner.fitted.append(runner.survey("fitting", np.arange(len(is_stuck)), fit_network))
        stages.append(fitted := guided_by(runner.fitted[0], blind))
        around = None if runner.leads.around is None else fitted.seen.transform
        runner = runner.following(dataclasses.replace(fitted.leads, around=around))
        label = "square" if around is None else f"square_after_{name}"
        stages.append(runner.run(Square(), survivors(blind, stages), label))
        rays = RayS(is_stuck, moves=self.threat == "composition")
        return [*stages, runner.run(rays, survivors(blind, stages), f"decisions_after_{name}")]
