"""Lower a bound by steps on the ReLUs' slopes, and on the multipliers of any splits."""

from typing import Any, NamedTuple

import numpy as np

from tf_crobust.proofs.certificate import SLOPE_LEVELS
from tf_crobust.proofs.prover.substitution import Splits, Substitution, highest

# Adam's first step, as a share of a slope's range or of a split unit's coefficient, and its decay.
_RATE, _DECAY = 0.3, 0.9
# A branch starts from slopes that are good already, so their steps are so many times smaller.
_SETTLED = 2
_MOMENTUM, _MEMORY = 0.5, 0.9


class Optimised(NamedTuple):
    """The best that was met for each of N functions.

    Args:
        planes: [1 + P, N], above the functions.
        slopes: [U, N], in `SLOPE_LEVELS`.
        multipliers: [D, N].
    """

    planes: np.ndarray
    slopes: np.ndarray
    multipliers: np.ndarray


def in_levels(slopes: np.ndarray) -> np.ndarray:
    """Slopes from 0 to 1, as a certificate stores them."""
    return np.rint(slopes * SLOPE_LEVELS).astype(np.uint8)


def optimised(
    substitution: Substitution,
    functions: np.ndarray,
    steps: int,
    slopes: np.ndarray | None = None,
    splits: Splits | None = None,
    enough: float = -np.inf,
) -> Optimised:
    """Adam, from those slopes or the usual ones. It stops once every bound is below `enough`."""
    count = functions.shape[-1]
    start = in_levels(substitution.slopes) if slopes is None else slopes
    levels = np.broadcast_to(start, (len(start), count)).astype(np.float32)
    multipliers = splits.multipliers if splits else np.zeros((0, count), np.float32)
    best = Optimised(np.full((1, count), np.inf), levels.astype(np.uint8), multipliers)
    of_slopes, of_multipliers, scale = _Adam(), _Adam(), None
    for step in range(steps + 1):
        stored, given = np.rint(levels), splits and splits._replace(multipliers=multipliers)
        planes = substitution.bound(functions, stored * np.float32(1 / SLOPE_LEVELS), given)
        is_best = highest(planes) < highest(best.planes)
        met = (planes, stored.astype(np.uint8), multipliers)
        best = Optimised(*(np.where(is_best, *pair) for pair in zip(met, best, strict=True)))
        if step == steps or (highest(best.planes) < enough).all():
            break
        inputs, rate = substitution.unit_inputs(), _RATE * _DECAY**step
        if splits:
            at = splits.places, np.arange(count)
            scale = abs(substitution.coefficients[at]) if scale is None else scale
            change = rate * scale * of_multipliers(splits.signs * inputs[at])
            multipliers = np.maximum(multipliers - change, 0)
        inputs *= substitution.falling
        levels -= of_slopes(inputs, rate * SLOPE_LEVELS / (_SETTLED if splits else 1))
        levels.clip(0, SLOPE_LEVELS, out=levels)
    return best


class _Adam:
    """Turns each gradient into a step whose entries are at most about `rate` in size."""

    def __init__(self) -> None:
        self._steps = 0
        self._mean: Any = 0.0
        self._square: Any = 1e-30

    def __call__(self, gradient: np.ndarray, rate: float = 1.0) -> np.ndarray:
        self._steps += 1
        self._mean = _MOMENTUM * self._mean + gradient
        self._square = _MEMORY * self._square + gradient * gradient
        means, squares = ((1 - kept**self._steps) / (1 - kept) for kept in (_MOMENTUM, _MEMORY))
        return self._mean * (rate * squares**0.5 / means) / np.sqrt(self._square)
