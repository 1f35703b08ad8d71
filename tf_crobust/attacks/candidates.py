"""Points under attack, several to an example if need be, and the best that each has reached."""

import dataclasses

import numpy as np

from tf_crobust.attacks.arena import Arena, Arrays
from tf_crobust.attacks.box import Box
from tf_crobust.attacks.engine import Reading


@dataclasses.dataclass
class Candidates:
    """Each row is an example, a transform of it, and an image within ε of that.

    Args:
        margin: at `image`, or −inf before the model has seen it.
        rival: the wrong class of highest logit there.
    """

    example: np.ndarray
    transform: np.ndarray
    image: np.ndarray
    margin: np.ndarray
    rival: np.ndarray

    @classmethod
    def at(
        cls,
        arena: Arena,
        examples: np.ndarray,
        transforms: np.ndarray,
        noise: np.ndarray | None = None,
    ) -> "Candidates":
        """Fresh rows at the warped images, plus ε times `noise`."""
        images, epsilon = arena.centres(examples, transforms), arena.threat.epsilon
        if noise is not None:
            images = Box.around(images, epsilon).clip(images + epsilon * noise)
        unseen = np.full(len(examples), -np.inf, np.float32)
        return cls(examples, transforms.copy(), images, unseen, np.zeros(len(examples), np.int32))

    def __len__(self) -> int:
        return len(self.example)

    def take(self, rows: np.ndarray | slice) -> "Candidates":
        return Candidates(**{name: np.array(part[rows]) for name, part in vars(self).items()})

    def arrays(self) -> Arrays:
        return dict(vars(self))

    def box(self, arena: Arena) -> Box:
        return Box.around(arena.centres(self.example, self.transform), arena.threat.epsilon)

    def observe(
        self,
        arena: Arena,
        rows: np.ndarray,
        transforms: np.ndarray,
        points: np.ndarray,
        reading: Reading,
    ) -> np.ndarray:
        """Keeps the points that improve on `rows`, and claims breaks. Marks the rows still open."""
        examples = self.example[rows]
        better = reading.margin > self.margin[rows]
        better[arena.claim(reading.suspect, examples, transforms, points)] = True
        improved = rows[better]
        self.margin[improved] = reading.margin[better]
        self.transform[improved], self.image[improved] = transforms[better], points[better]
        logits, labels = reading.logits[better], arena.labels[examples[better]]
        self.rival[improved] = rivals(logits, labels, 1)[:, 0]
        return ~arena.broken[examples]

    def best(self, count: int = 1, score: np.ndarray | None = None) -> "Candidates":
        """Each example's `count` rows of highest score, which by default is the margin."""
        order = np.lexsort((-(self.margin if score is None else score), self.example))
        ranked = self.example[order]
        return self.take(order[np.arange(len(order)) - np.searchsorted(ranked, ranked) < count])

    def standing(self, arena: Arena) -> "Candidates":
        return self.take(~arena.broken[self.example])

    def nearest(self, count: int) -> "Candidates":
        """The `count` rows nearest the boundary."""
        return self.take(highest(self.margin, count))


def join(*parts: Candidates) -> Candidates:
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return Candidates(*map(np.concatenate, columns))


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest scores, in their own order."""
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def rivals(logits: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The likeliest wrong classes, likeliest first: [N, at most `count`]."""
    wrong = np.nan_to_num(logits)
    wrong[np.arange(len(labels)), labels] = -np.inf
    if count == 1:
        return wrong.argmax(axis=1)[:, None]
    return np.argsort(-wrong, axis=1, kind="stable")[:, : min(count, logits.shape[1] - 1)]


def identity(count: int) -> np.ndarray:
    return np.zeros((count, 3), np.float32)
