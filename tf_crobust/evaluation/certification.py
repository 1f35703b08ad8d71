"""Prove the examples of an evaluation, so that a stopped one resumes after those it finished."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np

from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.models.classifier import Classifier
from tf_crobust.proofs.cells import Claim
from tf_crobust.proofs.certification import claim_for, prove_example
from tf_crobust.proofs.checker.replay import Checker
from tf_crobust.proofs.conformance import check_conformance
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.prover.search import Attempt, ProofStatus
from tf_crobust.proofs.record import Proofs, searches_for
from tf_crobust.runtime.hardware import has_accelerator
from tf_crobust.runtime.progress import progress_bar

# One search leaves cores idle between its small batches.
SEARCHES_AT_ONCE = 2


def prove_examples(
    classifier: Classifier, prover: Prover, runner: Runner, correct: np.ndarray
) -> tuple[Proofs, float]:
    """The proofs, and the seconds spent. An example that an earlier start finished is recalled."""
    searches = searches_for(runner.config.threats, runner.threat.norm)
    attempts = {name: [Attempt(ProofStatus.NOT_TRIED)] * len(correct) for name in searches}
    journal, seconds = runner.journal, 0.0
    # A GPU may convolve by Winograd's method or an FFT, whose rounding the prover cannot bound.
    checker = Checker(prover.program) if has_accelerator() else None

    def claims(example: int) -> dict[str, Claim]:
        given = runner.images[example], runner.labels[example], runner.threat
        return {name: claim_for(name, classifier, prover, *given) for name in searches}

    def search(example: int, stop: Event) -> Proofs:
        return prove_example(prover, claims(example), runner.config.cells, stop, checker)

    keys = {example: f"proof {runner.first + example}" for example in np.flatnonzero(correct)}
    kept = {example: journal.recall(key) for example, key in keys.items()} if journal else {}
    left = [int(example) for example in keys if not kept.get(example)]
    with contextlib.closing(_searched_in_order(search, left)) as fresh:
        for example in progress_bar(runner.shown, iterable=keys, desc="Proving", leave=False):
            if not (arrays := kept.get(example)):
                arrays = next(fresh)
                if journal is not None:
                    journal.keep(keys[example], arrays)
            seconds += float(arrays["seconds"])
            for name, (attempt,) in Proofs.from_arrays(arrays).attempts.items():
                attempts[name][example] = attempt
    check_conformance(classifier, prover, (c for key in keys for c in claims(int(key)).values()))
    return Proofs(attempts), seconds


def _searched_in_order(
    search: Callable[[int, Event], Proofs], examples: list[int]
) -> Generator[Arrays, None, None]:
    """Each example's proofs, with the seconds since the last. Closing it stops the searches."""
    pool, stop, last = ThreadPoolExecutor(SEARCHES_AT_ONCE), Event(), time.monotonic()
    try:
        for found in pool.map(search, examples, itertools.repeat(stop)):
            before, last = last, time.monotonic()
            yield {**found.as_arrays(), "seconds": np.array(last - before)}
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
