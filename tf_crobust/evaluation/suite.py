"""The attacks that can be asked for by name, each as a list of stages. Shared stages run once."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from tf_crobust.attacks import aaa, apgd, grid, joint, pgd, rt_refined, square
from tf_crobust.attacks.arena import Arena
from tf_crobust.attacks.candidates import identity
from tf_crobust.evaluation.stages import Attack, Bench, Stage, survivors

# From examples to the transform of each that noise is added around.
Around = Callable[[np.ndarray], np.ndarray]


def unwarped(examples: np.ndarray) -> np.ndarray:
    return identity(len(examples))


@dataclasses.dataclass(frozen=True)
class Suite:
    """Attacks on `examples`, which the model gets right when they are clean."""

    bench: Bench
    examples: np.ndarray

    def unproved(self, threat: str) -> "Suite":
        """Without the examples that are proved against the threat, or against a wider one."""
        examples = self.examples
        for name in self.bench.proved.keys() & {threat, "composition"}:
            examples = examples[~self.bench.proved[name][examples]]
        return Suite(self.bench, examples)

    def named(self, attack: str) -> list[Stage]:
        noise, _, rest = attack.partition("_")
        if attack == "rt":
            return [self.grid()]
        if attack == "rt_refined":
            return self.rt_refined()
        if attack == "joint":
            warps = self.rt_refined()
            return warps + self.joint(survivors(self.examples, warps))
        if not rest:
            return self.noise(noise, self.examples)
        scan = self.grid()
        if rest == "union_rt":
            return [*self.noise(noise, self.examples), scan]
        if rest == "comp_rt_kl":
            return self.noise(attack, self.examples, lambda rows: scan.value.of(rows).farthest)
        standing = survivors(self.examples, [scan])
        return [scan, *self.noise(attack, standing, lambda rows: scan.value.of(rows).worst)]

    def noise(
        self,
        name: str,
        examples: np.ndarray,
        around: Around = unwarped,
        set_size: int | None = None,
    ) -> list[Stage]:
        """The l-infinity attack that `name` begins with."""
        config = self.bench.config
        family = name.partition("_")[0]
        families: dict[str, Callable[..., object]] = {
            "pgd": functools.partial(
                pgd.pgd, steps=config.pgd_steps, step_size=config.pgd_step_size
            ),
            "aaa": functools.partial(aaa.aaa, schedule=config.aaa_schedule, set_size=set_size),
            "apgd": apgd.apgd,
            "square": square.square,
        }

        def attack(arena: Arena, rows: np.ndarray) -> object:
            return families[family](arena, rows, around(rows))

        if family == "square":
            return [self.bench.run(name, examples, attack)]
        return self._by_gradients(name, examples, attack, around)

    def grid(self) -> Stage:
        """The paper's grid."""
        by_kl = any(name.endswith("_kl") for name in self.bench.config.attacks)
        points = self.bench.threat.grid()
        return self.bench.run(
            "grid", self.examples, lambda arena, rows: grid.scan(arena, rows, points, by_kl)
        )

    def rt_refined(self) -> list[Stage]:
        """The grid, the pure shifts that it lacks, and a search between its points."""
        scan, shifts = self.grid(), self.bench.threat.grid(angles=1)

        def upright(arena: Arena, rows: np.ndarray) -> grid.Survey:
            return scan.value.with_points_of(grid.scan(arena, rows, shifts))

        both = self.bench.run("shifts", survivors(self.examples, [scan]), upright)
        refined = self.bench.run(
            "rt_refined",
            survivors(self.examples, [scan, both]),
            lambda arena, rows: rt_refined.rt_refined(arena, both.value.of(rows)),
        )
        return [scan, both, refined]

    def joint(self, examples: np.ndarray, from_grey: bool = False) -> list[Stage]:
        """On examples that `rt_refined` left standing."""
        plan = joint.FROM_GREY if from_grey else joint.PLAN
        scan, both, refined = self.rt_refined()
        refined_examples = survivors(self.examples, [scan, both])

        def optimum(rows: np.ndarray) -> np.ndarray:
            return refined.value[np.searchsorted(refined_examples, rows)]

        def attack(arena: Arena, rows: np.ndarray) -> None:
            joint.joint(arena, both.value.of(rows), optimum(rows), plan)

        if from_grey:  # The run from random starts has had the help of any surrogate, and Square.
            return [self.bench.run("joint_from_grey", examples, attack)]
        return self._by_gradients("joint", examples, attack, optimum)

    def _by_gradients(
        self, name: str, examples: np.ndarray, attack: Attack, around: Around
    ) -> list[Stage]:
        """The attack; then again by a surrogate's gradients; then Square if ours are no use."""
        bench = self.bench
        stages = [bench.run(name, examples, attack)]
        if bench.guided:
            standing = survivors(examples, stages)
            stages.append(bench.run(f"transfer_{name}", standing, attack, bench.guided))
        if bench.masked:
            label = "square" if around is unwarped else f"square_after_{name}"
            stages += self.noise(label, survivors(examples, stages), around)
        return stages
