"""The checker's own passes back through a program, with the usual slopes or with stored ones."""

from typing import Any, NamedTuple

import numpy as np

from tf_crobust.proofs.checker.planes import (
    Inputs,
    PlanarNetwork,
    extremes,
    lean,
    pool_blend,
    share_above,
    spans,
)
from tf_crobust.proofs.checker.steps import AffineMap, MaxPool, picker
from tf_crobust.proofs.program import LEANING_RAMP

# Some units of a node in rising order [U], and the coefficients [U, F] of F functions on them.
Functions = tuple[np.ndarray, np.ndarray]


class Choices(NamedTuple):
    """What each of F functions does at the ReLUs' `units` [U]. The others are [U, F].

    Args:
        slopes: of the lower line, from 0 for the leak to 1. NaN stands for the usual one.
        signs: 1 or −1 where the bound covers only inputs of that sign, and else 0.
        multipliers: of those conditions.
    """

    units: np.ndarray
    slopes: np.ndarray
    signs: Any = None
    multipliers: Any = None


class Lines:
    """Linear bounds, on the planes that have been found so far for a batch of boxes."""

    def __init__(self, network: PlanarNetwork, inputs: Inputs, ramp: float = LEANING_RAMP) -> None:
        self._network, self._inputs, self._ramp = network, inputs, ramp
        self._of_nodes: dict[int, tuple[np.ndarray, ...]] = {}

    def above(
        self,
        found: list[np.ndarray],
        functions: Functions,
        boxes: Any = slice(None),
        choices: Choices | None = None,
    ) -> np.ndarray:
        """[1 + P, F]: a plane above each function of the last node that was found.

        Args:
            boxes: the box of each function, unless there is only one.
        """
        pending, constant = {len(found) - 1: functions}, 0.0
        while place := max(pending):
            (step, sources), (units, a) = self._network.steps[place], pending.pop(place)
            parts = [part[units][..., boxes] for part in self._of_node(place, found)]
            constant = constant + _dot(abs(a), parts[0])
            if isinstance(step, AffineMap):
                constant = (
                    constant + np.broadcast_to(step.offset, found[place].shape[-1])[units] @ a
                )
                units, a = step.back(units, a)
            elif isinstance(step, MaxPool):
                constant = constant + _dot(a.clip(min=0), parts[1])
                read, where = np.unique(step.windows.T[units], return_inverse=True)
                spread = (a[:, None] * parts[2]).reshape(where.size, -1)
                units, a = read, picker(where.ravel(), len(read)).T @ spread
            else:
                a, lifted = self._through_relu(place, units, a, parts, choices)
                constant = constant + lifted
            for source in sources:
                is_own = units < (size := found[source].shape[-1])
                own = (units, a) if is_own.all() else (units[is_own], a[is_own])
                pending[source] = _added(pending[source], own) if source in pending else own
                units, a = units[~is_own] - size, a[~is_own]
        units, a = pending[0]
        planes = self._reached(self._inputs.planes, units, a, boxes)
        if self._inputs.noiseless is not None:
            ball = self._reached(self._inputs.noiseless, units, a, boxes)
            ball[0] += self._inputs.radius * np.linalg.norm(a, axis=0)
            planes = np.where(highest(ball) < highest(planes), ball, planes)
        planes[0] += constant
        return planes

    def _reached(
        self, planes: np.ndarray, units: np.ndarray, a: np.ndarray, boxes: Any
    ) -> np.ndarray:
        rising, falling, pairs = a.clip(min=0), a.clip(max=0), planes.transpose(1, 0, 3, 2)
        return np.array(
            [
                _dot(falling, low[units][:, boxes]) + _dot(rising, high[units][:, boxes])
                for low, high in pairs
            ]
        )

    def _of_node(self, place: int, found: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The slack for rounding, and then the parts of its lines, each as [units, ..., N]."""
        if place not in self._of_nodes:
            step, given = self._network.steps[place][0], self._network.read_by(place, found)
            parts = [self._network.error(place, given) + np.zeros(found[place].shape[2:])]
            if isinstance(step, MaxPool):
                parts += pool_blend(step, *given)[::-1]
            elif not isinstance(step, AffineMap):
                low, high = extremes(given)
                chord = step.leak + (1 - step.leak) * share_above(low, high)
                parts += [step.lift(chord, low, high), chord, lean(low, high, self._ramp)]
            self._of_nodes[place] = tuple(np.ascontiguousarray(part.T) for part in parts)
        return self._of_nodes[place]

    def _through_relu(
        self,
        place: int,
        units: np.ndarray,
        a: np.ndarray,
        parts: list[np.ndarray],
        choices: Choices | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients on its inputs, and what its upper lines add."""
        (_, lift, chord, usual), leak = parts, self._network.steps[place][0].leak  # type: ignore[union-attr]
        rising = a.clip(min=0)
        carried = rising * chord + (a - rising) * (leak + (1 - leak) * usual)
        if choices:
            numbers = units + self._network.first_units[place]
            _, here, chosen = np.intersect1d(numbers, choices.units, return_indices=True)
            slopes = np.where(np.isnan(choices.slopes[chosen]), usual[here], choices.slopes[chosen])
            pushes = 0.0
            if choices.signs is not None:
                # On one side of zero a ReLU is a line, and sign · input is not negative.
                signs = choices.signs[chosen]
                slopes = np.where(signs, signs > 0, slopes)
                pushes = signs * choices.multipliers[chosen]
                rising[here] *= signs == 0
            falling = (a[here] - rising[here]) * (leak + (1 - leak) * slopes)
            carried[here] = rising[here] * chord[here] + falling + pushes
        return carried, _dot(rising, lift)


def highest(planes: np.ndarray) -> np.ndarray:
    """[F]: the most that each of these planes [1 + P, F] reaches."""
    return spans(planes[:, None])[1, 0]


def _dot(a: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values[:, 0] @ a if values.shape[1] == 1 else np.einsum("uf,uf->f", a, values)


def _added(first: Functions, second: Functions) -> Functions:
    if np.array_equal(first[0], second[0]):
        return first[0], first[1] + second[1]
    units = np.union1d(first[0], second[0])
    total = np.zeros((len(units), first[1].shape[1]))
    for own, a in (first, second):
        total[np.searchsorted(units, own)] += a
    return units, total
