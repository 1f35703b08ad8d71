"""Tighten the planes of the units whose sign is open, by passes back to the input."""

import math

import numpy as np

from tf_crobust.proofs.certificate import Certificate
from tf_crobust.proofs.prover.network import Propagation
from tf_crobust.proofs.prover.operations import Maximum, Rearranged, Rectified
from tf_crobust.proofs.prover.planes import OWN_ROUNDINGS, Planes
from tf_crobust.proofs.prover.slopes import in_levels, optimised
from tf_crobust.proofs.prover.substitution import Substitution, highest
from tf_crobust.proofs.rounding import worst_share

# A unit gains little if its two planes lie closer together than this share of its range.
_LOOSE = 0.1
# More would lie farther apart, and so read more of the image together.
_UNITS_AT_ONCE = 48


class Refinement:
    """Refines the nodes of one box as a `Propagation` reaches them.

    Args:
        steps: that each pass back takes on its slopes.
    """

    def __init__(self, steps: int = 0) -> None:
        self._steps, self._parts, self._count = steps, [Certificate()[:4]], 0

    @property
    def certificate(self) -> Certificate:
        """What it has done so far."""
        return Certificate(*map(np.concatenate, zip(*self._parts, strict=True)))

    def __call__(self, found: Propagation, place: int) -> None:
        planes, batch = found.planes[place], min(found.network.batch, _UNITS_AT_ONCE)
        units = np.flatnonzero(_is_open(found, place))
        ends = planes.ends.reshape(*planes.ends.shape[:2], -1).copy()
        reader = found.network.operations[found.network.refinable[place]]
        for some in np.array_split(units, math.ceil(len(units) / batch)) if len(units) else ():
            self._tighten(found, place, ends, some, 1)
            # A unit that is surely off needs no lower plane, unless its ReLU leaks.
            if isinstance(reader, Rectified) and not reader.leak:
                some = some[highest(ends[1][:, some]) > 0]
            if len(some):
                self._tighten(found, place, ends, some, 0)
        found.planes[place] = Planes(ends.reshape(planes.ends.shape))

    def _tighten(
        self, found: Propagation, place: int, ends: np.ndarray, units: np.ndarray, side: int
    ) -> None:
        """Replaces their planes on one side of `ends` [2, 1 + P, units], where that gains."""
        sign = 2 * side - 1
        substitution, functions = _picking(found, place, units, sign)
        slopes = usual = in_levels(substitution.slopes)
        if self._steps:
            above, slopes, _ = optimised(substitution, functions, self._steps)
            is_tuned = (slopes != usual) | (substitution.slopes % 1 > 0)
        else:
            above, is_tuned = substitution.bound(functions), np.zeros((0, len(units)), bool)
        above[0] += worst_share(OWN_ROUNDINGS) * abs(above).sum(axis=0)
        kept = np.flatnonzero(highest(above) < highest(sign * ends[side][:, units]))
        ends[side][:, units[kept]] = sign * above[:, kept]
        rows = 2 * (found.network.first_units[place] + units[kept]) + side
        tuned, opened = np.nonzero(is_tuned[:, kept].T)
        stored = substitution.units[opened], slopes[opened, kept[tuned]]
        self._parts.append((rows, tuned + self._count, *stored))
        self._count += len(kept)


def _is_open(found: Propagation, place: int) -> np.ndarray:
    """Which units of a node leave their ReLU's sign open, or which of a window is the greatest."""
    planes, reader = found.planes[place], found.network.operations[found.network.refinable[place]]
    low, high = planes.low, planes.high
    if isinstance(reader, Maximum):
        shares = reader.lines(planes).gains
        ones = np.ones((*reader.shape, 1), np.float32)
        is_open = reader.transposed(ones, shares * (1 - shares)) > 0
    else:
        is_open = (low < 0) & (high > 0)
    return is_open & (planes.ends[1, 0] - planes.ends[0, 0] > _LOOSE * (high - low))


def _picking(
    found: Propagation, place: int, units: np.ndarray, sign: int
) -> tuple[Substitution, np.ndarray]:
    """Functions that each pick one unit, within the smallest crop that holds them all."""
    shape = found.network.program.nodes[place].shape
    spots, crop = np.array(np.unravel_index(units, shape)), None
    # A rearrangement has no part that reads only a part of its input.
    if len(shape) == 3 and not isinstance(found.network.operations[place], Rearranged):
        crop = tuple(slice(int(axis.min()), int(axis.max()) + 1) for axis in spots[:2])
        spots[:2] -= spots[:2].min(axis=1, keepdims=True)
        shape = *(spots[:2].max(axis=1) + 1), shape[2]
    functions = np.zeros((*shape, len(units)), np.float32)
    functions[*spots, np.arange(len(units))] = sign
    return Substitution(found, place, crop), functions
