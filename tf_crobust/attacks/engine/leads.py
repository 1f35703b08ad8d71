"""What one stage of an attack hands on to the next."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tf_crobust.attacks.engine.candidates import Candidates


class Scan(NamedTuple):
    """What a scan learnt of each example. Rows are whole only for examples that it did not break.

    Args:
        transforms: [G, P].
        margin: [N, G].
        targets: [N, T], the wrong classes that came nearest to winning, nearest first.
        target_transforms: [N, T, P], where each did so.
        farthest: [N, P], the transform of highest KL from the clean prediction, if asked for.
    """

    examples: np.ndarray
    transforms: np.ndarray
    margin: np.ndarray
    targets: np.ndarray
    target_transforms: np.ndarray
    farthest: np.ndarray

    def of(self, examples: np.ndarray) -> "Scan":
        """The rows of some of its examples."""
        rows = np.searchsorted(self.examples, examples)
        return Scan(examples, self.transforms, *(part[rows] for part in self[2:]))

    @property
    def worst(self) -> np.ndarray:
        """Each example's transform of highest margin."""
        return self.transforms[self.margin.argmax(axis=1)]

    def diverse(self, radius: np.ndarray, count: int, apart: float = 0.55) -> np.ndarray:
        """Each example's `count` worst transforms, passing over near neighbours: [N, count, P].

        Args:
            apart: how near is too near, as a distance in which each parameter's radius is 1.
        """
        scaled = self.transforms / np.maximum(radius, 1e-9)
        lengths = (scaled**2).sum(axis=1)
        score = self.margin.argsort(axis=1, kind="stable").argsort(axis=1).astype(np.float32)
        picks = []
        for _ in range(min(count, len(scaled))):
            pick = score.argmax(axis=1)
            squares = lengths[pick, None] + lengths - 2 * scaled[pick] @ scaled.T
            score -= len(scaled) * (squares < apart**2)
            score[np.arange(len(pick)), pick] = -np.inf
            picks.append(pick)
        return self.transforms[np.stack(picks, axis=1)]


@dataclasses.dataclass
class Leads:
    """Each is None until a stage has found it.

    Args:
        around: [N, P], a transform of each image, around which to add noise.
        scan: the margins at fixed transforms.
        best: the best point of each example that stands.
        doubtful: the points of a brief Square that did as well as the gradients.
    """

    around: np.ndarray | None = None
    scan: Scan | None = None
    best: Candidates | None = None
    doubtful: Candidates | None = None
