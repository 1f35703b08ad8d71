"""Prove the examples of an evaluation, so that a stopped one resumes after those it finished."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Generator
from threading import Event

import numpy as np

from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.models.classifier import Classifier
from tf_crobust.proofs.cells import Claim
from tf_crobust.proofs.certification import (
    claim_for,
    one_proof_a_core,
    proofs_at_once,
    prove_example,
)
from tf_crobust.proofs.conformance import check_conformance
from tf_crobust.proofs.prover.attempt import Attempt, ProofStatus
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.record import Proofs, searches_for
from tf_crobust.runtime.progress import announce, duration, progress_bar

# A job says how long its proofs may take, if that is more than so many seconds.
_LONG_JOB = 600


def prove_examples(
    classifier: Classifier, prover: Prover, runner: Runner, correct: np.ndarray
) -> tuple[Proofs, float]:
    """The proofs, and the seconds spent. An example that an earlier start finished is recalled."""
    searches = searches_for(runner.config.threats, runner.threat.norm)
    attempts = {name: [Attempt(ProofStatus.NOT_TRIED)] * len(correct) for name in searches}
    journal, seconds = runner.journal, 0.0

    def claims(example: int) -> dict[str, Claim]:
        given = runner.images[example], runner.labels[example], runner.threat
        return {name: claim_for(name, classifier, prover, *given) for name in searches}

    def search(example: int, stop: Event) -> Proofs:
        return prove_example(prover, claims(example), runner.config.cells, stop)

    keys = {example: f"proof {runner.first + example}" for example in np.flatnonzero(correct)}
    kept = {example: journal.recall(key) for example, key in keys.items()} if journal else {}
    left = [int(example) for example in keys if not kept.get(example)]
    if left and runner.shown:
        _forecast(prover, len(left), runner.config.cells)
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


def _forecast(prover: Prover, examples: int, cells: int) -> None:
    each = cells * prover.seconds_per_cell()
    if (longest := each * math.ceil(examples / proofs_at_once())) > _LONG_JOB:
        announce(
            f"Proving {examples:,} examples may take up to about {duration(longest)}, at "
            f"{duration(each)} for one that spends all its {cells:,} cells. Most end far sooner, "
            "and a lower --cells shortens the rest."
        )


def _searched_in_order(
    search: Callable[[int, Event], Proofs], examples: list[int]
) -> Generator[Arrays, None, None]:
    """Each example's proofs, with the seconds since the last. Closing it stops the searches."""
    stop, last = Event(), time.monotonic()
    with one_proof_a_core() as pool:
        try:
            for found in pool.map(search, examples, itertools.repeat(stop)):
                before, last = last, time.monotonic()
                yield {**found.as_arrays(), "seconds": np.array(last - before)}
        finally:
            stop.set()
