"""Share an evaluation's parts among workers, who hand their work over through the journal alone."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_crobust.runtime import hardware
from tf_crobust.store.journal import Journal


def do_own_share(
    parts: Sequence[slice],
    prove: Callable[[slice, np.ndarray], object] | None,
    measure: Callable[[slice], object],
    journal: Journal,
    strategy: tf.distribute.Strategy,
) -> None:
    """Returns once the journal holds every worker's pieces, so that any part is quick to measure.

    A piece that a slow file system does not show yet is merely worked again.

    Args:
        prove: puts in the journal the proofs of those examples of a part that a mask picks.
    """
    worker, workers = hardware.place_among_workers(strategy)

    def wait_for_all() -> None:
        journal.flush()
        hardware.barrier(strategy)
        journal.refresh()

    # No example's proof depends on another's, so even a single part's proofs are shared.
    if prove:
        for part in parts:
            prove(part, np.arange(part.start, part.stop) % workers == worker)
        wait_for_all()
    for part in parts[worker::workers]:
        measure(part)
    wait_for_all()
