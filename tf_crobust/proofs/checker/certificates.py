"""Bound a box as a proof says to: one pass for each refinement and each branch, with no search."""

from collections.abc import Iterator

import numpy as np

from tf_crobust.proofs.cells import Claim
from tf_crobust.proofs.certificate import SLOPE_LEVELS, UNSPLIT, Certificate, Method
from tf_crobust.proofs.checker.lines import Choices, Lines, highest
from tf_crobust.proofs.checker.planes import Inputs, PlanarNetwork
from tf_crobust.proofs.program import FLAT_RAMP, LEANING_RAMP

# A pass holds about so many coefficients on the widest node, and at most so many functions.
_VALUES_AT_ONCE, _MOST_FUNCTIONS = 1 << 20, 128


def worst_margins(
    network: PlanarNetwork,
    claim: Claim,
    inputs: Inputs,
    method: Method,
    enough: float,
    certificate: Certificate | None = None,
) -> np.ndarray:
    """A bound on each box's worst margin, which is tightened only until it is below `enough`.

    A certificate is of a single box. Raises `ValueError` if its parts do not fit together.
    """
    lines = Lines(network, inputs, FLAT_RAMP if method == Method.FLAT_LINES else LEANING_RAMP)
    size = int(np.clip(_VALUES_AT_ONCE // np.diff(network.first_units).max(), 1, _MOST_FUNCTIONS))
    refine = certificate and (lambda found: _refine(network, lines, found, certificate, size))
    found, classes = network.planes(inputs, refine), np.arange(network.program.num_classes)
    functions = np.eye(len(classes)) - (classes == claim.label)
    margins = network.margins(found, functions) + claim.lead
    margins[:, ~claim.rivals_among(len(classes))] = -np.inf
    if certificate:
        split = np.full(len(classes), -np.inf)
        for rivals, choices in _branches(certificate, len(classes), size):
            planes = lines.above(found, (classes, functions[rivals].T), choices=choices)
            np.maximum.at(split, rivals, np.nan_to_num(highest(planes), nan=np.inf) + claim.lead)
        margins[0, certificate.rivals] = np.fmin(margins[0], split)[certificate.rivals]
    failing = np.nonzero(~(margins < enough) & (method != Method.INTERVALS))
    for start in range(0, len(failing[0]), size):
        boxes, rivals = (part[start : start + size] for part in failing)
        planes = lines.above(
            found, (classes, functions[rivals].T), boxes if len(margins) > 1 else [0]
        )
        margins[boxes, rivals] = np.fmin(margins[boxes, rivals], highest(planes) + claim.lead)
    return np.nan_to_num(margins, nan=np.inf).max(axis=1)


def _refine(
    network: PlanarNetwork,
    lines: Lines,
    found: list[np.ndarray],
    certificate: Certificate,
    size: int,
) -> None:
    """Replaces those planes of the last node that the certificate lists."""
    first, last = network.first_units[len(found) - 1 : len(found) + 1]
    numbers = np.flatnonzero((certificate.rows >= 2 * first) & (certificate.rows < 2 * last))
    if len(numbers):
        found[-1] = found[-1].copy()
    for start in range(0, len(numbers), size):
        some, choices = numbers[start : start + size], None
        units, sides = np.divmod(certificate.rows[some] - 2 * first, 2)
        if (is_own := np.isin(certificate.tuned_rows, some)).any():
            tuned, places = np.unique(certificate.tuned_units[is_own], return_inverse=True)
            choices = Choices(tuned, np.full((len(tuned), len(some)), np.nan))
            columns = np.searchsorted(some, certificate.tuned_rows[is_own])
            choices.slopes[places, columns] = certificate.tuned_slopes[is_own] / SLOPE_LEVELS
        picked, signs = np.unique(units), 2.0 * sides - 1
        planes = lines.above(found, (picked, (picked[:, None] == units) * signs), choices=choices)
        found[-1][sides, :, 0, units] = (signs * planes).T


def _branches(
    certificate: Certificate, classes: int, size: int
) -> Iterator[tuple[np.ndarray, Choices]]:
    """The rivals and the choices of the branches that are split no further. They cover the box."""
    rivals, units, splits, multipliers = (
        getattr(certificate, n) for n in ("rivals", "units", "splits", "multipliers")
    )
    is_sound = np.isin(rivals, range(classes)).all() and len(np.unique(units)) == len(units)
    if not (
        is_sound and (multipliers >= 0).all() and np.isin(splits, range(UNSPLIT, len(units))).all()
    ):
        raise ValueError("its splits are not of the network's units")
    slopes, places, signs = certificate.slopes, *np.zeros((2, len(rivals), 0), int)
    while count := len(rivals):
        level, splits, depth = splits[:count], splits[count:], places.shape[1]
        if len(level) < count or (places == level[:, None]).any():
            raise ValueError("its splits do not cover a cell")
        leaves = np.flatnonzero(level == UNSPLIT)
        for some in (leaves[start : start + size] for start in range(0, len(leaves), size)):
            own, slopes = np.split(slopes, [len(some) * len(units)])
            weights, multipliers = np.split(multipliers, [len(some) * depth])
            if (own.size, weights.size) != (len(some) * len(units), len(some) * depth):
                raise ValueError("its slopes do not fit its splits")
            shape, at = (len(units), len(some)), (places[some], np.arange(len(some))[:, None])
            choices = Choices(
                units, own.reshape(shape[::-1]).T / SLOPE_LEVELS, *np.zeros((2, *shape))
            )
            choices.signs[at] = signs[some]
            choices.multipliers[at] = weights.reshape(len(some), depth)
            yield rivals[some], choices
        parents = np.flatnonzero(level != UNSPLIT).repeat(2)
        rivals, places = rivals[parents], np.column_stack([places[parents], level[parents]])
        signs = np.column_stack([signs[parents], 1 - 2 * (np.arange(len(parents)) % 2)])
