"""The codes of the nodes of a proof's tree. Any other is an axis to halve: 0 to 2, then 5 on."""

LEAVES = LEAF, REFINED_LEAF = 3, 4
# These two halve a cell's set of whole-pixel shifts, to the right and downwards.
HALVES_SHIFTS = 253, 254
# Only at the root: its one child has the fractions of a pixel as its shifts, and all whole ones.
WHOLE_SHIFTS = 255
# Comes before a node: the windows that intervals prove for its cell need no proof in its halves.
NARROWS_WINDOWS = 252
