"""What follows a gradient attack when the model's own gradients may be of no use."""

from typing import Any

import numpy as np

from tf_crobust.attacks.pooled import PooledAttack
from tf_crobust.attacks.runner import Runner, Stage, survivors
from tf_crobust.attacks.square import Square


class GradientAttack(PooledAttack):
    """It runs again by a surrogate's gradients, and is followed by Square on a masked model."""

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
        if runner.pool.surrogate:
            standing, guided = survivors(examples, stages), runner.with_pool(guided=True)
            stages.append(guided.run(self, standing, around, *shared, name=f"transfer_{name}"))
        if runner.masked:
            label = "square" if around is None else f"square_after_{name}"
            stages += Square().stages(runner, survivors(examples, stages), around, name=label)
        return stages
