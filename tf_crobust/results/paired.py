"""Compare two results image by image."""

from typing import NamedTuple

import numpy as np

from tf_crobust.results import search
from tf_crobust.results.means import p_value_of_changes
from tf_crobust.results.record import Results

SIGNIFICANCE = 0.05
_SLIGHT = 0.02  # A figure this low has next to nothing to lose.


class Change(NamedTuple):
    """How one figure differs between two models on the same images.

    Args:
        gained: the images on which the second does better, and `lost` the first.
        p_value: of the two-sided test that flips each image's change; for verdicts, McNemar's.
    """

    before: float
    after: float
    gained: int
    lost: int
    p_value: float

    @classmethod
    def of(cls, before: np.ndarray, after: np.ndarray) -> "Change":
        """From each image's verdict, or its share of right draws."""
        changes = after.astype(float) - before
        counts = int((changes > 0).sum()), int((changes < 0).sum())
        return cls(float(before.mean()), float(after.mean()), *counts, p_value_of_changes(changes))

    @classmethod
    def between(cls, before: Results, after: Results, column: str) -> "Change":
        """Of one figure. Without labels, an image is lost if its answer has changed."""
        same_answer = before.verdicts["label"] == after.verdicts["label"]
        return cls.of(before.verdicts[column], after.verdicts[column] * same_answer)

    @property
    def outcome(self) -> str:
        """`better`, `worse`, or `unclear` if chance could explain it."""
        if self.p_value >= SIGNIFICANCE:
            return "unclear"
        return "better" if self.after > self.before else "worse"

    @property
    def points(self) -> str:
        """The difference in percentage points, with its sign."""
        return f"{100 * (self.after - self.before):+.1f}".replace("+0.0", "0.0")

    @property
    def finding(self) -> str:
        """The test's result, in plain words."""
        if not self.gained + self.lost:
            return "No image changed."
        if self.outcome == "unclear":
            return f"Too close to call: chance alone could give this (p = {self.p_value:.2f})."
        chance = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        return f"{self.outcome.capitalize()}, by more than chance explains ({chance})."


def hides_any_fall(before: np.ndarray) -> bool:
    """Whether the test would not show even the loss of every image, though that would matter."""
    loss_of_all = Change.of(before, np.zeros_like(before))
    return loss_of_all.before > _SLIGHT and loss_of_all.outcome != "worse"


def differences(first: Results, second: Results) -> list[str]:
    """A phrase for each thing that keeps their figures from being compared."""
    found = []
    if len({each.fingerprints["examples_fingerprint"] for each in (first, second)}) > 1:
        found.append("their images or labels")
    if first.threat != second.threat:
        found.append(f"their budgets ({first.threat} against {second.threat})")
    ours, theirs = (search.described(f.settings, f.attack_version) for f in (first, second))
    return found + [
        f"their {name} ({ours[name]} against {theirs[name]})"
        for name in ours
        if ours[name] != theirs[name]
    ]
