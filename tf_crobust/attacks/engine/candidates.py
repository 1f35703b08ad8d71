"""Points under attack, several to an example if need be, and the best that each has reached."""

import dataclasses

import numpy as np

from tf_crobust.attacks.engine.pool import Arrays

# Attacks aim at so many wrong classes, as AutoAttack does.
RIVALS = 9


@dataclasses.dataclass
class Candidates:
    """Each row is an example, a transform of it, and an image within ε of that.

    Args:
        start: a `Start`. Until the candidate has been stepped, `image` counts only if it is GIVEN.
        seed: decides the row's random draws on the device.
        margin: at `image`, or −inf before the model has seen it.
        rival: the wrong class of highest logit there.
    """

    example: np.ndarray
    transform: np.ndarray
    start: np.ndarray
    seed: np.ndarray
    image: np.ndarray
    margin: np.ndarray
    rival: np.ndarray

    def __len__(self) -> int:
        return len(self.example)

    def take(self, rows: np.ndarray | slice) -> "Candidates":
        """A copy of some rows."""
        return Candidates(**{name: np.array(part[rows]) for name, part in vars(self).items()})

    def arrays(self) -> Arrays:
        """The fields by name, as a journal keeps them."""
        return dict(vars(self))

    def ranks(self, score: np.ndarray) -> np.ndarray:
        """Each row's place among those of its example, by falling score."""
        order = np.lexsort((-score, self.example))
        ranked, ranks = self.example[order], np.empty(len(self), int)
        ranks[order] = np.arange(len(order)) - np.searchsorted(ranked, ranked)
        return ranks

    def best(self, count: int = 1) -> "Candidates":
        """Each example's `count` rows of highest margin, in the examples' order."""
        order = np.lexsort((-self.margin, self.example))
        return self.take(order[self.ranks(self.margin)[order] < count])

    def nearest(self, count: int) -> "Candidates":
        """The `count` rows nearest the boundary."""
        return self.take(highest(self.margin, count))


def join(*parts: Candidates) -> Candidates:
    """All their rows."""
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return Candidates(*map(np.concatenate, columns))


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest scores, in their own order."""
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def rivals(logits: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray:
    """[N, count]: the likeliest of each row's `targets` first, over again if it has too few."""
    ranked = np.argsort(-np.where(targets, np.nan_to_num(logits), -np.inf), axis=1, kind="stable")
    ranks = np.arange(count) % targets.sum(axis=1, keepdims=True).clip(1)
    return np.take_along_axis(ranked, ranks, axis=1)
