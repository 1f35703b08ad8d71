"""Let the prover's bounds show the attacks where to look, when no proofs were asked for."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tf_crobust.attacks.engine.context import Context
from tf_crobust.errors import UserError
from tf_crobust.evaluation import certification
from tf_crobust.models.classifier import Classifier
from tf_crobust.proofs import readers
from tf_crobust.proofs.cells import CellBatch
from tf_crobust.proofs.prover.prover import Method, Prover
from tf_crobust.proofs.prover.search import ProofStatus, prove
from tf_crobust.proofs.record import claim_of
from tf_crobust.threat import Threat, ThreatModel
from tf_crobust.warp_checks import check_own_transforms

# Most searches that fail at a transform have done so within this many cells.
_CELLS = 3200
# Bounds are of use if they prove a cell of this half-width for at least half of a sample.
_TRIAL_CELL, _TRIAL_EXAMPLES = np.array([0.1, 0.02, 0.02]), 8
# No network for larger images has been trained for bounds, and reading one takes long.
_MOST_VALUES = 64 * 64 * 3


def guiding_prover(classifier: Classifier, threat: ThreatModel) -> Prover | None:
    """None if the prover cannot read the model, or if its bounds are too loose to guide."""
    images, logits = (part[:_TRIAL_EXAMPLES] for part in classifier.sample_logits())
    if images[0].size > _MOST_VALUES:
        return None
    try:
        prover = Prover(readers.read(classifier))
        check_own_transforms(threat, images, proofs=True)
    except UserError:
        return None
    answers = (logits.argmax(axis=1) + classifier.config.background_class) % logits.shape[1]
    claims = [
        claim_of(Threat.COMPOSITION, *pair, threat) for pair in zip(images, answers, strict=True)
    ]
    cell = CellBatch.around(threat.space.identity(1), threat.space.padded(_TRIAL_CELL))
    bounds = [prover.bound(Method.INTERVALS, claim, cell).margins for claim in claims]
    return prover if np.mean(np.concatenate(bounds) < 0) >= 0.5 else None


def failing_transforms(
    prover: Prover, first_class: int, threat: Threat, context: Context, examples: np.ndarray
) -> np.ndarray:
    """For each image, where a short search for a proof finds that the bound fails, or else NaN."""
    transforms = np.nan * context.space.identity(len(context.labels))

    def failure(example: int) -> np.ndarray:
        label = context.labels[example] + first_class
        claim = claim_of(threat, context.clean(np.array(example)), label, context.threat)
        attempt = prove(prover, claim, context.scaled(_CELLS))
        fails = attempt.outcome == ProofStatus.FAILS_AT_A_TRANSFORM
        return attempt.transform if fails else transforms[example]

    with ThreadPoolExecutor(certification.SEARCHES_AT_ONCE) as pool:
        transforms[examples] = context.in_blocks(
            examples, lambda block: {"found": np.array([*pool.map(failure, examples[block])])}, 16
        )["found"]
    return transforms
