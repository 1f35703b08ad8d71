"""Check a stored proof again, in NumPy's float64. It shares no arithmetic with the prover.

It allows half of the prover's slack, so that it accepts what float32 proved and still covers the
rounding of the real model.
"""

from collections.abc import Callable, Iterator

import keras
import numpy as np

from tf_crobust.bounds import operations, pixels, prover, search
from tf_crobust.bounds.prover import Claim
from tf_crobust.evidence.checker_network import CheckedNetwork
from tf_crobust.evidence.checker_pixels import cell_ranges

_VALUES_AT_ONCE = 1 << 14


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
            leaves = list(leaves_of(tree, claim.space.ends))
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
        low, high = cell_ranges(claim.image, centres, radii, claim.fill, claim.space)
        slack, enough = pixels.PIXEL_SLACK / 2, -prover.MARGIN_SLACK / 2
        low = self._prepare(np.maximum(low - claim.epsilon, 0) - slack)
        high = self._prepare(np.minimum(high + claim.epsilon, 1) + slack)
        return self._network.margins(low, high, claim.label, refined, enough).max(axis=1) < enough


def leaves_of(tree: np.ndarray, ends: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """Each level's leaves, as centres and half-widths. Read this way, they tile the limits."""
    centres, radii = (ends[1:] + ends[:1]) / 2, (ends[1:] - ends[:1]) / 2
    axes, leaves, read = ends.shape[1], (search.LEAF, search.REFINED_LEAF), 0
    while len(centres):
        nodes = tree[read : read + len(centres)]
        read += len(centres)
        if len(nodes) < len(centres) or not np.isin(nodes, range(axes + 2)).all():
            raise ValueError("its cells do not cover the limits")
        for leaf in leaves:
            yield centres[nodes == leaf], radii[nodes == leaf], leaf == search.REFINED_LEAF
        halved = ~np.isin(nodes, leaves)
        axis = np.where(nodes > search.REFINED_LEAF, nodes - 2, nodes)[halved]
        shift = radii[halved] / 2 * np.eye(axes)[axis]
        centres = np.stack([centres[halved] - shift, centres[halved] + shift], 1).reshape(-1, axes)
        radii = (radii[halved] - shift).repeat(2, axis=0)
    if read != len(tree):
        raise ValueError("it has cells that lie nowhere")
