"""Let the prover's bounds show the attacks where to look.

A network that was trained on bounds errs in patches of transforms too small for a search to meet.
The prover cannot pass over one, and so it points at them.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection

import numpy as np

from tf_crobust.attacks.engine.runner import Runner, survivors
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.attacks.restarts import Restarts
from tf_crobust.attacks.standard import served_by
from tf_crobust.errors import UserError
from tf_crobust.models.classifier import Classifier
from tf_crobust.proofs import readers
from tf_crobust.proofs.cells import CellBatch
from tf_crobust.proofs.certification import claim_for, one_proof_a_core
from tf_crobust.proofs.prover.attempt import Attempt, ProofStatus
from tf_crobust.proofs.prover.budget import Budget
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.prover.search import prove
from tf_crobust.proofs.record import Proofs, claim_of
from tf_crobust.threat import Threat, ThreatModel
from tf_crobust.warp_checks import check_transforms

# Most searches that fail at a transform have done so within this many cells.
_CELLS = 3200
# Bounds are of use if they prove a cell of this half-width for at least half of a sample.
_TRIAL_CELL, _TRIAL_EXAMPLES = np.array([0.1, 0.02, 0.02]), 8
# No network for larger images has been trained for bounds, and reading one takes long.
_MOST_VALUES = 64 * 64 * 3
# Few examples are left to it, so every round attacks them all.
_NOISE_THERE = Restarts(shares=(1.0,) * 6, starts=18)

FailureFinder = Callable[[Threat, Stage, np.ndarray], np.ndarray]


def where_bounds_fail(
    runner: Runner,
    examples: np.ndarray,
    threats: Collection[Threat],
    stages: list[Stage],
    source: Proofs | FailureFinder,
) -> list[Stage]:
    """The stages, and then attacks on what they leave, where the proof fails."""
    for name, attempts in source.attempts.items() if isinstance(source, Proofs) else ():
        threat = Threat.named(name)
        standing = survivors(examples, [s for s in stages if threat.contains(s.within)])
        led = standing[[len(attempts[example].noise) > 0 for example in standing]]
        if served_by(threat, threats) and len(led):
            try_it = functools.partial(_try_the_corner, attempts)
            stages.append(runner.search("corner_of_failed_proof", threat, led, try_it))
    for threat in (Threat.RT, Threat.COMPOSITION):
        standing = survivors(examples, [s for s in stages if threat.contains(s.within)])
        if not served_by(threat, threats) or not len(standing):
            continue
        if not isinstance(source, Proofs):
            find = functools.partial(source, threat)
            transforms = runner.search(f"bounds_for_{threat}", threat, standing, find).outcome
        elif threat in source.attempts:
            fails = source.outcomes[threat] > ProofStatus.PROVED
            padded = runner.threat.space.padded(source.transforms[threat])
            transforms = np.where(fails[:, None], padded, np.float32(np.nan))
        else:
            continue
        failed = standing[runner.threat.space.contains(transforms[standing])]
        there = dataclasses.replace(runner, around=transforms)
        stages.append(
            there.search("warp_at_failed_proof", threat, failed, _try_the_warp)
            if threat is Threat.RT
            else there.run(_NOISE_THERE, failed, "noise_at_failed_proof")
        )
    return stages


def _try_the_corner(attempts: list[Attempt], stage: Stage, examples: np.ndarray) -> None:
    """Try the noise with which the graph erred, in a corner of a branch that failed."""
    transforms = np.array([stage.space.padded(attempts[each].transform) for each in examples])
    noise = np.reshape([attempts[each].noise for each in examples], (-1, *stage.image_shape))
    stage.claim(examples, transforms, (stage.centres(examples, transforms) + noise).clip(0, 1))


def _try_the_warp(stage: Stage, examples: np.ndarray) -> None:
    """Try the transform at which the proof failed."""
    tries = examples, stage.starts(examples)
    stage.claim(*tries, stage.centres(*tries))


def failure_finder(classifier: Classifier, threat: ThreatModel) -> FailureFinder | None:
    """For want of proofs. None if the prover cannot read the model, or its bounds are too loose."""
    images, logits = (part[:_TRIAL_EXAMPLES] for part in classifier.sample_logits())
    if images[0].size > _MOST_VALUES:
        return None
    try:
        check_transforms(threat, images, proofs=True)
        prover = Prover(readers.read(classifier))
    except UserError:
        return None
    answers = (logits.argmax(axis=1) + classifier.config.background_class) % logits.shape[1]
    claims = [
        claim_of(Threat.COMPOSITION, *pair, threat) for pair in zip(images, answers, strict=True)
    ]
    if threshold := classifier.threshold:
        claims = [claim._replace(lead=threshold.lead_needed(claim.label, 0)) for claim in claims]
    cell = CellBatch.around(threat.space.identity(1), threat.space.padded(_TRIAL_CELL))
    bounds = [
        prover.cells_by_intervals(claim, cell, Budget(), first_order=False) for claim in claims
    ]
    find = functools.partial(_failing_transforms, classifier, prover)
    return find if np.mean(np.concatenate(bounds) < 0) >= 0.5 else None


def _failing_transforms(
    classifier: Classifier, prover: Prover, threat: Threat, stage: Stage, examples: np.ndarray
) -> np.ndarray:
    """For each image, where a short search for a proof finds that the bound fails, or else NaN."""
    transforms = np.nan * stage.space.identity(len(stage.labels))

    def failure(example: int) -> np.ndarray:
        image, label = stage.images[example], stage.labels[example]
        claim = claim_for(threat, classifier, prover, image, label, stage.threat)
        attempt = prove(prover, claim, stage.scaled(_CELLS), is_thorough=False)
        fails = attempt.outcome == ProofStatus.FAILS_AT_A_TRANSFORM
        return attempt.transform if fails else transforms[example]

    with one_proof_a_core() as pool:
        transforms[examples] = stage.in_blocks(
            examples, lambda block: {"found": np.array([*pool.map(failure, examples[block])])}, 16
        )["found"]
    return transforms
