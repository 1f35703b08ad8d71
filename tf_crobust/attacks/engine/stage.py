"""One search on some examples: their budgets, its draws, its steps and all that it learns."""

import dataclasses
import enum
import functools
import math
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_crobust import warp
from tf_crobust.attacks.engine.candidates import Candidates, rivals
from tf_crobust.attacks.engine.pool import Arrays, Pool, useful_slots
from tf_crobust.attacks.engine.slots import Start, StepRule, kernels
from tf_crobust.attacks.engine.strongest import Strongest
from tf_crobust.config import AttackConfig
from tf_crobust.data.arrays import as_unit
from tf_crobust.evidence import witnesses
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.runtime.batching import traced
from tf_crobust.store.journal import Journal
from tf_crobust.threat import Threat, ThreatModel
from tf_crobust.threat.fill import Fill

# The most that one piece of work holds in memory.
_BLOCK_EXAMPLES, _BLOCK_ROWS, _BLOCK_PIXELS = 1024, 8192, 1 << 24
# Keeps the draws of the candidates' seeds apart from those of an attack's own.
_SEED_STREAM = 999
# A large image is looked at sooner, as the steps after its break cost more than a call.
_STEPS_PER_CALL, _STEPS_PER_LARGE_CALL, _LARGE_IMAGE = 16, 4, 1 << 14
_LEARNT = ("margin", "transform", "predicted", "moved", "has_gradient", "unsearched")


class Unsearched(enum.IntEnum):
    """Why a stage could not look for a break of an example."""

    NO = 0
    OUTSIDE_THREAT = 1
    TOO_MANY_PARAMETERS = 2
    NO_GRADIENT = 3
    FLAT_SCORES = 4


@functools.cache
def _traced_warp(fill: Fill, families: warp.Families) -> Callable[..., Any]:
    return traced(lambda x, by: warp.warp_exactly(x, by, fill, families), static=False)


