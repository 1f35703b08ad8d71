"""Run the stages of attacks: each once, with a progress bar, and with its cost on record."""

import dataclasses
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.engine.pool import Pool
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.engine.strongest import Strongest
from tf_crobust.config import AttackConfig
from tf_crobust.models.protocol import Guide
from tf_crobust.runtime.progress import progress_bar
from tf_crobust.store.journal import Journal
from tf_crobust.threat import Threat, ThreatModel


def survivors(examples: np.ndarray, stages: Sequence[Stage]) -> np.ndarray:
    """The examples that none of the stages broke."""
    for stage in stages:
        examples = examples[~stage.broken[examples]]
    return examples


@dataclasses.dataclass
class Runner:
    """What all the stages on one set of images share. `Stage` describes the fields that it takes.

    Args:
        masked: whether the model's gradients are of so little use that other searches must follow.
        proved: for each threat, the examples that attacks may pass over.
        fitted: the network that was fitted to the model, once an attack has needed one.
        done: every stage so far, with what it is known again by.
    """

    pool: Pool
    images: np.ndarray
    labels: np.ndarray
    threat: ThreatModel
    config: AttackConfig
    first: int = 0
    journal: Journal | None = None
    shown: bool = True
    masked: bool = False
    around: np.ndarray | None = None
    shares: np.ndarray | None = None
    strongest: Strongest | None = None
    fill: float = 1.0
    proved: dict[Threat, np.ndarray] = dataclasses.field(default_factory=dict)
    fitted: list[Guide] = dataclasses.field(default_factory=list)
    done: dict[Stage, Any] = dataclasses.field(default_factory=dict)

    def with_pool(self, quick: bool | None = None, guide: Guide | None = None) -> "Runner":
        """The runner on a variant of its pool; see `Pool.variant`."""
        return dataclasses.replace(self, pool=self.pool.variant(quick, guide))

    def unproved(self, examples: np.ndarray, threat: Threat) -> np.ndarray:
        """The examples that are not proved against the threat, or against a wider one."""
        for wider in (wider for wider in self.proved if wider.contains(threat)):
            examples = examples[~self.proved[wider][examples]]
        return examples

    def run(
        self, attack: Any, examples: np.ndarray, name: str | None = None, **given: Any
    ) -> Stage:
        """Calls a `PooledAttack`'s `search`, unless that stage has run.

        Args:
            **given: further arguments of `search`, such as what an earlier stage found.
        """
        name, threat = name or attack.name, Threat.named(attack.threat)
        if stage := self.finished(attack, examples, name):
            return stage
        if threat is Threat.NOISE and self.around is not None:
            threat = Threat.COMPOSITION
        cost = attack.cost(self.config.effort)
        stage = self.search(name, threat, examples, lambda *at: attack.search(*at, **given), cost)
        self.done[stage] = self._key(attack, name)
        return stage

    def finished(self, attack: Any, examples: np.ndarray, name: str | None = None) -> Stage | None:
        """The attack's stage on these examples, if it has run."""
        for stage in (stage for stage, key in self.done.items() if key == self._key(attack, name)):
            is_subset = np.isin(examples, stage.examples).all()
            if is_subset and (attack.is_separable or len(examples) == len(stage.examples)):
                return stage
        return None

    def search(
        self,
        name: str,
        within: Threat,
        examples: np.ndarray,
        search: Callable[[Stage, np.ndarray], Any],
        cost: float = 1,
    ) -> Stage:
        """Runs any function as a stage. `cost` is about how many passes it takes for an example."""
        passes, began, before = self.pool.passes, time.monotonic(), self.pool.passes.counts()
        threat = dataclasses.replace(self.threat, epsilon=0) if within is Threat.RT else self.threat
        shares = b"" if self.shares is None else self.shares.tobytes()
        scope = f"{len(self.done)} {self.config.seed} {zlib.crc32(shares + examples.tobytes())}"
        data = self.pool, self.images, self.labels, threat, self.config, name, self.first
        starts = within, self.around, self.shares, self.strongest, self.fill
        stage = Stage(*data, self.journal, f"{scope} {self.pool.quick}", *starts)
        total, shown = 1 + len(examples) * cost * self.pool.draws, self.shown and len(examples) > 0
        with progress_bar(
            shown, desc=f"{name} on {len(examples)}", total=total, leave=False
        ) as bar:

            def advance(cost: int) -> None:
                bar.total = max(bar.total or 0, bar.n + cost)
                bar.update(cost)

            passes.on_cost, stage.examples = advance, examples
            stage.outcome = search(stage, examples) if len(examples) else None
        forward, gradient, _ = (passes.counts() - before).tolist()
        stage.record |= {
            "attacked": len(examples),
            "broken": int(stage.broken.sum()),
            "forward": forward,
            "gradient": gradient,
            "seconds": round(stage.record["seconds"] + time.monotonic() - began, 2),
        }
        self.done[stage] = None
        return stage

    def _key(self, attack: Any, name: str | None) -> tuple[Any, ...]:
        return None if attack.is_separable else name, attack, self.pool.quick
