"""What one attack works in: the examples, the budgets, its randomness and its confirmed breaks."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from tf_crobust.attacks import witnesses
from tf_crobust.attacks.engine import Engine
from tf_crobust.attacks.witnesses import Witnesses
from tf_crobust.data.arrays import as_unit
from tf_crobust.threat import ThreatModel

Arrays = dict[str, np.ndarray]
_BLOCK_EXAMPLES, _BLOCK_ROWS, _BLOCK_PIXELS = 1024, 4096, 1 << 25


class Memory(Protocol):
    """Where finished pieces of work are kept, so that a stopped evaluation can resume."""

    def recall(self, key: str) -> Arrays | None: ...

    def keep(self, key: str, arrays: Arrays) -> None: ...


@dataclasses.dataclass
class Arena:
    """Attacks name examples by their places in `images`.

    Args:
        name: of the attack. With the seed and the example, it decides every random draw.
        effort: scales the attack's work; 1 is the default.
        scope: tells the work of two attacks of one name apart in the memory.
        expect: told how many passes the attack may yet take, a gradient counting as two.
    """

    engine: Engine
    images: np.ndarray
    labels: np.ndarray
    threat: ThreatModel
    name: str = "attack"
    seed: int = 0
    effort: float = 1.0
    scope: str = ""
    memory: Memory | None = None
    expect: Callable[[float], None] = lambda passes: None

    def __post_init__(self) -> None:
        self.broken = np.zeros(len(self.labels), bool)
        self._found: list[Witnesses] = []
        self._pieces = 0

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.images.shape[1:]

    @property
    def num_classes(self) -> int:
        return self.engine.target.num_classes

    def scaled(self, amount: float) -> int:
        return max(1, round(amount * self.effort))

    def clean(self, examples: np.ndarray) -> np.ndarray:
        return as_unit(self.images[examples])

    def centres(self, examples: np.ndarray, transforms: np.ndarray) -> np.ndarray:
        return self.engine.warp(self.clean(examples), transforms, self.threat.fill)

    def generator(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(self.name.encode()), *purpose])

    def uniform(self, examples: np.ndarray, shape: Sequence[int], *purpose: int) -> np.ndarray:
        """Draws from −1 to 1 for each example, which do not depend on the other examples."""
        draws = [self.generator(*purpose, place).random(shape, np.float32) for place in examples]
        return 2 * np.array(draws, np.float32).reshape(len(examples), *shape) - 1

    def claim(
        self, suspect: np.ndarray, examples: np.ndarray, transforms: np.ndarray, points: np.ndarray
    ) -> np.ndarray:
        """Puts the suspect rows to the model as it was given. Returns the rows that it confirms."""
        rows = np.flatnonzero(suspect & ~self.broken[examples])
        if len(rows):
            rows = rows[self.engine.is_wrong(points[rows], self.labels[examples[rows]])]
            first = rows[np.unique(examples[rows], return_index=True)[1]]
            self._add(Witnesses(examples[first], transforms[first], points[first]))
        return rows

    def witnesses(self) -> Witnesses:
        return witnesses.merge(self._found, self.image_shape)

    def in_blocks(
        self, examples: np.ndarray, work: Callable[[slice], Arrays], rows_each: int = 1
    ) -> Arrays:
        """Joins the results of `work` on slices of `examples` that are small enough for memory.

        A block that an earlier start finished is recalled with its breaks, and not run again.
        """
        rows = min(_BLOCK_ROWS, _BLOCK_PIXELS // math.prod(self.image_shape))
        size = max(1, min(_BLOCK_EXAMPLES, rows // rows_each))
        size = math.ceil(len(examples) / math.ceil(len(examples) / size))
        blocks = [slice(start, start + size) for start in range(0, len(examples), size)]
        parts = [self._piece(examples[block], work, block) for block in blocks]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _piece(self, examples: np.ndarray, work: Callable[[slice], Arrays], block: slice) -> Arrays:
        self._pieces += 1
        key = f"{self.name} {self.scope} {self._pieces} {zlib.crc32(examples.tobytes())}"
        passes, known = self.engine.passes, len(self._found)
        if self.memory is not None and (kept := self.memory.recall(key)):
            self._add(Witnesses(*(kept.pop(f"found_{name}") for name in Witnesses._fields)))
            passes.add(*kept.pop("passes").tolist())
            return kept
        before = passes.counts()
        result = work(block)
        if self.memory is not None:
            found = witnesses.merge(self._found[known:], self.image_shape)._asdict()
            extra: dict[str, Any] = {f"found_{name}": array for name, array in found.items()}
            self.memory.keep(key, {**result, **extra, "passes": passes.counts() - before})
        return result

    def _add(self, found: Witnesses) -> None:
        self._found.append(found)
        self.broken[found.example] = True
