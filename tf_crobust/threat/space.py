"""All the transforms that a threat allows: a box with one axis for each parameter."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tf_crobust.threat.family import BuiltIn, Geometric, Transform, with_columns

# Sobol's points are spread so much wider, to put many on the faces, where most worst cases lie.
_WIDENING = 1.3


class TransformSpace:
    """A transform is a row [P] with a value for each parameter, and a row of zeros does nothing.

    Attributes:
        names: of the parameters.
        ends: [2, P] in float64, the least and the greatest value of each. `low` and `high` are
            the same in float32, and `radius` is half of the way between them.
        is_geometric: whether each parameter moves pixels.
        is_discrete: whether it does nothing new between its `stops`.
        is_place: whether it only says where its family acts, and so does nothing alone.
    """

    def __init__(self, families: Sequence[Transform], ends: Sequence[tuple[float, float]]) -> None:
        self.families = tuple(families)
        self.names = tuple(name for family in families for name in family.parameters)
        self.ends = np.array(ends, np.float64).T
        self.low, self.high = self.ends.astype(np.float32)
        self.radius = (self.high - self.low) / 2
        self.is_geometric = np.array(
            [isinstance(family, Geometric) for family in families for _ in family.parameters]
        )
        places = [name for f in families if isinstance(f, BuiltIn) for name in f.places]
        self.is_place = np.array([name in places for name in self.names])
        self.is_discrete = np.array(
            [isinstance(f, BuiltIn) and f.is_discrete for f in families for _ in f.parameters]
        )

    @functools.cached_property
    def stretch(self) -> float:
        """The most by which its geometric families enlarge a small step of an output position."""
        return math.prod(
            family.stretch(self.ends[1, self.names.index(family.parameters[0])])
            for family in self.families
            if isinstance(family, Geometric)
        )

    @property
    def moves(self) -> bool:
        """Whether it holds more than the identity."""
        return bool(self.radius.any())

    def identity(self, *shape: int) -> np.ndarray:
        """Rows of zeros: [*shape, P]."""
        return np.zeros((*shape, len(self.names)), np.float32)

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """Rows of the first parameters alone, with zeros for the others."""
        rest = self.identity(*rows.shape[:-1])[..., rows.shape[-1] :]
        return np.concatenate([rows, rest], axis=-1, dtype=np.float32)

    def at(self, shares: np.ndarray | float) -> np.ndarray:
        """The rows at these places, which run from −1 at the low end to 1 at the high one."""
        return (self.low + self.high) / 2 + shares * self.radius

    def clip(self, rows: np.ndarray) -> np.ndarray:
        """The nearest allowed rows."""
        return rows.clip(self.low, self.high).astype(np.float32)

    def contains(self, rows: np.ndarray) -> np.ndarray:
        """Whether each row is allowed."""
        return np.asarray(((rows >= self.low) & (rows <= self.high)).all(axis=-1))

    def lattice(self, counts: Sequence[int]) -> np.ndarray:
        """So many even steps along each axis, without repeats. An axis of one step stays at 0."""
        axes = [
            np.unique(np.linspace(low, high, count) if count > 1 else 0.0) + 0.0
            for low, high, count in itertools.zip_longest(
                self.low.tolist(), self.high.tolist(), counts, fillvalue=1
            )
        ]
        return np.array(list(itertools.product(*axes)), np.float32)

    def spread(self, count: int) -> np.ndarray:
        """So many rows: a quarter at most are corners, and Sobol's sequence fills in the rest."""
        from scipy.stats import qmc  # It takes a second to import.

        varies = self.radius > 0
        corners = min(count // 4, 2 ** int(varies.sum()))
        draws = 2 * qmc.Sobol(int(varies.sum()), seed=0).random_base2(count.bit_length()) - 1
        signs = np.sign(draws)
        firsts = np.sort(np.unique(signs, axis=0, return_index=True)[1])[:corners]
        shares = self.identity(count)
        shares[:, varies] = np.vstack([signs[firsts], _WIDENING * draws[: count - len(firsts)]])
        return self.clip(self.at(shares))

    def stops(self, image_shape: Sequence[int]) -> np.ndarray:
        """How many even steps to try along each axis that no gradient leads along; else 0."""
        counts = np.zeros(len(self.names), int)
        for family, columns in with_columns(self.families):
            if isinstance(family, BuiltIn) and (limit := self.ends[1, columns.start]):
                counts[columns] = family.stops(limit, image_shape) or 0
        return counts

    def pixels_per_unit(self, image_shape: Sequence[int]) -> np.ndarray:
        """The shift in pixels that changes an image about as much as one unit of each parameter."""
        each = [family.pixels_per_unit(max(image_shape[:2])) for family in self.families]
        return np.concatenate(each, dtype=np.float32)
