"""Run the stages of attacks: each once, with a progress bar, and with its cost on record."""

import contextlib
import dataclasses
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from tf_crobust.attacks.engine.candidates import Candidates
from tf_crobust.attacks.engine.context import Context, Journal, Seen
from tf_crobust.attacks.engine.leads import Leads
from tf_crobust.attacks.engine.pool import Pool
from tf_crobust.attacks.engine.strongest import Strongest
from tf_crobust.config import AttackConfig
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.models.protocol import Guide
from tf_crobust.runtime.progress import progress_bar
from tf_crobust.threat import Threat, ThreatModel

_Value = TypeVar("_Value")


class Search(Protocol):
    """What a runner needs of an attack; see `PooledAttack`."""

    name: str

    @property
    def threat(self) -> str:
        """The threat that it stays within."""

    def cost(self, effort: float) -> float:
        """About how many passes an example costs."""

    def search(self, context: Context, examples: np.ndarray) -> Candidates | None:
        """One stage's work."""


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """One search on some examples.

    Args:
        threat: the threat that its points lie within.
        record: what the results say of the stage.
    """

    examples: np.ndarray
    threat: Threat
    found: Witnesses
    seen: Seen
    leads: Leads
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
        shares: as for a `Context`, and so is `strongest`.
        leads: what its stages start from.
        proved: for each threat, the examples that attacks may pass over.
        fitted: the network that was fitted to the model, once an attack has needed one.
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
    shares: np.ndarray | None = None
    strongest: Strongest | None = None
    leads: Leads = dataclasses.field(default_factory=Leads)
    proved: dict[Threat, np.ndarray] = dataclasses.field(default_factory=dict)
    fitted: list[Guide] = dataclasses.field(default_factory=list)
    done: list[tuple[str, Stage]] = dataclasses.field(default_factory=list)

    def with_pool(self, quick: bool | None = None, guide: Guide | None = None) -> "Runner":
        """The runner on a variant of its pool; see `Pool.variant`."""
        return dataclasses.replace(self, pool=self.pool.variant(quick, guide))

    def following(self, leads: Leads) -> "Runner":
        """The runner with stages that start from these leads."""
        return dataclasses.replace(self, leads=leads)

    def unproved(self, examples: np.ndarray, threat: Threat) -> np.ndarray:
        """The examples that are not proved against the threat, or against a wider one."""
        for wider in (wider for wider in self.proved if wider.contains(threat)):
            examples = examples[~self.proved[wider][examples]]
        return examples

    def run(
        self, attack: Search, examples: np.ndarray, name: str | None = None, separable: bool = False
    ) -> Stage:
        """Calls `attack.search`, unless that stage has run at these budgets.

        Args:
            separable: each example's outcome depends on no other's, so that a stage that ran on
                more examples serves as well.
        """
        name, threat = name or attack.name, Threat.named(attack.threat)
        if stage := self.finished(attack, examples, name, separable):
            return stage
        if threat is Threat.NOISE and self.leads.around is not None:
            threat = Threat.COMPOSITION
        key, cost = self._key(attack, name), attack.cost(self.config.effort)
        with self._stage(name, key, threat, examples, cost) as context:
            context.leads.best = attack.search(context, examples) if len(examples) else None
        return self.done[-1][1]

    def survey(
        self, name: str, examples: np.ndarray, look: Callable[[Context, np.ndarray], _Value]
    ) -> _Value:
        """Runs passes that describe the model, as a stage of their own."""
        with self._stage(name, self._key(None, name), Threat.COMPOSITION, examples, 1) as context:
            return look(context, examples)

    def finished(
        self, attack: Search, examples: np.ndarray, name: str, separable: bool
    ) -> Stage | None:
        """The stage, if it has run."""
        for stage in (stage for key, stage in self.done if key == self._key(attack, name)):
            is_subset = np.isin(examples, stage.examples).all()
            if is_subset and (separable or len(examples) == len(stage.examples)):
                return stage
        return None

    def _key(self, attack: Search | None, name: str) -> str:
        shares = self.shares is not None and zlib.crc32(self.shares.tobytes())
        return f"{name} {attack!r} {self.threat} {shares} {self.config.seed} {self.pool.quick}"

    @contextlib.contextmanager
    def _stage(
        self, name: str, key: str, within: Threat, examples: np.ndarray, cost: float
    ) -> Iterator[Context]:
        passes, began = self.pool.passes, time.monotonic()
        forward, gradient = passes.forward, passes.gradient
        threat = dataclasses.replace(self.threat, epsilon=0) if within is Threat.RT else self.threat
        scope = str(zlib.crc32(key.encode() + examples.tobytes()))
        data = self.pool, self.images, self.labels, threat, self.config, name, self.first, scope
        leads = dataclasses.replace(self.leads)
        context = Context(*data, self.journal, leads, self.shares, self.strongest)
        total, shown = 1 + len(examples) * cost * self.pool.draws, self.shown and len(examples) > 0
        with progress_bar(
            shown, desc=f"{name} on {len(examples)}", total=total, leave=False
        ) as bar:

            def advance(cost: int) -> None:
                bar.total = max(bar.total or 0, bar.n + cost)
                bar.update(cost)

            passes.on_cost = advance
            yield context
        found = context.witnesses()
        record = {
            "name": name,
            "attacked": len(examples),
            "broken": len(found.example),
            "forward": passes.forward - forward,
            "gradient": passes.gradient - gradient,
            "seconds": round(time.monotonic() - began, 2),
            **context.notes,
        }
        self.done.append((key, Stage(examples, within, found, context.seen, leads, record)))
