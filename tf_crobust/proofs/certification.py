"""Prove a model's examples, and check their stored proofs again."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

from tf_crobust.data.arrays import as_unit
from tf_crobust.errors import UserError
from tf_crobust.models.classifier import Classifier
from tf_crobust.proofs import readers
from tf_crobust.proofs.cells import Claim
from tf_crobust.proofs.checker.replay import Checker
from tf_crobust.proofs.program import UnsupportedError
from tf_crobust.proofs.prover import search
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.prover.search import Attempt, ProofStatus, prove
from tf_crobust.proofs.readers.builder import SIGMOID_REACH
from tf_crobust.proofs.record import Proofs, claim_of
from tf_crobust.runtime import cores
from tf_crobust.runtime.progress import progress_bar
from tf_crobust.store import spool
from tf_crobust.threat import NORMS, Threat, ThreatModel

# Probabilities lose a margin beyond this size.
_COMPARED_MARGIN = 8.0


def refuse_huge_limits(threat: ThreatModel, image_shape: tuple[int, ...]) -> None:
    """Refuses limits of transforms that no budget of cells could cover."""
    space, side = threat.space, max(image_shape[:2])
    if max(threat.max_translation, space.stretch) > side:
        cause = f"it can shift or shrink an image of {side} pixels out of sight"
    elif (needed := search.fewest_cells(space, image_shape)) > search.MOST_OPEN_CELLS:
        cause = f"it needs {needed:,} cells at once, and the limit is {search.MOST_OPEN_CELLS:,}"
    else:
        return
    raise UserError(
        f"Cannot prove anything under {threat}: {cause}. Lower the limits of its transforms, or "
        f"prove noise alone with --threats={threat.norm}."
    )


def prover_for(classifier: Classifier) -> Prover:
    """Refuses a model that cannot be bounded, or whose graph as read does not give its margins."""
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


def prove_example(
    prover: Prover, claims: dict[str, Claim], budget: int, stop: Event, checker: Checker | None
) -> Proofs:
    """The composition holds the other two: it needs noise to be proved, and it proves warps."""
    attempts: dict[str, Attempt] = {}
    for name, claim in claims.items():
        noise, both = (
            next((attempts[norm] for norm in NORMS if norm in attempts), None),
            attempts.get("composition"),
        )
        if name == "composition" and noise and noise.outcome != ProofStatus.PROVED:
            attempts[name] = Attempt(noise.outcome)
        elif both and both.outcome == ProofStatus.PROVED:
            attempts[name] = Attempt(ProofStatus.PROVED)
        else:
            kept_for_warps = budget // 4 if name == "composition" and "rt" in claims else 0
            attempt = prove(prover, claim, budget - kept_for_warps, stop)
            attempts[name] = _checked(checker, claim, attempt) if checker else attempt
            budget -= attempts[name].cells
    return Proofs({name: [attempt] for name, attempt in attempts.items()})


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
        claim = claim_for(name, classifier, spool.read(images, example), labels[example], threat)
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


def _checked(checker: Checker, claim: Claim, attempt: Attempt) -> Attempt:
    """The attempt, unless it is a proof that the checker does not accept."""
    if attempt.outcome == ProofStatus.PROVED and checker.fault(claim, attempt.tree):
        return Attempt(ProofStatus.OUT_OF_CELLS, attempt.cells)
    return attempt


def claim_for(
    name: str, classifier: Classifier, image: np.ndarray, label: int, threat: ThreatModel
) -> Claim:
    """What the search of that name must prove of an example."""
    return claim_of(
        Threat.named(name), as_unit(image), label + classifier.config.background_class, threat
    )
