"""Share an evaluation's parts among workers, who hand them over through the journal alone."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_crobust.errors import UserError
from tf_crobust.evaluation.journal import Journal
from tf_crobust.evaluation.part import Part
from tf_crobust.runtime import hardware

# A network file system may take a while to show a file that another host wrote.
_PATIENCE_SECONDS = 120


def shared_parts(
    slices: Sequence[slice],
    prove: Callable[[slice, np.ndarray], object] | None,
    measure: Callable[[slice], Part],
    journal: Journal,
    strategy: tf.distribute.Strategy,
) -> Iterator[Part]:
    """Every part in order, once the workers between them have done those that the journal lacks.

    Args:
        prove: puts in the journal the proofs of those examples of a part that a mask picks.
    """
    worker, workers = hardware.place_among_workers(strategy)

    def wait_for_all() -> None:
        journal.flush()
        hardware.barrier(strategy)
        journal.refresh()

    left = [part for part in slices if _key(part) not in journal]
    # No example's proof depends on another's, so even a single part's proofs are shared.
    if prove and workers > 1:
        for part in left:
            prove(part, np.arange(part.start, part.stop) % workers == worker)
        wait_for_all()
    for part in left[worker::workers]:
        journal.keep(_key(part), measure(part).as_arrays())
        journal.flush()
    wait_for_all()
    for part in slices:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (arrays := journal.recall(_key(part))):
            if time.monotonic() > deadline:
                raise UserError("Another worker's part has not reached this one's --output_dir.")
            time.sleep(1)
            journal.refresh()
        yield Part.from_arrays(arrays)


def _key(part: slice) -> str:
    return f"part {part.start} {part.stop}"
