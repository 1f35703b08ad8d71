"""What a search may spend, counted in passes through the network and so alike on any machine."""

import math
from concurrent.futures import CancelledError
from threading import Event

# One cell, as users count them, is what intervals take: a pass for the middle, one for the radius.
PASSES_PER_CELL = 2


class OutOfCellsError(Exception):
    """The budget does not allow the next step."""


class Budget:
    """So many cells. Setting `stop` cancels the search at its next step.

    Attributes:
        spent: passes so far.
    """

    def __init__(self, cells: float = math.inf, stop: Event | None = None) -> None:
        self._passes, self._stop, self.spent = cells * PASSES_PER_CELL, stop, 0.0

    @property
    def left(self) -> float:
        """The passes that it still allows."""
        return self._passes - self.spent

    @property
    def cells(self) -> int:
        """What was spent, in cells."""
        return math.ceil(self.spent / PASSES_PER_CELL)

    def spend(self, passes: float) -> None:
        """Call this before the passes are made."""
        if self._stop and self._stop.is_set():
            raise CancelledError
        if passes > self.left:
            raise OutOfCellsError
        self.spent += passes
