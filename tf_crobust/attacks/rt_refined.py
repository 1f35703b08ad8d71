"""RT off the grid. With three dimensions, forward passes do as well as gradients would."""

import dataclasses

import numpy as np
import tensorflow as tf

from tf_crobust.attacks.context import Context
from tf_crobust.attacks.grid import Grid, Scan, scan
from tf_crobust.attacks.pool import Arrays
from tf_crobust.attacks.pooled import PooledAttack
from tf_crobust.attacks.runner import Runner, Stage, survivors
from tf_crobust.attacks.slots import Slots, Start, StepRule, Tensors

# Transforms kept per example, tries around each, and their reach as a share of the limits.
_HEATS = ((12, 4, 0.3), (5, 8, 0.2), (2, 15, 0.12), (2, 15, 0.06), (1, 15, 0.025), (1, 15, 0.01))
# The grid is finer in θ than in the shifts.
_REACH = (0.6, 1.0, 1.0)


@dataclasses.dataclass(frozen=True)
class RefinedRT(PooledAttack):
    """The grid, the pure shifts that it lacks, and a random search around the worst of them.

    Args:
        half_pixels: also try upright shifts by half a pixel, at which a warp blurs most.
    """

    half_pixels: bool = False
    name, threat = "rt_refined", "rt"

    def cost(self, effort: float) -> float:
        return sum(kept * (effort * tries + 1) for kept, tries, _ in _HEATS)

    def stages(self, runner: Runner, examples: np.ndarray) -> list[Stage]:
        """The last two stages' values are the scan, and the worst transform of every image."""
        stages = Grid().stages(runner, examples)
        for attack in (_Shifts(self.half_pixels), self):
            standing = survivors(examples, stages)
            stages.append(runner.run(attack, standing, stages[-1].value, separable=True))
        return stages

    def search(self, context: Context, examples: np.ndarray, scanned: Scan) -> np.ndarray:
        def work(block: slice) -> Arrays:
            starts = scanned.of(examples[block]).diverse(context.threat.limits, _HEATS[0][0])
            field = context.candidates(examples[block], starts, Start.CENTRE)
            for kept, tries, reach in _HEATS:
                field = field.best(kept)
                reaches = np.full((len(field), 3), reach * np.array(_REACH), np.float32)
                context.step(_Jitter(), field, context.scaled(tries) + 1, reach=reaches)
            return {"worst": field.best().transform}

        worst = np.zeros((len(context.labels), 3), np.float32)
        if context.threat.limits.any():
            worst[examples] = context.in_blocks(examples, work, _HEATS[0][0])["worst"]
        return worst


@dataclasses.dataclass(frozen=True)
class _Shifts(PooledAttack):
    half_pixels: bool
    name, threat = "shifts", "rt"

    def cost(self, effort: float) -> float:
        return 36 * (1 + self.half_pixels)

    def search(self, context: Context, examples: np.ndarray, scanned: Scan) -> Scan:
        shifts = context.threat.grid(angles=1)
        if self.half_pixels:
            shifts = np.vstack([shifts, context.threat.half_pixel_shifts()])
        return scanned.with_points_of(scan(context, examples, shifts))


@dataclasses.dataclass(frozen=True)
class _Jitter(StepRule):
    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        near = slots.best_transform + slots.uniform((3,)) * slots.reach * slots.limits
        transform = tf.clip_by_value(near, -slots.limits, slots.limits)
        return {"transform": transform, "point": slots.warped(transform)}
