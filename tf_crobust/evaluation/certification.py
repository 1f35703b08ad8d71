"""Prove an evaluation's examples, and check their stored proofs again."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.data.arrays import as_unit
from tf_crobust.models.classifier import Classifier
from tf_crobust.proofs import readers
from tf_crobust.proofs.cells import Claim
from tf_crobust.proofs.checker.replay import Checker
from tf_crobust.proofs.program import UnsupportedError
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.prover.search import Attempt, Outcome, prove
from tf_crobust.proofs.readers.builder import SIGMOID_REACH
from tf_crobust.proofs.record import Proofs, claim_of, searches_for
from tf_crobust.runtime import compat, cores
from tf_crobust.runtime.hardware import has_accelerator
from tf_crobust.runtime.progress import progress_bar
from tf_crobust.store import spool
from tf_crobust.threat import NORMS, Threat, ThreatModel

# Probabilities lose a margin beyond this size.
_COMPARED_MARGIN = 8.0
# One search leaves cores idle between its small batches.
SEARCHES_AT_ONCE = 2


def prover_for(classifier: Classifier) -> Prover:
    """Refuses a model that cannot be bounded, or whose graph as read does not give its margins."""
    _refuse_mixed_policy(classifier)
    prover = Prover(readers.read(classifier))
    images, real = classifier.sample_logits()
    if classifier.config.background_class:
        real = np.roll(real, 1, axis=1)
    read = prover.scores_at(images)
    if scale := prover.program.sigmoid_scale:
        logits = special.logit(classifier.run(classifier.graph, images))
        real, read = logits.clip(-SIGMOID_REACH, SIGMOID_REACH), read / scale
    tolerance, winners = 0.01 + 1e-4 * np.abs(real).max(), real.argmax(axis=1)[:, None]
    real, read = (
        np.maximum(scores - np.take_along_axis(scores, winners, axis=1), -_COMPARED_MARGIN)
        for scores in (real, read)
    )
    if not np.allclose(real, read, rtol=0, atol=tolerance):
        raise UnsupportedError("its outputs are not logits, or one softmax or layer of sigmoids")
    return prover


def prove_examples(
    classifier: Classifier, prover: Prover, runner: Runner, correct: np.ndarray
) -> tuple[Proofs, float]:
    """The proofs, and the seconds spent. An example that an earlier start finished is recalled."""
    searches = searches_for(runner.config.threats, runner.threat.norm)
    attempts = {name: [Attempt(Outcome.NOT_TRIED)] * len(correct) for name in searches}
    journal, seconds = runner.journal, 0.0
    # A GPU may convolve by Winograd's method or an FFT, whose rounding the prover cannot bound.
    checker = Checker(prover.program) if has_accelerator() else None

    def search(example: int, stop: Event) -> Proofs:
        image, label = runner.images[example], runner.labels[example]
        claims = {name: _claim(name, classifier, image, label, runner.threat) for name in searches}
        return _prove_example(prover, claims, runner.config.cells, stop, checker)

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


def faults_of_proofs(
    proofs: Proofs,
    classifier: Classifier,
    images: np.ndarray,
    labels: np.ndarray,
    threat: ThreatModel,
) -> Iterator[str]:
    """A sentence for each threat with a stored proof that does not hold."""
    # The prover's guards tie the program to the model's decisions.
    checker = Checker(prover_for(classifier).program, proofs.slack)

    def fault(name: str, example: int) -> str | None:
        claim = _claim(name, classifier, spool.read(images, example), labels[example], threat)
        return checker.fault(claim, proofs.attempts[name][example].tree)

    for name in proofs.attempts:
        # A proof for the composition, which is checked too, covers warps alone.
        covered = name == "rt" and proofs.proved.get("composition", False)
        examples = np.flatnonzero(proofs.proved[name] > covered)
        # A proof to a core keeps all of them busy, which NumPy's own threads would not.
        with threadpool_limits(1), ThreadPoolExecutor(cores.usable()) as pool:
            checks, title = (
                pool.map(fault, [name] * len(examples), examples),
                f"Checking {name} proofs",
            )
            faults = list(
                progress_bar(iterable=checks, total=len(examples), desc=title, leave=False)
            )
        if failed := [(e, cause) for e, cause in zip(examples, faults, strict=True) if cause]:
            example, cause = failed[0]
            yield f"{name}: {len(failed)} proof(s) fail, such as example {example}'s: {cause}."


def _refuse_mixed_policy(classifier: Classifier) -> None:
    """We call a Keras model in float32, so its graph does not show its own policy."""
    model = classifier.adapter.model
    if model.network is None or model.record is not None:  # Ours are exported in float32.
        return
    if types := {layer.compute_dtype for layer in compat.all_layers(model.network)} - {"float32"}:
        raise UnsupportedError(
            f"it computes in {min(types)}, as under a mixed policy or with an Input of that type. "
            "Build it in float32, and give it these weights"
        )


def _checked(checker: Checker, claim: Claim, attempt: Attempt) -> Attempt:
    """The attempt, unless it is a proof that the checker does not accept."""
    if attempt.outcome == Outcome.PROVED and checker.fault(claim, attempt.tree):
        return Attempt(Outcome.OUT_OF_CELLS, attempt.cells)
    return attempt


def _claim(
    name: str, classifier: Classifier, image: np.ndarray, label: int, threat: ThreatModel
) -> Claim:
    return claim_of(
        Threat.named(name), as_unit(image), label + classifier.config.background_class, threat
    )


def _prove_example(
    prover: Prover, claims: dict[str, Claim], budget: int, stop: Event, checker: Checker | None
) -> Proofs:
    """The composition holds the other two: it needs noise to be proved, and it proves warps."""
    attempts: dict[str, Attempt] = {}
    for name, claim in claims.items():
        noise, both = (
            next((attempts[norm] for norm in NORMS if norm in attempts), None),
            attempts.get("composition"),
        )
        if name == "composition" and noise and noise.outcome != Outcome.PROVED:
            attempts[name] = Attempt(noise.outcome)
        elif both and both.outcome == Outcome.PROVED:
            attempts[name] = Attempt(Outcome.PROVED)
        else:
            kept_for_warps = budget // 4 if name == "composition" and "rt" in claims else 0
            attempt = prove(prover, claim, budget - kept_for_warps, stop)
            attempts[name] = _checked(checker, claim, attempt) if checker else attempt
            budget -= attempts[name].cells
    return Proofs({name: [attempt] for name, attempt in attempts.items()})
