"""How a search for a proof ended, and what it leaves for the checker and for the attack."""

import enum
from typing import NamedTuple

import numpy as np


class ProofStatus(enum.IntEnum):
    """How a search for a proof ended."""

    NOT_TRIED = 0
    PROVED = 1
    FAILS_AT_A_TRANSFORM = 2
    OUT_OF_CELLS = 3


class Attempt(NamedTuple):
    """A search's outcome, and the cells that it spent.

    Args:
        tree: of a proof, level by level, and `boxes` its `ProvedBoxes`, packed.
        transform: without a proof, the worst one that the search met.
        noise: flat, and empty unless the graph errs with this noise at that transform.
    """

    outcome: ProofStatus
    cells: int = 0
    tree: np.ndarray = np.zeros(0, np.uint8)
    transform: np.ndarray = np.zeros(3, np.float32)
    boxes: np.ndarray = np.zeros(0, np.uint8)
    noise: np.ndarray = np.zeros(0, np.float32)
