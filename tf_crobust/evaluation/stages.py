"""Run one attack on some examples: once, with a progress bar, and with its cost on record."""

import dataclasses
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.arena import Arena, Memory
from tf_crobust.attacks.engine import Engine
from tf_crobust.attacks.witnesses import Witnesses
from tf_crobust.config import AttackConfig
from tf_crobust.progress import progress_bar
from tf_crobust.threat import ThreatModel

Attack = Callable[[Arena, np.ndarray], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """`value` is what the attack returned, and `record` what `results.json` says of the stage."""

    found: Witnesses
    value: Any
    record: dict[str, Any]


def survivors(examples: np.ndarray, stages: Sequence[Stage]) -> np.ndarray:
    for stage in stages:
        examples = np.setdiff1d(examples, stage.found.example)
    return examples


@dataclasses.dataclass
class Bench:
    """What all stages share.

    Args:
        guided: an engine that takes its gradients from a surrogate.
        masked: whether the model's gradients are of so little use that Square must follow them.
        curve: the point of a curve that the stages are for, such as `epsilon_75`.
        proved: for each threat, the examples that attacks may pass over.
    """

    engine: Engine
    images: np.ndarray
    labels: np.ndarray
    threat: ThreatModel
    config: AttackConfig
    guided: Engine | None = None
    memory: Memory | None = None
    shown: bool = True
    masked: bool = False
    done: dict[tuple[str, str], Stage] = dataclasses.field(default_factory=dict)
    curve: str | None = None
    proved: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def run(
        self, name: str, examples: np.ndarray, attack: Attack, engine: Engine | None = None
    ) -> Stage:
        """A stage that has run on these examples at these budgets is not run again."""
        scope = f"{zlib.crc32(examples.tobytes())} {dataclasses.astuple(self.threat)}"
        if (name, scope) not in self.done:
            self.done[name, scope] = self._run(name, scope, examples, attack, engine or self.engine)
        return self.done[name, scope]

    def _run(
        self, name: str, scope: str, examples: np.ndarray, attack: Attack, engine: Engine
    ) -> Stage:
        passes, config, began = engine.passes, self.config, time.monotonic()
        before = passes.forward, passes.gradient
        label = f"{name} on {len(examples)}"
        with progress_bar(
            self.shown and len(examples) > 0, desc=label, total=1, leave=False
        ) as bar:

            def expect(cost: float) -> None:
                bar.total = bar.n + 1 + cost * engine.draws

            def advance(cost: int) -> None:
                bar.total = max(bar.total or 0, bar.n + cost)
                bar.update(cost)

            data = self.images, self.labels, self.threat
            arena = Arena(
                engine, *data, name, config.seed, config.effort, scope, self.memory, expect
            )
            passes.on_cost = advance
            value = attack(arena, examples) if len(examples) else None
        found = arena.witnesses()
        record = {
            "name": name,
            "attacked": len(examples),
            "broken": len(found.example),
            "forward": passes.forward - before[0],
            "gradient": passes.gradient - before[1],
            "seconds": round(time.monotonic() - began, 2),
        }
        if self.curve:
            record["curve"] = self.curve
        if schedule := getattr(value, "schedule", None):
            record["schedule"] = schedule
        return Stage(found, value, record)
