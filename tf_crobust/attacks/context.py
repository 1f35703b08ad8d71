"""What one stage of an attack works with: the examples, the budgets, its draws and its breaks."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from tf_crobust import norms, warp
from tf_crobust.attacks import witnesses
from tf_crobust.attacks.candidates import Candidates
from tf_crobust.attacks.pool import Arrays, Pool, useful_slots
from tf_crobust.attacks.slots import Start, StepRule
from tf_crobust.attacks.witnesses import Witnesses
from tf_crobust.config import AttackConfig
from tf_crobust.data.arrays import as_unit
from tf_crobust.runtime.batching import traced
from tf_crobust.threat import ThreatModel

_BLOCK_EXAMPLES, _BLOCK_ROWS, _BLOCK_PIXELS = 1024, 8192, 1 << 24
_SEEDS = 999
_warp = traced(lambda images, by, fills: warp.warp_in_range(images, by, fills[0]), static=False)


class Journal(Protocol):
    """Where finished pieces of work are kept, so that a stopped evaluation can resume."""

    def recall(self, key: str) -> Arrays | None:
        """The piece, if an earlier start finished it."""

    def keep(self, key: str, arrays: Arrays) -> None:
        """Stores a finished piece."""


@dataclasses.dataclass
class Context:
    """Attacks name examples by their places in `images`.

    Args:
        name: of the stage. With the seed and the example, it decides every random draw.
        first: the place of `images[0]` among all the examples of the evaluation.
        scope: tells the work of two stages of one name apart in the journal.

    Attributes:
        broken: for each example, whether the stage has a confirmed break of it.
        margin: the margin of that break, or else the highest that was seen.
        predicted: the class that the break is taken for.
        moved: whether a step ever changed its margin.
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

    def __post_init__(self) -> None:
        self.image_shape, self.num_classes = self.images.shape[1:], self.pool.model.num_classes
        self.broken = np.zeros(len(self.labels), bool)
        self.margin = np.full(len(self.labels), -np.inf, np.float32)
        self.predicted, self.moved = self.labels.copy(), np.zeros(len(self.labels), bool)
        self.side_by_side = min(AttackConfig.batch_size, useful_slots(self.images.shape))
        self._found: list[Witnesses] = []
        self._pieces = 0

    def scaled(self, amount: float) -> int:
        """An amount of work at the evaluation's effort."""
        return max(1, round(amount * self.config.effort))

    def clean(self, examples: np.ndarray) -> np.ndarray:
        """Their images, in float32."""
        return as_unit(self.images[examples])

    def centres(self, examples: np.ndarray, transforms: np.ndarray) -> np.ndarray:
        """Their images under these transforms."""
        fills = np.full(len(examples), self.threat.fill, np.float32)
        clean = self.clean(examples)
        return _warp(clean, transforms, fills).numpy() if transforms.any() else clean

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
        """New rows, for transforms [N, 3] or [N, copies, 3]. `start` may differ among copies."""
        transforms = np.array(transforms, np.float32).reshape(
            len(examples), -1 if len(examples) else 1, 3
        )
        shape, count = transforms.shape[:2], transforms.size // 3
        return Candidates(
            examples.repeat(shape[1]),
            transforms.reshape(-1, 3),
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
        whole: bool = False,
        **settings: np.ndarray,
    ) -> Arrays:
        """Tries so many points from each candidate, and leaves it at the best of them.

        Returns what the rule reports of each, and the number of its `first_wrong` point.

        Args:
            whole: go on with an example that is broken.
            **settings: the rule's own inputs, for each row.
        """
        threat, example = self.threat, candidates.example
        budgets = {"epsilon": threat.epsilon, "limits": threat.limits, "fill": threat.fill}
        own = {name: getattr(candidates, name) for name in ("start", "seed", "image")}
        own |= {"first_transform": candidates.transform, "label": self.labels[example], **settings}

        def inputs_of(rows: np.ndarray) -> Arrays:
            same = {
                name: np.array([value] * len(rows), np.float32) for name, value in budgets.items()
            }
            return (
                same | {n: a[rows] for n, a in own.items()} | {"clean": self.clean(example[rows])}
            )

        def is_open(rows: np.ndarray) -> np.ndarray:
            return whole | ~self.broken[example[rows]]

        # Each example's first row goes first, so that a break spares the others.
        order = np.argsort(candidates.ranks(np.zeros(len(example))), kind="stable")
        reported: Arrays = {}
        for rows, finished, read in self.pool.run(
            rule, threat.norm, points, order, inputs_of, is_open
        ):
            if rule.claims and (suspect := read("suspect_margin") >= -self.pool.tolerance).any():
                places = (read(f"suspect_{name}")[suspect] for name in ("transform", "point"))
                self.claim(example[rows[suspect]], *places)
            if (ended := finished | ~is_open(rows)).any():
                for field, name in _BEST.items():
                    getattr(candidates, field)[rows[ended]] = read(name)[ended]
                self.moved[example[rows[ended & read("moved")]]] = True
                for name in ("first_wrong", *rule.reports):
                    values = read(name)
                    if name not in reported:
                        reported[name] = np.zeros((len(example), *values.shape[1:]), values.dtype)
                    reported[name][rows[ended]] = values[ended]
        candidates.start[:] = Start.GIVEN
        candidates.seed += 1
        standing = ~self.broken[example]
        np.maximum.at(self.margin, example[standing], candidates.margin[standing])
        return reported

    def claim(self, examples: np.ndarray, transforms: np.ndarray, points: np.ndarray) -> None:
        """Puts points to the model as it was given, and keeps those that it gets wrong."""
        tries = Witnesses(examples, transforms, points).take(~self.broken[examples])
        if not len(tries.example):
            return
        norm, epsilon = norms.BY_NAME[self.threat.norm], self.threat.epsilon
        centres, labels = self.centres(*tries[:2]), self.labels[tries.example]
        points = saved = norm.snap(tries.image, centres, epsilon)
        if levels := self.config.pixel_levels:
            points, saved = witnesses.on_levels(points, centres, self.threat, levels)
        margin, predicted = self.pool.judge(points, labels)
        if levels:
            margin = np.minimum(margin, self.pool.judge(saved, labels)[0])
        rows = np.flatnonzero(margin >= 0)
        rows = rows[np.unique(tries.example[rows], return_index=True)[1]]
        found = tries._replace(image=points).take(rows)
        self.margin[found.example], self.predicted[found.example] = margin[rows], predicted[rows]
        self._add(found)

    def witnesses(self) -> Witnesses:
        """The stage's confirmed breaks."""
        return witnesses.merge(self._found, self.image_shape)

    def in_blocks(
        self,
        examples: np.ndarray,
        work: Callable[[slice], Arrays],
        rows_each: int = 1,
        most: int = _BLOCK_EXAMPLES,
    ) -> Arrays:
        """Joins the results of `work` on slices of `examples` that are small enough for memory.

        A block that an earlier start finished is recalled with its breaks, and not run again.
        """
        rows = min(_BLOCK_ROWS, _BLOCK_PIXELS // math.prod(self.image_shape))
        size = max(1, min(most, rows // rows_each))
        size = math.ceil(len(examples) / math.ceil(len(examples) / size))
        blocks = [slice(start, start + size) for start in range(0, len(examples), size)]
        parts = [self._piece(examples[block], work, block) for block in blocks]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _piece(self, examples: np.ndarray, work: Callable[[slice], Arrays], block: slice) -> Arrays:
        self._pieces += 1
        if self.journal is None:
            return work(block)
        key = (
            f"{self.name} {self.first} {self.scope} {self._pieces} {zlib.crc32(examples.tobytes())}"
        )
        passes, known = self.pool.passes, len(self._found)
        if kept := self.journal.recall(key):
            self._add(Witnesses(*(kept.pop(f"found_{name}") for name in Witnesses._fields)))
            self.margin[examples], self.predicted[examples] = kept.pop("seen"), kept.pop("became")
            self.moved[examples] = kept.pop("moved")
            passes.add(*kept.pop("passes").tolist())
            return kept
        before = passes.counts()
        result = work(block)
        found = witnesses.merge(self._found[known:], self.image_shape)._asdict()
        effects = {f"found_{name}": array for name, array in found.items()}
        effects |= {"seen": self.margin[examples], "became": self.predicted[examples]}
        effects["moved"] = self.moved[examples]
        self.journal.keep(key, {**result, **effects, "passes": passes.counts() - before})
        return result

    def _add(self, found: Witnesses) -> None:
        self._found.append(found)
        self.broken[found.example] = True


_BEST = {
    "image": "best_point",
    "transform": "best_transform",
    "margin": "best_margin",
    "rival": "rival",
}
