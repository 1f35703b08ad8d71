"""How much each class counts in a run's loss."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from tf_crobust.data import classes
from tf_crobust.errors import UserError

BALANCED, UNWEIGHTED = ("balanced",), ("none",)
# Classes whose sizes differ by less than this factor are left as they are.
_NEARLY_EVEN = 1.5
# One image must not outweigh all the rest of its batch.
_LARGEST_RATIO = 100.0
# Where a model makes no mistake, any offsets would do. This keeps them near zero.
_PULL_TO_ZERO = 0.01


def class_weights(
    given: Sequence[str], counts: np.ndarray, known: Sequence[str] | int
) -> np.ndarray:
    """A weight for each class, from `--class_weights`. Over the images, their mean is 1."""
    weights = np.ones(len(counts))
    if tuple(given) == BALANCED:
        if counts.max() > _NEARLY_EVEN * counts[counts > 0].min():
            weights = np.minimum(counts.max() / np.maximum(counts, 1), _LARGEST_RATIO)
    elif tuple(given) != UNWEIGHTED:
        are_named = all(":" in text for text in given)
        if not are_named and len(given) != len(counts):
            raise _refusal(given, len(counts))
        for place, text in enumerate(given):
            name, _, number = text.rpartition(":") if are_named else ("", "", text)
            label = classes.number_of(name.strip(), known) if are_named else place
            try:
                weights[label] = float(number)
            except ValueError:
                raise _refusal(given, len(counts)) from None
        if not (np.isfinite(weights).all() and (weights > 0).all()):
            raise _refusal(given, len(counts))
    return weights * counts.sum() / (weights @ counts)


def neutral_offsets(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What to add to a model's logits in a weighted loss, so that it does not pull on their biases.

    Weights alone would move the model's operating point towards the rare classes.

    Args:
        weights: of each image, adding up to 1.
    """
    is_true = np.arange(logits.shape[1]) == labels[:, None]

    def loss_and_slope(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        shifted = special.log_softmax(logits + offsets, axis=1)
        loss = _PULL_TO_ZERO * offsets @ offsets / 2 - weights @ shifted[is_true]
        return loss, _PULL_TO_ZERO * offsets + weights @ (np.exp(shifted) - is_true)

    return optimize.minimize(
        loss_and_slope, np.zeros(logits.shape[1]), method="L-BFGS-B", jac=True
    ).x


def _refusal(given: Sequence[str], count: int) -> UserError:
    return UserError(
        f"--class_weights takes balanced, none, {count} numbers above 0, or pairs such as "
        f"defect:5; got {','.join(given)}."
    )
