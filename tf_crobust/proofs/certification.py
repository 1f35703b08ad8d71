"""Prove a model's examples, and check their stored proofs again."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from tf_crobust.data.arrays import as_unit
from tf_crobust.errors import UserError
from tf_crobust.models.classifier import Classifier
from tf_crobust.proofs import readers
from tf_crobust.proofs.cells import Claim
from tf_crobust.proofs.checker.replay import Checker
from tf_crobust.proofs.conformance import check_conformance
from tf_crobust.proofs.program import UnsupportedError
from tf_crobust.proofs.prover import search
from tf_crobust.proofs.prover.attempt import Attempt, ProofStatus
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.prover.search import prove
from tf_crobust.proofs.record import Proofs, claim_of
from tf_crobust.proofs.rounding import PROBABILITY_SLACK
from tf_crobust.runtime import cores
from tf_crobust.runtime.progress import progress_bar
from tf_crobust.store import spool
from tf_crobust.threat import NORMS, Threat, ThreatModel

# More threads would mostly wait for the interpreter. Further workers use further cores.
_MOST_THREADS = 16
# Before any proof, a few calls refuse most misread models. The full check follows the proofs.
_EARLY_CALLS = 4
# Noise and the composition leave this share of the cells, so that RT can be proved where they fail.
_KEPT_FOR_WARPS = 0.25


def refuse_huge_limits(threat: ThreatModel, image_shape: tuple[int, ...]) -> None:
    """Refuses limits of transforms that no budget of cells could cover."""
    space, side = threat.space, max(image_shape[:2])
    if max(threat.max_translation, space.stretch) > side:
        cause = f"it can shift or shrink an image of {side} pixels out of sight"
    elif (needed := search.fewest_cells(space, image_shape, threat.fill)) > search.MAX_OPEN_CELLS:
        cause = f"it needs {needed:,} cells at once, and the limit is {search.MAX_OPEN_CELLS:,}"
    else:
        return
    raise UserError(
        f"Cannot prove anything under {threat}: {cause}. Lower the limits of its transforms, or "
        f"prove noise alone with --threats={threat.norm}."
    )


def proofs_at_once() -> int:
    """How many proofs run side by side."""
    return min(cores.usable(), _MOST_THREADS)


@contextlib.contextmanager
def one_proof_a_core() -> Iterator[ThreadPoolExecutor]:
    """Threads that keep all cores busy, which NumPy's own would not. Leaving drops what waits."""
    pool = ThreadPoolExecutor(proofs_at_once())
    with threadpool_limits(1):
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def prover_for(classifier: Classifier) -> Prover:
    """Refuses a model that cannot be bounded, or whose graph as read does not give its scores."""
    prover = Prover(readers.read(classifier))
    check_conformance(classifier, prover, calls=_EARLY_CALLS)
    return prover


def prove_example(prover: Prover, claims: dict[str, Claim], budget: int, stop: Event) -> Proofs:
    """Proves one example's claims in turn. The composition needs noise proved, and covers RT."""
    attempts: dict[str, Attempt] = {}
    for name, claim in claims.items():
        noise = next((attempts[norm] for norm in NORMS if norm in attempts), None)
        both = attempts.get("composition")
        if name == "composition" and noise and noise.outcome != ProofStatus.PROVED:
            attempts[name] = Attempt(noise.outcome)
        elif both and both.outcome == ProofStatus.PROVED:
            attempts[name] = Attempt(ProofStatus.PROVED)
        else:
            kept = int(budget * _KEPT_FOR_WARPS) if name != "rt" and "rt" in claims else 0
            attempts[name] = attempt = prove(prover, claim, budget - kept, stop)
            budget -= attempt.cells
    return Proofs({name: [attempt] for name, attempt in attempts.items()})


def faults_of_proofs(
    proofs: Proofs, classifier: Classifier, images: Any, labels: np.ndarray, threat: ThreatModel
) -> Iterator[str]:
    """A sentence for each threat with a stored proof that does not hold."""
    prover = Prover(readers.read(classifier))
    checker, proved = Checker(prover.program, proofs.slack), proofs.proved
    # A proof for the composition, which is checked too, covers warps alone.
    proved["rt"] = np.greater(proved.get("rt", False), proved.get("composition", False))
    examples_of = {name: np.flatnonzero(proved[name]).tolist() for name in proofs.attempts}

    def claim(name: str, example: int) -> Claim:
        image = spool.read(images, example)
        return claim_for(name, classifier, prover, image, labels[example], threat)

    def fault(name: str, example: int) -> str | None:
        attempt = proofs.attempts[name][example]
        return checker.fault(claim(name, example), attempt.tree, attempt.boxes)

    claims = (claim(name, example) for name in examples_of for example in examples_of[name])
    try:
        check_conformance(classifier, prover, claims)
    except UnsupportedError as error:
        yield f"proofs: none of them holds for this model, as {error.cause}."
        return
    for name, examples in examples_of.items():
        with one_proof_a_core() as pool:
            checks = pool.map(fault, [name] * len(examples), examples)
            title = f"Checking {name} proofs"
            faults = [*progress_bar(iterable=checks, total=len(examples), desc=title, leave=False)]
        if failed := [(e, cause) for e, cause in zip(examples, faults, strict=True) if cause]:
            example, cause = failed[0]
            yield f"{name}: {len(failed)} proof(s) fail, such as example {example}'s: {cause}."


def claim_for(
    name: str,
    classifier: Classifier,
    prover: Prover,
    image: np.ndarray,
    label: int,
    threat: ThreatModel,
) -> Claim:
    """What the search of that name must prove of an example.

    Where several answers are harmless, the best on the clean image must beat all that count.
    """
    image, shift = as_unit(image), int(classifier.config.background_class)
    # The graph has its background class first.
    counts = np.roll(classifier.criterion.targets(np.array(label), classifier.num_classes), shift)
    claim = claim_of(Threat.named(name), image, label + shift, threat)
    if (~counts).sum() > 1:
        best = np.where(
            counts, -np.inf, prover.logits_at(image[None].astype(np.float32))[0]
        ).argmax()
        claim = claim._replace(label=int(best), rivals=tuple(np.flatnonzero(counts).tolist()))
    if threshold := classifier.threshold:
        claim = claim._replace(lead=threshold.lead_needed(label, PROBABILITY_SLACK))
    return claim