@dataclasses.dataclass(eq=False)
class Stage:
    """Attacks name examples by their places in `images`, and each array has a row for all of them.

    Args:
        name: with the seed and the example, it decides every random draw.
        first: the place of `images[0]` among all the examples of the evaluation.
        scope: tells the work of two stages of one name apart in the journal.
        within: the threat that its points lie within.
        around: [N, P], a transform of each image, around which to add noise.
        shares: [N, 1 + P], each example's share of ε and of each parameter's limit, if they are
            not whole. A search moves within the whole limits, and its transforms are scaled by
            these as they are applied.
        strongest: where to keep the best point of each example, if that is wanted.
        fill: the share of a whole batch that it fills up with further candidates.

    Attributes:
        broken: whether it has a confirmed break, and `predicted` the class that this is taken for.
        margin: that of the break, or else the highest that it saw, at `transform`.
        moved: whether a step ever changed the margin, and `has_gradient` whether it had a slope.
        unsearched: an `Unsearched`.
        side_by_side: how many candidates an attack should have at once. It does not follow the
            batch size, so that no verdict does.
        outcome: what its search returned.
        record: what the results say of it.
    """

    pool: Pool
    images: np.ndarray
    labels: np.ndarray
    threat: ThreatModel
    config: AttackConfig
    name: str = "attack"
    first: int = 0
    journal: Journal | None = None
    scope: str = ""
    within: Threat = Threat.COMPOSITION
    around: np.ndarray | None = None
    shares: np.ndarray | None = None
    strongest: Strongest | None = None
    fill: float = 1.0

    def __post_init__(self) -> None:
        self.image_shape, self.num_classes = self.images.shape[1:], self.pool.model.num_classes
        self.criterion = self.pool.model.criterion
        self.space, count = self.threat.space, len(self.labels)
        shares = np.ones((count, 1 + len(self.space.names))) if self.shares is None else self.shares
        self._epsilons = self.threat.epsilon * shares[:, 0]
        self._scales = shares[:, 1:].astype(np.float32)
        self.examples = np.arange(count)
        self.broken, self.moved, self.has_gradient = np.zeros((3, count), bool)
        self.margin, self.predicted = np.full(count, -np.inf, np.float32), self.labels.copy()
        self.transform, self.unsearched = self.starts(self.examples), np.zeros(count, np.int8)
        # With one for every four images, a small job has as many for each image as a large one.
        wanted = min(AttackConfig.batch_size, 2 * count - 1, max(16, count // 2))
        self.side_by_side = max(2, round(self.fill * useful_slots(self.images.shape, wanted)))
        self.outcome: Any = None
        self.record: dict[str, Any] = {"name": self.name, "seconds": 0.0}
        self._found = [witnesses.none_of(self.image_shape, len(self.space.names))]
        self._pieces = 0

    def scaled(self, amount: float) -> int:
        """An amount of work at the evaluation's effort."""
        return max(1, round(amount * self.config.effort))

    def clean(self, examples: np.ndarray) -> np.ndarray:
        """Their images, in float32."""
        return as_unit(self.images[examples])

    def starts(self, examples: np.ndarray) -> np.ndarray:
        """The transforms around which to add noise."""
        return self.space.identity(len(examples)) if self.around is None else self.around[examples]

    def centres(self, examples: np.ndarray, transforms: np.ndarray) -> np.ndarray:
        """Their images under these transforms."""
        clean, transforms = self.clean(examples), transforms * self._scales[examples]
        if not transforms.any():
            return clean
        return _traced_warp(self.threat.fill, self.space.families)(clean, transforms).numpy()

    def rivals(self, examples: np.ndarray, transforms: np.ndarray, count: int) -> np.ndarray:
        """Their likeliest wrong classes under these transforms, likeliest first."""
        return self.rivals_by(self.pool.logits(self.centres(examples, transforms)), examples, count)

    def rivals_by(self, scores: np.ndarray, examples: np.ndarray, count: int) -> np.ndarray:
        """Up to `count` classes for each example that count as mistakes, highest score first."""
        targets = self.criterion.targets(self.labels[examples], self.num_classes)
        return rivals(scores, targets, min(count, self.most_rivals))

    @functools.cached_property
    def most_rivals(self) -> int:
        """The most classes that count as mistakes for any one example."""
        targets = self.criterion.targets(np.unique(self.labels), self.num_classes)
        return int(targets.sum(axis=1).max(initial=1))

    def uniform(self, examples: np.ndarray, shape: Sequence[int], *purpose: int) -> np.ndarray:
        """Draws from −1 to 1 for each example, which do not depend on the other examples."""
        stream = self.config.seed, zlib.crc32(self.name.encode()), *purpose
        draws = [
            np.random.default_rng([*stream, self.first + place]).random(shape, np.float32)
            for place in examples.tolist()
        ]
        return 2 * np.array(draws, np.float32).reshape(len(examples), *shape) - 1

    def candidates(
        self, examples: np.ndarray, transforms: np.ndarray, start: Any, *purpose: int
    ) -> Candidates:
        """New rows, for transforms [N, P] or [N, copies, P]. `start` may differ among copies."""
        shape = len(examples), math.prod(transforms.shape[1:-1])
        count = math.prod(shape)
        return Candidates(
            examples.repeat(shape[1]),
            np.array(transforms, np.float32).reshape(count, len(self.space.names)),
            np.full(shape, start, np.int32).ravel(),
            self.uniform(examples, shape[1:], _SEED_STREAM, *purpose).view(np.int32).ravel(),
            np.zeros((count, *self.image_shape), np.float32),
            np.full(count, -np.inf, np.float32),
            np.zeros(count, np.int32),
        )

    def standing(self, candidates: Candidates) -> Candidates:
        """The rows of examples that are not broken."""
        return candidates.take(~self.broken[candidates.example])

    def step(
        self,
        rule: StepRule,
        candidates: Candidates,
        points: int,
        reports: Sequence[str] = (),
        continue_after_break: bool = False,
        **settings: Any,
    ) -> Arrays:
        """Tries so many points from each candidate, and leaves it at the best of them.

        Args:
            reports: the entries of each slot's last state to return.
            **settings: the rule's own inputs, for each row.
        """
        threat, space, example = self.threat, self.space, candidates.example
        budgets = {"low": space.low, "high": space.high}
        own = {name: getattr(candidates, name) for name in ("start", "seed", "image")}
        own |= {"first_transform": candidates.transform, "label": self.labels[example], **settings}
        own |= {"epsilon": np.float32(self._epsilons[example]), "scale": self._scales[example]}

        def inputs_of(rows: np.ndarray) -> Arrays:
            same = {
                name: np.array([value] * len(rows), np.float32) for name, value in budgets.items()
            }
            return (
                same | {n: a[rows] for n, a in own.items()} | {"clean": self.clean(example[rows])}
            )

        def is_open(rows: np.ndarray) -> np.ndarray:
            return continue_after_break | ~self.broken[example[rows]]

        # Each example's first row goes first, so that a break spares the others.
        order = np.argsort(candidates.ranks(np.zeros(len(example))), kind="stable")
        reported: Arrays = {}
        is_large = math.prod(self.image_shape) >= _LARGE_IMAGE
        most = _STEPS_PER_LARGE_CALL if is_large else _STEPS_PER_CALL
        parts = kernels(rule, threat, self.criterion)
        for rows, finished, read in self.pool.run(parts, points, most, order, inputs_of, is_open):
            if rule.claims and (suspect := read("suspect_margin") >= -self.pool.tolerance).any():
                places = (read(f"suspect_{name}")[suspect] for name in ("transform", "point"))
                self.claim(example[rows[suspect]], *places)
            if (ended := finished | ~is_open(rows)).any():
                for field, name in _BEST.items():
                    getattr(candidates, field)[rows[ended]] = read(name)[ended]
                self.moved[example[rows[ended & read("moved")]]] = True
                self.has_gradient[example[rows[ended & read("has_gradient")]]] = True
                for name in reports:
                    values = read(name)
                    if name not in reported:
                        reported[name] = np.zeros((len(example), *values.shape[1:]), values.dtype)
                    reported[name][rows[ended]] = values[ended]
        candidates.start[:] = Start.GIVEN
        candidates.seed += 1
        is_best = (candidates.ranks(candidates.margin) == 0) & ~self.broken[example]
        is_best &= candidates.margin > self.margin[example]
        self.margin[example[is_best]] = candidates.margin[is_best]
        self.transform[example[is_best]] = candidates.transform[is_best]
        if rule.claims and self.strongest and is_best.any():
            best = candidates.take(is_best)
            tries, _ = self._allowed(Witnesses(best.example, best.transform, best.image))
            self.strongest.offer(tries._replace(example=self.first + best.example), best.margin)
        return reported

    def claim(self, examples: np.ndarray, transforms: np.ndarray, points: np.ndarray) -> None:
        """Puts points to the model as it was given, and keeps those that it gets wrong."""
        tries = Witnesses(examples, transforms, points).take(~self.broken[examples])
        if not len(tries.example):
            return
        (tries, saved), labels = self._allowed(tries), self.labels[tries.example]
        margin, predicted = self.pool.judge(tries.image, labels)
        if self.config.pixel_levels:
            margin = np.minimum(margin, self.pool.judge(saved, labels)[0])
        rows = np.flatnonzero(margin >= 0)
        rows = rows[np.unique(tries.example[rows], return_index=True)[1]]
        found = tries.take(rows)
        self.margin[found.example] = margin[rows]
        self.predicted[found.example] = predicted[rows]
        self.add(found)

    @property
    def found(self) -> Witnesses:
        """Its confirmed breaks."""
        return witnesses.merge(self._found)

    def block_size(self, rows_each: int = 1) -> int:
        """How many examples fit in memory at once, with so many candidates each."""
        rows = min(_BLOCK_ROWS, _BLOCK_PIXELS // math.prod(self.image_shape))
        return max(1, min(_BLOCK_EXAMPLES, rows // rows_each))

    def in_blocks(
        self, examples: np.ndarray, work: Callable[[slice], Arrays | None], most: int | None = None
    ) -> Arrays:
        """Joins the results of `work` on even slices of at `most` so many examples.

        A block is the unit of resuming and of sharing: one that an earlier start or another worker
        finished is recalled with all that it changed, and not run again.
        """
        size = math.ceil(len(examples) / math.ceil(len(examples) / (most or self.block_size())))
        blocks = [slice(start, start + size) for start in range(0, len(examples), size)]
        parts = [self._piece(examples[block], functools.partial(work, block)) for block in blocks]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _piece(self, examples: np.ndarray, work: Callable[[], Arrays | None]) -> Arrays:
        self._pieces += 1
        if self.journal is None:
            return work() or {}
        digest = zlib.crc32(examples.tobytes())
        key = f"{self.name} {self.first} {self.scope} {self._pieces} {digest}"
        passes, known = self.pool.passes, len(self._found)
        if kept := self.journal.recall(key):
            self.add(Witnesses(*(kept.pop(f"found_{name}") for name in Witnesses._fields)))
            for name in _LEARNT:
                getattr(self, name)[examples] = kept.pop(f"seen_{name}")
            passes.add(*kept.pop("passes").tolist())
            self.record["seconds"] += float(kept.pop("seconds"))
            return kept
        before, began = passes.counts(), time.monotonic()
        result = work() or {}
        found = witnesses.merge([self._found[0], *self._found[known:]])._asdict()
        effects = {f"found_{name}": array for name, array in found.items()}
        effects |= {f"seen_{name}": getattr(self, name)[examples] for name in _LEARNT}
        costs = {"passes": passes.counts() - before, "seconds": np.array(time.monotonic() - began)}
        self.journal.keep(key, result | effects | costs)
        return result

    def _allowed(self, tries: Witnesses) -> tuple[Witnesses, np.ndarray]:
        """The tries exactly within their budgets, and their images as picture files hold them."""
        norm, centres = self.threat.noise, self.centres(*tries[:2])
        epsilons = self._epsilons[tries.example]
        points = saved = norm.snap(tries.image, centres, epsilons[:, None, None, None])
        if levels := self.config.pixel_levels:
            points, saved = witnesses.on_levels(points, centres, norm, epsilons, levels)
        transforms = tries.transform * self._scales[tries.example]
        return Witnesses(tries.example, transforms, points), saved

    def add(self, found: Witnesses) -> None:
        """Keeps breaks that are already confirmed."""
        self._found.append(found)
        self.broken[found.example] = True


_BEST = {
    "image": "best_point",
    "transform": "best_transform",
    "margin": "best_margin",
    "rival": "rival",
}
