"""The checker's own reading of what the network may be given over some cells."""

import numpy as np

from tf_crobust.networks import CentredWindow
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.checker import windows
from tf_crobust.proofs.checker.pixels import cell_bounds
from tf_crobust.proofs.checker.planes import Inputs, blended
from tf_crobust.proofs.rounding import PIXEL_SLACK


class CellInputs:
    """The pixels of a batch of cells, with the noise.

    Args:
        margin: how far the cells' whole-pixel shifts go.
        first_order: whether the pixels get planes too, which also narrow their ranges.
    """

    def __init__(
        self,
        claim: Claim,
        cells: CellBatch,
        window: CentredWindow | None,
        margin: int,
        first_order: bool,
    ) -> None:
        self._claim, self._cells, self._window, self._margin = claim, cells, window, margin
        names = tuple(claim.space.names[axis] for axis in claim.sloped_axes if first_order)
        self._ranges, found = cell_bounds(
            claim.image, *cells[:2], claim.fill, claim.space, margin, names
        )
        self._planes, self._known = None, dict[bool, np.ndarray]()
        if found:
            low, high = self._ranges
            self._ranges = np.array(
                [
                    np.maximum(low, found.centre - found.reach),
                    np.minimum(high, found.centre + found.reach),
                ]
            )
            slopes = [found.slopes[name] for name in names]
            self._planes = np.array(
                [[found.centre + side * found.radius, *slopes] for side in (-1, 1)]
            )

    def open_windows(self) -> tuple[np.ndarray, np.ndarray]:
        """The cell and the offset of each window that can occur, and is not yet proved."""
        rows = np.arange(len(self._cells.centres))
        offsets = np.zeros((len(self._cells.centres), 2), int)
        if self._window:
            ranges = self._noisy(False)[:, 0, ..., 0]
            rows, offsets = windows.possible(self._window, ranges, self._cells.shifts, self._margin)
        is_open = self._cells.windows_open(rows, offsets)
        return rows[is_open], offsets[is_open]

    def of(self, rows: np.ndarray, offsets: np.ndarray, slopes: bool = False) -> Inputs:
        """Those windows of those cells."""

        def flat(planes: np.ndarray) -> np.ndarray:
            return planes.reshape(*planes.shape[:3], -1)

        noisy, is_ball = self._noisy(slopes), self._claim.norm == "l2"
        if self._window:
            return Inputs(flat(windows.cut(self._window, noisy, rows, offsets)))
        noiseless = flat(self._with_noise(0, slopes)[:, :, rows]) if is_ball else None
        return Inputs(flat(noisy[:, :, rows]), noiseless, self._claim.epsilon)

    def _noisy(self, slopes: bool) -> np.ndarray:
        """Behind a window, with zeros for what the whole shifts cut off."""
        if slopes not in self._known:
            planes, shifts = self._with_noise(self._claim.epsilon, slopes), self._cells.shifts
            self._known[slopes] = (
                windows.in_frame(planes, shifts, self._margin) if self._window else planes
            )
        return self._known[slopes]

    def _with_noise(self, epsilon: float, slopes: bool) -> np.ndarray:
        sides = np.reshape([-1, 1], (2, 1, 1, 1, 1))
        ranges = ((self._ranges + sides * epsilon).clip(0, 1) + sides * PIXEL_SLACK / 2)[:, None]
        if self._planes is None or not slopes:
            return ranges
        planes = self._planes.copy()
        planes[:, 0] += sides * (epsilon + PIXEL_SLACK / 2)
        return blended(planes, ranges)
