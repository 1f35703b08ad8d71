"""Run the stages of attacks: each once, with a progress bar, and with its cost on record."""

import dataclasses
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_crobust.attacks.context import Context, Journal
from tf_crobust.attacks.pool import Pool
from tf_crobust.attacks.witnesses import Witnesses
from tf_crobust.config import AttackConfig
from tf_crobust.runtime.progress import progress_bar
from tf_crobust.threat import ThreatModel


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """One search on some examples.

    Args:
        threat: the threat that its points lie within.
        margin: as `Context.margin`, and `predicted` and `moved` likewise.
        value: what the search returned.
        record: what the results say of the stage.
    """

    examples: np.ndarray
    threat: str
    found: Witnesses
    margin: np.ndarray
    predicted: np.ndarray
    moved: np.ndarray
    value: Any
    record: dict[str, Any]


def survivors(examples: np.ndarray, stages: Sequence[Stage]) -> np.ndarray:
    """The examples that none of the stages broke."""
    for stage in stages:
        examples = np.setdiff1d(examples, stage.found.example)
    return examples


@dataclasses.dataclass
class Runner:
    """What all the stages on one set of images share.

    Args:
        first: the place of `images[0]` among all the examples of the evaluation.
        masked: whether the model's gradients are of so little use that other searches must follow.
        curve: the point of a curve that the stages are for, such as `epsilon_75`.
        proved: for each threat, the examples that attacks may pass over.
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
    curve: str | None = None
    proved: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    done: list[tuple[str, Stage]] = dataclasses.field(default_factory=list)

    def with_pool(self, **variant: Any) -> "Runner":
        """The runner on a variant of its pool; see `Pool.variant`."""
        return dataclasses.replace(self, pool=self.pool.variant(**variant))

    def unproved(self, examples: np.ndarray, threat: str) -> np.ndarray:
        """The examples that are not proved against the threat, or against a wider one."""
        for name in self.proved.keys() & {self.threat.key(threat), "composition"}:
            examples = examples[~self.proved[name][examples]]
        return examples

    def run(
        self,
        attack: Any,
        examples: np.ndarray,
        *shared: Any,
        name: str | None = None,
        separable: bool = False,
    ) -> Stage:
        """Calls `attack.search`, unless that stage has run at these budgets.

        Args:
            shared: what earlier stages found, for the search.
            separable: each example's outcome depends on no other's, so that a stage that ran on
                more examples serves as well.
        """
        name = name or attack.name
        if stage := self.finished(attack, examples, name, separable):
            return stage
        key = self._key(attack, name)
        self.done.append((key, self._run(attack, examples, shared, name, key)))
        return self.done[-1][1]

    def finished(
        self, attack: Any, examples: np.ndarray, name: str, separable: bool
    ) -> Stage | None:
        """The stage, if it has run."""
        for stage in (stage for key, stage in self.done if key == self._key(attack, name)):
            is_subset = np.isin(examples, stage.examples).all()
            if is_subset and (separable or len(examples) == len(stage.examples)):
                return stage
        return None

    def _key(self, attack: Any, name: str) -> str:
        return f"{name} {attack!r} {self.threat!r} {self.pool.quick}"

    def _run(self, attack: Any, examples: np.ndarray, shared: Any, name: str, key: str) -> Stage:
        passes, began = self.pool.passes, time.monotonic()
        before = passes.forward, passes.gradient
        threat = (
            dataclasses.replace(self.threat, epsilon=0) if attack.threat == "rt" else self.threat
        )
        scope = str(zlib.crc32(key.encode() + examples.tobytes()))
        data = self.images, self.labels, threat, self.config
        context = Context(self.pool, *data, name, self.first, scope, self.journal)
        cost = 1 + len(examples) * attack.cost(self.config.effort) * self.pool.draws
        shown = self.shown and len(examples) > 0
        with progress_bar(shown, desc=f"{name} on {len(examples)}", total=cost, leave=False) as bar:

            def advance(cost: int) -> None:
                bar.total = max(bar.total or 0, bar.n + cost)
                bar.update(cost)

            passes.on_cost = advance
            value = attack.search(context, examples, *shared) if len(examples) else None
        found = context.witnesses()
        record = {
            "name": name,
            "attacked": len(examples),
            "broken": len(found.example),
            "forward": passes.forward - before[0],
            "gradient": passes.gradient - before[1],
            "seconds": round(time.monotonic() - began, 2),
        }
        optional = {"curve": self.curve, "schedule": getattr(value, "schedule", None)}
        record |= {entry: text for entry, text in optional.items() if text}
        # Noise around a warp is a composition, whatever attack adds it.
        is_warped = attack.threat == "linf" and any(s is not None for s in shared[:1])
        within = "composition" if is_warped else attack.threat
        seen = context.margin, context.predicted, context.moved
        return Stage(examples, within, found, *seen, value, record)
