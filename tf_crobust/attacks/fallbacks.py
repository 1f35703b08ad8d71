"""What follows a gradient attack when the model's own gradients may be of no use."""

import dataclasses
from typing import Any

import numpy as np

from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, survivors
from tf_crobust.attacks.engine.stage import Stage, Unsearched
from tf_crobust.attacks.fitted import fit_network
from tf_crobust.attacks.square import Square
from tf_crobust.models.protocol import Guide
from tf_crobust.threat import Threat


class GradientAttack(PooledAttack):
    """It runs again by each guide's gradients, and is followed up where it had none to go by."""

    def stages(
        self, runner: Runner, examples: np.ndarray, name: str | None = None, **given: Any
    ) -> list[Stage]:
        name = name or self.name

        def guided_by(guide: Guide, examples: np.ndarray) -> Stage:
            guided = runner.with_pool(guide=guide)
            return guided.run(self, examples, f"{guide.name}_{name}", **given)

        stages = [own := runner.run(self, examples, name, **given)]
        for guide in runner.pool.guides:
            stages.append(guided_by(guide, survivors(examples, stages)))
        standing = survivors(examples, stages)
        blind = standing if runner.masked else standing[~(own.moved & own.has_gradient)[standing]]
        if not len(blind) or not runner.threat.epsilon:
            return stages
        is_guided = np.any([stage.has_gradient for stage in stages], axis=0)
        if not runner.fitted:
            fitting = runner.search("fitting", Threat.COMPOSITION, examples, fit_network)
            runner.fitted.append(fitting.outcome)
        stages.append(fitted := guided_by(runner.fitted[0], blind))
        around = None if runner.around is None else fitted.transform
        runner, blind = dataclasses.replace(runner, around=around), survivors(blind, stages)
        square = runner.run(Square(), blind, f"square_after_{name}")
        square.record["by_square"] = square.record["broken"]
        # Without a gradient these searches fall points short of the truth, so only a surrogate
        # stands in for one, and only where the model's scores tell its tries apart.
        is_searched = own.has_gradient | (is_guided & square.moved)
        square.unsearched[blind] = np.where(is_searched[blind], 0, Unsearched.NO_GRADIENT)
        return [*stages, square]
