"""The codes of the nodes of a proof's tree. Any other is an axis to halve: 0 to 2, then 5 on."""

import numpy as np

# Each window that can occur in the cell is among the proof's boxes, for it or for a cell above.
LEAF = 251
# These two halve a cell's set of whole-pixel shifts, to the right and downwards.
HALVES_SHIFTS = 253, 254
# Only at the root: its one child has the fractions of a pixel as its shifts, and all whole ones.
WHOLE_SHIFTS = 255
# Proofs up to 0.4 list no boxes. Their leaves hold on intervals, as they are or refined by CROWN.
INTERVAL_LEAVES = INTERVAL_LEAF, CROWN_LEAF = 3, 4
# In those it comes before a node: windows that intervals prove there need no proof in its halves.
NARROWS_WINDOWS = 252


def halving(axes: np.ndarray) -> np.ndarray:
    """The codes that halve these axes."""
    return np.where(axes < INTERVAL_LEAF, axes, axes + len(INTERVAL_LEAVES)).astype(np.uint8)
