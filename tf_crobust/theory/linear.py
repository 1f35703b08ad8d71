"""The exact adversary of sign(w·x), and training against it.

Examples come as y·x, so that one is correct when its margin is above zero. RT may swap X₀ with one
of X₁ … X_N.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from tf_crobust.errors import check_choice
from tf_crobust.threat import THREATS

SETTINGS = ("clean", *THREATS)
# Sharp enough that the loss follows the accuracy, for weights of length 1.
_SHARPNESS = 2.0
_ITERATIONS = 150


class _Move(NamedTuple):
    """For each example: the margin left, the place that X₀ went to, and whether noise was added."""

    margin: np.ndarray
    place: np.ndarray
    noisy: np.ndarray


def _worst_move(
    weights: np.ndarray, signed: np.ndarray, threat: str, epsilon: float, swaps: int
) -> _Move:
    check_choice("threat", threat, SETTINGS)
    reach = 1 if threat in ("clean", "linf") else swaps + 1
    by_place = (weights[0] - weights[:reach]) * (signed[:, :reach] - signed[:, :1])
    place, by_swap = by_place.argmin(axis=1), by_place.min(axis=1)
    by_noise = -epsilon * np.abs(weights).sum()
    noisy = np.full(len(signed), threat in ("linf", "composition"))
    if threat == "union":
        noisy = by_noise < by_swap
        place, by_swap = place * ~noisy, by_swap * ~noisy
    return _Move(signed @ weights.astype(signed.dtype) + by_swap + by_noise * noisy, place, noisy)


def worst_margin(
    weights: np.ndarray, signed: np.ndarray, threat: str, epsilon: float, swaps: int
) -> np.ndarray:
    """The least y·w·x' over all x' that the threat allows, for each example."""
    return _worst_move(weights, signed, threat, epsilon, swaps).margin


def accuracy(
    weights: np.ndarray, signed: np.ndarray, threat: str, epsilon: float, swaps: int
) -> float:
    """The share of examples that no allowed change makes wrong."""
    return float((worst_margin(weights, signed, threat, epsilon, swaps) > 0).mean())


def fit(signed: np.ndarray, threat: str, epsilon: float, swaps: int) -> np.ndarray:
    """Weights of length 1, trained on the logistic loss of the worst margin.

    Left free, the weights would shrink to nothing wherever no classifier beats chance.
    """
    count, dimension = signed.shape
    rows = np.arange(count)

    def loss(parts: np.ndarray) -> tuple[float, np.ndarray]:
        # The weights are a positive part less a negative one, which makes ‖w‖₁ smooth.
        length = np.linalg.norm(parts[:dimension] - parts[dimension:])
        weights = (parts[:dimension] - parts[dimension:]) / length
        move = _worst_move(weights, signed, threat, epsilon, swaps)
        overlap = (parts.sum() / length - np.abs(weights).sum()) * epsilon * move.noisy
        margin = move.margin - overlap
        pull = _SHARPNESS * special.expit(-_SHARPNESS * margin) / count
        moved = pull * (signed[rows, move.place] - signed[:, 0])
        along = pull.astype(signed.dtype) @ signed - np.bincount(move.place, moved, dimension)
        along[0] += moved.sum()
        along -= (pull @ margin) * weights
        slope = epsilon * (pull @ move.noisy) - np.concatenate([along, -along])
        return np.logaddexp(0, -_SHARPNESS * margin).mean(), slope / length

    # The loss is not convex: start from all features, from those that RT reaches, and from one.
    places, reach = np.arange(dimension), 0 if threat in ("clean", "linf") else swaps
    starts = np.array([places >= 0, places <= reach, places == dimension - 1], float)
    fits = [
        optimize.minimize(
            loss,
            np.concatenate([start / np.linalg.norm(start), np.zeros(dimension)]),
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(0, np.inf),
            options={"maxiter": _ITERATIONS},
        )
        for start in starts
    ]
    parts = min(fits, key=lambda found: found.fun).x
    weights = parts[:dimension] - parts[dimension:]
    return weights / np.linalg.norm(weights)
