"""Each class's figures, which classes fare worst, and what the model takes them for."""

from collections.abc import Callable
from typing import Any

import numpy as np

_MOST_CLASSES, _MOST_MISTAKES = 5, 3


def rows_of(labels: np.ndarray) -> dict[int, np.ndarray]:
    """The examples of each class that has any."""
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts[1:]), strict=True))


def weakest(
    labels: np.ndarray, stands: np.ndarray, predicted: np.ndarray, name_of: Callable[[int], str]
) -> list[dict[str, Any]]:
    """An entry for each of the weakest classes that have a broken example."""
    counts, standing = np.bincount(labels), np.bincount(labels, stands).astype(int)
    # Laplace's rule, so that one broken example does not outrank a class of many.
    ranked = np.argsort((standing + 1) / (counts + 2), kind="stable")
    entries = []
    for label in ranked[standing[ranked] < counts[ranked]][:_MOST_CLASSES].tolist():
        mistakes = np.bincount(predicted[(labels == label) & ~stands & (predicted != label)])
        rivals = np.argsort(-mistakes, kind="stable")[:_MOST_MISTAKES].tolist()
        entries.append(
            {
                "class": label,
                "name": name_of(label),
                "examples": int(counts[label]),
                "standing": int(standing[label]),
                "turns_into": [
                    {"class": rival, "name": name_of(rival), "examples": int(mistakes[rival])}
                    for rival in rivals
                    if mistakes[rival]
                ],
            }
        )
    return entries
