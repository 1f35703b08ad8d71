"""Compare the graph as it was read with the model itself. No proof counts without this check."""

import itertools
from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from scipy import special

from tf_crobust.models.classifier import Classifier
from tf_crobust.models.outputs import class_scores
from tf_crobust.proofs.cells import Claim
from tf_crobust.proofs.program import UnsupportedError
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.rounding import MARGIN_SLACK, PROBABILITY_SLACK, TINY

# A branch that a model takes in one call of ten is then missed about once in a million checks.
_CALLS = 128
# A call has at least so many of the images to compare, and as many random ones.
_MIN_BLOCK = 4
# Two libraries' sums differ by a few millionths of the largest logit, and may by this share.
_TOLERANCE = 1e-4


def check_conformance(
    classifier: Classifier, prover: Prover, claims: Iterable[Claim] = (), calls: int = _CALLS
) -> None:
    """Refuses the model unless it gives the prover's logits in every one of many calls.

    They are compared at each claim's image and worst corner, on a sample, and on random images.
    """
    adapter, head, sample = classifier.adapter, prover.program.head, classifier.sample
    # A proof is of logits, so a probability that is held against a number must be made from them.
    is_probability = classifier.head == "probabilities"
    if classifier.num_outputs == 1 and is_probability != (head == "sigmoid"):
        raise UnsupportedError("its one output looks like a probability, but is not a sigmoid")
    is_pair = bool(classifier.threshold) and classifier.num_outputs == 2
    if is_pair and (head == "sigmoid" or is_probability != (head == "softmax")):
        raise UnsupportedError("it has a threshold on two probabilities that no softmax makes")

    def model(images: tf.Tensor) -> np.ndarray:
        """Called afresh, as a trace would hold only one of Python's random draws."""
        outputs = adapter.model.call(adapter.prepare(images))
        return np.reshape(class_scores(outputs, adapter.config.output_key), (len(images), -1))

    claimed = (image for claim in claims for image in (claim.image, prover.worst_corner(claim)))
    images, rng = itertools.chain(claimed, sample), np.random.default_rng(0)
    size = max(len(sample), _MIN_BLOCK)
    while block := list(itertools.islice(images, size)):
        points = np.array([*block, *_random_images(rng, (size, *sample.shape[1:]))], np.float32)
        logits = prover.logits_at(points)[:, -classifier.num_outputs :]
        low, high = _allowed_outputs(logits.astype(np.float64), head)
        for call in range(calls):
            outputs = classifier.run(model, points)
            if not ((low <= outputs) & (outputs <= high)).all():
                raise UnsupportedError(
                    "its scores change from one call to the next"
                    if call
                    else "its scores are not those of its graph, so it draws random numbers, has "
                    "a step that a trace cannot see, or runs an op otherwise than we read it"
                )
        calls = max(1, calls // 2)


def _random_images(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Noise of every brightness and contrast."""
    first, second = rng.random((2, shape[0], 1, 1, 1))
    return first + (second - first) * rng.random(shape)


def _allowed_outputs(logits: np.ndarray, head: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest outputs of a model with these logits, but for its rounding."""
    error = _TOLERANCE * abs(logits).max() + MARGIN_SLACK
    if head == "sigmoid":
        low, high = special.expit([logits - error, logits + error])
        return low - PROBABILITY_SLACK, high + PROBABILITY_SLACK
    scores = special.log_softmax(logits, axis=1) if head else logits
    low, high = scores - error, scores + error
    if head == "softmax":
        return np.exp(low) - TINY, np.exp(high) + TINY
    if head == "log":  # A probability this small may have underflowed before its logarithm.
        return np.where(low < np.log(TINY), -np.inf, low), np.maximum(high, np.log(TINY))
    return low, high
