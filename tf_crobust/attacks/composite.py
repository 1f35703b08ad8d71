"""The paper's ways to combine an attack by noise with its grid of warps."""

import dataclasses
from typing import Any

import numpy as np

from tf_crobust.attacks.engine.pooled import PooledAttack
from tf_crobust.attacks.engine.runner import Runner, survivors
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.grid import Grid


@dataclasses.dataclass(frozen=True)
class Union(PooledAttack):
    """An attack by noise, and the grid, each on its own: `Union(PGD())` is `pgd_union_rt`."""

    noise: Any
    threat = "union"

    @property
    def name(self) -> str:  # type: ignore[override]
        """After its attack by noise."""
        return f"{self.noise.name}_union_rt"

    def cost(self, effort: float) -> float:
        return self.noise.cost(effort) + Grid().cost(effort)

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        return self.noise.stages(runner, examples) + Grid().stages(runner, examples)


@dataclasses.dataclass(frozen=True)
class AroundWorstWarp(PooledAttack):
    """An attack by noise around one point of the grid: `AroundWorstWarp(PGD())` is `pgd_comp_rt`.

    Args:
        by_kl: take the point where the prediction moves most, as the paper's authors do, and not
            the one of worst margin.
    """

    noise: Any
    by_kl: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        """After its attack by noise."""
        return f"{self.noise.name}_comp_rt" + "_kl" * self.by_kl

    def cost(self, effort: float) -> float:
        return Union(self.noise).cost(effort)

    def stages(self, runner: Runner, examples: np.ndarray, name: str | None = None) -> list[Stage]:
        [grid] = Grid(by_kl=self.by_kl).stages(runner, examples)
        around = runner.threat.space.identity(len(runner.labels))
        if scan := grid.outcome:
            around[grid.examples] = scan.farthest if self.by_kl else scan.worst
        # The authors' rule looks at no other point of the grid, so those breaks do not count.
        stages = [] if self.by_kl else [grid]
        runner = dataclasses.replace(runner, around=around)
        return stages + self.noise.stages(runner, survivors(examples, stages), name or self.name)
