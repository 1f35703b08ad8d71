"""One strong feature among many weak ones."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class Distribution:
    """y is ±1; X₀ is y with probability `p`, else −y; the other features are N(ηy, 1)."""

    dimension: int
    p: float
    eta: float

    @property
    def epsilon(self) -> float:
        """The noise budget, which is enough to turn every weak feature around."""
        return 2 * self.eta

    @property
    def fewest_swaps_for_chance(self) -> int:
        """The least N with η(N + 2) ≥ 1, from which on the theorem holds."""
        return max(0, math.ceil(1 / self.eta - 2))

    def sample(self, count: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Features [count, d] and labels [count]."""
        labels = generator.choice(np.array([-1, 1], np.float32), count)
        features = generator.standard_normal((count, self.dimension), np.float32)
        features += np.float32(self.eta) * labels[:, None]
        features[:, 0] = np.where(generator.random(count) < self.p, labels, -labels)
        return features, labels
