"""Check a stored proof again, in NumPy's float64. It shares no arithmetic with the prover.

It allows half of the prover's slack, so that it accepts what float32 proved and still covers the
rounding of the real model.
"""

from collections.abc import Callable, Iterator

import keras
import numpy as np
from scipy import ndimage

from tf_crobust.bounds import operations, pixels, prover, search
from tf_crobust.bounds.prover import Claim
from tf_crobust.evidence.checker_network import CheckedNetwork

_VALUES_AT_ONCE = 1 << 14
_WIDEST_REACH = 4


class Checker:
    """Checks the proofs of one network. `prepare` is as the prover's, but on float64 arrays."""

    def __init__(
        self,
        network: keras.Model,
        image_shape: tuple[int, ...],
        prepare: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self._prepare = prepare
        input_shape = prepare(np.zeros((1, *image_shape))).shape[1:]
        self._network = CheckedNetwork(network, input_shape, operations.ROUNDING / 2)

    def fault(self, claim: Claim, tree: np.ndarray) -> str | None:
        """Why the tree is no proof of the claim; None if it is one."""
        try:
            leaves = list(leaves_of(tree, claim.limits))
        except ValueError as error:
            return str(error)
        size = max(1, _VALUES_AT_ONCE // claim.image.size)
        for centres, radii, refined in leaves:
            for start in range(0, len(centres), size):
                cells = centres[start : start + size], radii[start : start + size]
                holds = self._holds(claim, *cells, refined)
                if not holds.all():
                    return f"the cell around {cells[0][holds.argmin()].tolist()} does not hold"
        return None

    def _holds(
        self, claim: Claim, centres: np.ndarray, radii: np.ndarray, refined: bool
    ) -> np.ndarray:
        low, high = cell_ranges(claim.image, centres, radii, claim.fill)
        slack, enough = prover.PIXEL_SLACK / 2, -prover.MARGIN_SLACK / 2
        low = self._prepare(np.maximum(low - claim.epsilon, 0) - slack)
        high = self._prepare(np.minimum(high + claim.epsilon, 1) + slack)
        return self._network.margins(low, high, claim.label, refined, enough).max(axis=1) < enough


def leaves_of(
    tree: np.ndarray, limits: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """Each level's leaves, as centres and half-widths. Read this way, they tile the limits."""
    centres, radii, read = np.zeros((1, 3)), np.array([limits], np.float64), 0
    while len(centres):
        nodes = tree[read : read + len(centres)]
        read += len(centres)
        if len(nodes) < len(centres) or not np.isin(nodes, range(search.REFINED_LEAF + 1)).all():
            raise ValueError("its cells do not cover the limits")
        for leaf in (search.LEAF, search.REFINED_LEAF):
            yield centres[nodes == leaf], radii[nodes == leaf], leaf == search.REFINED_LEAF
        halved = nodes < search.LEAF
        shift = radii[halved] / 2 * np.eye(3)[nodes[halved]]
        centres = np.stack([centres[halved] - shift, centres[halved] + shift], 1).reshape(-1, 3)
        radii = (radii[halved] - shift).repeat(2, axis=0)
    if read != len(tree):
        raise ValueError("it has cells that lie nowhere")


def cell_ranges(
    image: np.ndarray, centres: np.ndarray, radii: np.ndarray, fill: float
) -> tuple[np.ndarray, np.ndarray]:
    """The range of every pixel over each cell, by SciPy's reads where the surface is extreme."""
    height, width, _ = image.shape
    (theta, dx, dy), (turn, right, down) = centres.T[..., None, None], radii.T[..., None, None]
    cos, sin, turn = np.cos(np.radians(theta)), np.sin(np.radians(theta)), np.radians(turn)
    x, y = (
        np.arange(width) - (width - 1) / 2 - dx,
        np.arange(height)[:, None] - (height - 1) / 2 - dy,
    )
    places = np.array([sin * x + cos * y, cos * x - sin * y])
    shifts = np.array([abs(sin) * right + abs(cos) * down, abs(cos) * right + abs(sin) * down])
    far = abs(places) + shifts
    reach = (
        shifts
        + far[::-1] * turn
        + far * turn**2 / 2
        + pixels.POSITION_SLACK / 2 * max(height, width)
    )
    sizes = np.array([height, width])[:, None, None, None]
    first, last = (np.clip(places + (sizes - 1) / 2 + end, -1, sizes) for end in (-reach, reach))
    knots = int((np.ceil(last) - np.floor(first)).max()) + 1
    if knots > 2 * _WIDEST_REACH:
        return np.zeros((len(centres), *image.shape)), np.ones((len(centres), *image.shape))
    planes = [_plane_ranges(plane, first, last, knots, fill) for plane in np.moveaxis(image, 2, 0)]
    low, high = np.stack(planes, axis=-1)
    return low, high


def _plane_ranges(
    plane: np.ndarray, first: np.ndarray, last: np.ndarray, knots: int, fill: float
) -> np.ndarray:
    framed = np.pad(plane.astype(np.float64), (1, knots), constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(framed, (knots, knots))
    corner = tuple(np.floor(first).astype(int) + 1)
    ranges = np.array([windows.min((2, 3))[corner], windows.max((2, 3))[corner]])
    uneven = ranges[0] < ranges[1]  # Elsewhere, as on a plain background, there is nothing to read.
    start, end = first[:, uneven, None], last[:, uneven, None]
    rows, columns = np.clip(np.floor(start) + np.arange(knots), start, end) + 1
    reads = ndimage.map_coordinates(
        framed, np.broadcast_arrays(rows[:, :, None], columns[:, None]), order=1
    )
    ranges[:, uneven] = reads.min((1, 2)), reads.max((1, 2))
    return ranges
