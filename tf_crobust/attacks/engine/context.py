"""What one stage of an attack works with: the examples, the budgets, its draws and its breaks."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tf_crobust import warp
from tf_crobust.attacks.engine.candidates import Candidates
from tf_crobust.attacks.engine.leads import Leads, Scan
from tf_crobust.attacks.engine.pool import Arrays, Pool, useful_slots
from tf_crobust.attacks.engine.slots import Start, StepRule, kernels
from tf_crobust.attacks.engine.strongest import Strongest
from tf_crobust.config import AttackConfig
from tf_crobust.data.arrays import as_unit
from tf_crobust.evidence import witnesses
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.runtime.batching import traced
from tf_crobust.threat import ThreatModel

_BLOCK_EXAMPLES, _BLOCK_ROWS, _BLOCK_PIXELS = 1024, 8192, 1 << 24
_SEEDS = 999
_STEPS_PER_CALL, _LARGE_IMAGE = 16, 1 << 14


@functools.cache
def _traced_warp(families: warp.Families) -> Callable[..., Any]:
    return traced(lambda x, by, fills: warp.warp_in_range(x, by, fills[0], families), static=False)


class Journal(Protocol):
    """Where finished pieces of work are kept, so that a stopped evaluation can resume."""

    def recall(self, key: str) -> Arrays | None:
        """The piece, if an earlier start finished it."""

    def keep(self, key: str, arrays: Arrays) -> None:
        """Stores a finished piece."""


class Seen(NamedTuple):
    """What a stage has learnt of each example.

    Args:
        margin: that of its break, or else the highest that was seen, at `transform`.
        predicted: the class that its break is taken for.
        moved: whether a step ever changed its margin.
        unsearched: why the stage could not look for a break, if that is so.
    """

    margin: np.ndarray
    transform: np.ndarray
    predicted: np.ndarray
    moved: np.ndarray
    unsearched: np.ndarray


@dataclasses.dataclass
class Context:
    """Attacks name examples by their places in `images`.

    Args:
        name: of the stage. With the seed and the example, it decides every random draw.
        first: the place of `images[0]` among all the examples of the evaluation.
        scope: tells the work of two stages of one name apart in the journal.
        leads: what earlier stages found. A stage may add to them.
        shares: [N, 1 + P], each example's share of ε and of each parameter's limit, if they are
            not whole. A search moves within the whole limits, and its transforms are scaled by
            these as they are applied.
        strongest: where to keep the best point of each example, if that is wanted.

    Attributes:
        epsilons: each example's budget for noise.
        broken: for each example, whether the stage has a confirmed break of it.
        notes: further entries for the stage's record.
        side_by_side: how many candidates an attack should have at once. It does not follow the
            batch size, so that no verdict does.
    """

    pool: Pool
    images: np.ndarray
    labels: np.ndarray
    threat: ThreatModel
    config: AttackConfig
    name: str = "attack"
    first: int = 0
    scope: str = ""
    journal: Journal | None = None
    leads: Leads = dataclasses.field(default_factory=Leads)
    shares: np.ndarray | None = None
    strongest: Strongest | None = None

    def __post_init__(self) -> None:
        self.image_shape, self.num_classes = self.images.shape[1:], self.pool.model.num_classes
        self.space, count = self.threat.space, len(self.labels)
        shares = np.ones((count, 1 + len(self.space.names))) if self.shares is None else self.shares
        self.epsilons, self._scales = (
            self.threat.epsilon * shares[:, 0],
            shares[:, 1:].astype(np.float32),
        )
        self.broken, self.notes = np.zeros(count, bool), dict[str, str]()
        self.seen = Seen(
            np.full(count, -np.inf, np.float32),
            self.starts(np.arange(count)),
            self.labels.copy(),
            np.zeros(count, bool),
            np.full(count, "", "U200"),
        )
        # With one for every four images, a small job has as many for each image as a large one.
        wanted = min(AttackConfig.batch_size, 2 * count - 1, max(16, count // 2))
        self.side_by_side = useful_slots(self.images.shape, wanted)
        self._found = [witnesses.none_of(self.image_shape, len(self.space.names))]
        self._pieces = 0

    def scaled(self, amount: float) -> int:
        """An amount of work at the evaluation's effort."""
        return max(1, round(amount * self.config.effort))

    def clean(self, examples: np.ndarray) -> np.ndarray:
        """Their images, in float32."""
        return as_unit(self.images[examples])

    def starts(self, examples: np.ndarray) -> np.ndarray:
        """The transforms around which to add noise: those of the leads, or else the identity."""
        around = self.leads.around
        return self.space.identity(len(examples)) if around is None else around[examples]

    def scan(self, examples: np.ndarray) -> Scan:
        """What an earlier stage's scan learnt of them."""
        assert self.leads.scan is not None
        return self.leads.scan.of(examples)

    def centres(self, examples: np.ndarray, transforms: np.ndarray) -> np.ndarray:
        """Their images under these transforms."""
        fills = np.full(len(examples), self.threat.fill, np.float32)
        clean, transforms = self.clean(examples), transforms * self._scales[examples]
        if not transforms.any():
            return clean
        return _traced_warp(self.space.families)(clean, transforms, fills).numpy()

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
            self.uniform(examples, shape[1:], _SEEDS, *purpose).view(np.int32).ravel(),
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
        continue_after_break: bool = False,
        **settings: np.ndarray,
    ) -> Arrays:
        """Tries so many points from each candidate, and leaves it at the best of them.

        Returns what the rule reports of each, and the number of its `first_wrong` point.

        Args:
            **settings: the rule's own inputs, for each row.
        """
        threat, space, example = self.threat, self.space, candidates.example
        budgets = {"low": space.low, "high": space.high, "fill": threat.fill}
        own = {name: getattr(candidates, name) for name in ("start", "seed", "image")}
        own |= {"first_transform": candidates.transform, "label": self.labels[example], **settings}
        own |= {"epsilon": np.float32(self.epsilons[example]), "scale": self._scales[example]}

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
        # A large image is looked at sooner, as the steps after its break cost more than a call.
        most = _STEPS_PER_CALL // (4 if math.prod(self.image_shape) >= _LARGE_IMAGE else 1)
        parts = kernels(rule, threat.noise, space.families)
        for rows, finished, read in self.pool.run(parts, points, most, order, inputs_of, is_open):
            if rule.claims and (suspect := read("suspect_margin") >= -self.pool.tolerance).any():
                places = (read(f"suspect_{name}")[suspect] for name in ("transform", "point"))
                self.claim(example[rows[suspect]], *places)
            if (ended := finished | ~is_open(rows)).any():
                for field, name in _BEST.items():
                    getattr(candidates, field)[rows[ended]] = read(name)[ended]
                self.seen.moved[example[rows[ended & read("moved")]]] = True
                for name in ("first_wrong", *rule.reports):
                    values = read(name)
                    if name not in reported:
                        reported[name] = np.zeros((len(example), *values.shape[1:]), values.dtype)
                    reported[name][rows[ended]] = values[ended]
        candidates.start[:] = Start.GIVEN
        candidates.seed += 1
        is_best = (candidates.ranks(candidates.margin) == 0) & ~self.broken[example]
        is_best &= candidates.margin > self.seen.margin[example]
        self.seen.margin[example[is_best]] = candidates.margin[is_best]
        self.seen.transform[example[is_best]] = candidates.transform[is_best]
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
        self.seen.margin[found.example] = margin[rows]
        self.seen.predicted[found.example] = predicted[rows]
        self._add(found)

    def witnesses(self) -> Witnesses:
        """The stage's confirmed breaks."""
        return witnesses.merge(self._found)

    def block_size(self, rows_each: int = 1) -> int:
        """How many examples fit in memory at once, with so many candidates each."""
        rows = min(_BLOCK_ROWS, _BLOCK_PIXELS // math.prod(self.image_shape))
        return max(1, min(_BLOCK_EXAMPLES, rows // rows_each))

    def in_blocks(
        self, examples: np.ndarray, work: Callable[[slice], Arrays | None], most: int | None = None
    ) -> Arrays:
        """Joins the results of `work` on even slices of at `most` so many examples.

        A block that an earlier start finished is recalled with its breaks, and not run again.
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
            self._add(Witnesses(*(kept.pop(f"found_{name}") for name in Witnesses._fields)))
            for name, values in self.seen._asdict().items():
                values[examples] = kept.pop(f"seen_{name}")
            passes.add(*kept.pop("passes").tolist())
            return kept
        before = passes.counts()
        result = work() or {}
        found = witnesses.merge([self._found[0], *self._found[known:]])._asdict()
        effects = {f"found_{name}": array for name, array in found.items()}
        effects |= {f"seen_{name}": array[examples] for name, array in self.seen._asdict().items()}
        self.journal.keep(key, {**result, **effects, "passes": passes.counts() - before})
        return result

    def _allowed(self, tries: Witnesses) -> tuple[Witnesses, np.ndarray]:
        """The tries exactly within their budgets, and their images as picture files hold them."""
        norm, centres = self.threat.noise, self.centres(*tries[:2])
        epsilons = self.epsilons[tries.example]
        points = saved = norm.snap(tries.image, centres, epsilons[:, None, None, None])
        if levels := self.config.pixel_levels:
            points, saved = witnesses.on_levels(points, centres, norm, epsilons, levels)
        transforms = tries.transform * self._scales[tries.example]
        return Witnesses(tries.example, transforms, points), saved

    def _add(self, found: Witnesses) -> None:
        self._found.append(found)
        self.broken[found.example] = True


_BEST = {
    "image": "best_point",
    "transform": "best_transform",
    "margin": "best_margin",
    "rival": "rival",
}
