"""Branch and bound on the signs of units, within one box, as β-CROWN does (Wang et al., 2021)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tf_crobust.proofs.certificate import UNSPLIT, Certificate
from tf_crobust.proofs.prover.budget import Budget
from tf_crobust.proofs.prover.slopes import optimised
from tf_crobust.proofs.prover.substitution import Splits, Substitution, highest

# Steps on the slopes of a root, and on those of a branch, which starts from its parent's.
_ROOT_STEPS, _BRANCH_STEPS = 15, 2
# A tree of this width that keeps growing is taken to grow for so many more levels.
_WIDE, _LEVELS_AHEAD = 64, 4


class _Branches(NamedTuple):
    """Each has a rival [N], its parent's bound [N], slopes [U, N], and the fields of `Splits`."""

    rivals: np.ndarray
    bounds: np.ndarray
    slopes: np.ndarray
    places: np.ndarray
    signs: np.ndarray
    multipliers: np.ndarray

    def take(self, chosen: np.ndarray) -> "_Branches":
        return _Branches(*(part.take(chosen, axis=-1) for part in self))


class Branching:
    """Tries to bring some margins of one box below `enough`.

    Args:
        functions: [classes, classes], the margin of each rival as a function of the scores.
        corners: is given the inputs [..., N] and the rivals [N] of branches that failed. It may
            raise, if it finds that no bound can hold.

    Attributes:
        is_complete: whether a branch failed that had no unit left to split.
    """

    def __init__(
        self,
        substitution: Substitution,
        functions: np.ndarray,
        enough: float,
        batch: int,
        corners: Callable[[np.ndarray, np.ndarray], None] | None = None,
    ) -> None:
        self._substitution, self._functions = substitution, functions
        self._enough, self._batch, self._corners = enough, batch, corners
        self.is_complete = False

    def certificate(
        self, rivals: np.ndarray, slopes: np.ndarray, budget: Budget, allowance: float
    ) -> Certificate | None:
        """The splits that beat these rivals, from those slopes and within so many passes."""
        none, limit = np.zeros((0, len(rivals)), np.float32), budget.spent + allowance
        slopes = slopes.repeat(len(rivals), axis=1)
        branches = _Branches(rivals, np.zeros(len(rivals)), slopes, none.astype(int), none, none)
        levels, leaves = [], []
        while count := len(branches.rivals):
            before = budget.spent
            branches, places = self._bounded(branches)
            fails = ~(branches.bounds < self._enough)
            self.is_complete = bool((places[fails] < 0).any())
            growth = 2 * fails.mean()
            ahead = np.arange(1, 1 + (_LEVELS_AHEAD if count >= _WIDE else 1))
            cost = (budget.spent - before) * (growth**ahead).sum()
            if fails.any() and (self.is_complete or budget.spent + cost > limit):
                return None
            levels.append(np.where(fails, places, UNSPLIT))
            leaves.append(branches.take(np.flatnonzero(~fails)))
            branches = _children(branches, np.flatnonzero(fails), places)
        return Certificate(
            rivals=rivals,
            units=self._substitution.units,
            splits=np.concatenate(levels),
            slopes=np.concatenate([each.slopes.T.ravel() for each in leaves]),
            multipliers=np.concatenate([each.multipliers.T.ravel() for each in leaves]),
        )

    def _bounded(self, branches: _Branches) -> tuple[_Branches, np.ndarray]:
        """The branches with their best bounds, and the unit to split in each, or −1."""
        substitution, count = self._substitution, len(branches.rivals)
        order, parts = np.argsort(-branches.bounds, kind="stable"), list[tuple]()
        for chosen in np.array_split(order, math.ceil(count / self._batch)):
            rivals, _, slopes, *given = branches.take(chosen)
            splits = Splits(*given) if len(given[0]) else None
            steps, functions = _BRANCH_STEPS if splits else _ROOT_STEPS, self._functions[:, rivals]
            found = optimised(substitution, functions, steps, slopes, splits, self._enough)
            bounds = highest(found.planes)
            if self._corners and not parts and (fails := ~(bounds < self._enough)).any():
                self._corners(substitution.corner()[..., fails], rivals[fails])
            parts.append((bounds, found.slopes, found.multipliers, self._loosest(given[0])))
        bounds, slopes, multipliers, places = (
            np.concatenate(part, axis=-1).take(np.argsort(order), axis=-1)
            for part in zip(*parts, strict=True)
        )
        return branches._replace(bounds=bounds, slopes=slopes, multipliers=multipliers), places

    def _loosest(self, split: np.ndarray) -> np.ndarray:
        """The open unit whose upper line adds most to each bound (Bunel et al., 2020)."""
        coefficients, lifts = self._substitution.coefficients, self._substitution.lifts
        # A lower line loses nothing once its slope is the best, so those units come last.
        losses = np.vstack(
            [np.maximum(coefficients, -1e-3 * coefficients) * lifts, np.zeros(split.shape[1])]
        )
        losses[split, np.arange(split.shape[1])] = 0
        return np.where(losses.max(axis=0) > 0, losses.argmax(axis=0), -1)


def _children(branches: _Branches, parents: np.ndarray, places: np.ndarray) -> _Branches:
    """The two halves of each of those branches, in turn."""
    pairs = branches.take(parents.repeat(2))
    signs = np.tile(np.array([1, -1], np.float32), len(parents))
    return pairs._replace(
        places=np.vstack([pairs.places, places[parents].repeat(2)]),
        signs=np.vstack([pairs.signs, signs]),
        multipliers=np.vstack([pairs.multipliers, 0 * abs(signs)]),
    )
