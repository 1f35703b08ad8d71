"""Judge a hardened model against the original, on the validation images."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

# How often chance may fail a model that loses just the allowed share of every class. It is
# generous, as a run has other checkpoints, and a class that fell is what we must not hand back.
_FALSE_ALARM = 0.4
_GAIN_OF_CLEAN_SHARE, _MOST_CLEAN_SHARE, _AIM = 2.0, 0.8, 0.8
_GAIN_OF_OFFSETS = 2.0
_IMAGES_TO_TRUST = 5  # A class of this many images moves its offset half as far as a large one.


class Verdicts(NamedTuple):
    """Whether each image is right: clean, under a quick attack, and under a random change."""

    clean: np.ndarray
    robust: np.ndarray
    at_random: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Guard:
    """Says what a model has gained and lost, and which way to steer its training.

    Args:
        shares: each image's part in the clean accuracy, and `robust_shares` in the robust one.
        limit: the clean accuracy that may be lost, overall and in each class.
        overstated: by how much the original's clean accuracy here exceeds its true one.
        overstated_by_class: the same, for each class.
    """

    original: Verdicts
    labels: np.ndarray
    shares: np.ndarray
    robust_shares: np.ndarray
    limit: float
    class_names: Sequence[str]
    overstated: float = 0.0
    overstated_by_class: np.ndarray | float = 0.0

    def knowing(self, unseen: "Guard") -> "Guard":
        """For an original that was trained on these images, and not on those of `unseen`."""
        (ours, own_classes), (theirs, other_classes) = self._accuracies(), unseen._accuracies()
        by_class = np.nan_to_num(own_classes - other_classes, nan=ours - theirs).clip(0)
        return dataclasses.replace(
            self, overstated=max(0, ours - theirs), overstated_by_class=by_class
        )

    def was_trained_on(self, unseen: "Guard") -> bool:
        """Whether the original does better here than on those images, and not by chance."""
        ours, theirs = self._accuracies()[0], unseen._accuracies()[0]
        sizes = self.shares @ self.shares + unseen.shares @ unseen.shares
        mean = (ours + theirs) / 2
        return bool(ours - theirs > 1.64 * np.sqrt(max(0, mean * (1 - mean)) * sizes) + 1e-9)

    def robustness(self, verdicts: Verdicts) -> float:
        """The figure by which checkpoints are ranked."""
        return float(self.robust_shares @ verdicts.robust)

    def has_gained(self, verdicts: Verdicts) -> bool:
        """Whether it is more robust than the original, by more than a standard error."""
        changes = self.robust_shares * (1.0 * verdicts.robust - self.original.robust)
        return bool(changes.sum() > 1.001 * np.linalg.norm(changes))

    def loss(self, verdicts: Verdicts) -> str | None:
        """What it has lost beyond the limit, in words; None if nothing."""
        if (loss := self._clean_loss(verdicts)) or verdicts.at_random is None:
            return loss
        guard, changed = self._at_random(verdicts)
        return guard._clean_loss(changed, "randomly changed")

    def next_clean_share(self, verdicts: Verdicts, share: float) -> float:
        """The share of the images to leave clean. Past the limit, it follows the drop."""
        if not (share or self._clean_loss(verdicts)):
            return 0.0
        change = np.clip(
            _GAIN_OF_CLEAN_SHARE * (self._drop(verdicts) - _AIM * self.limit), -0.1, 0.2
        )
        is_class_lost = len(self._fallen_classes(verdicts)) > 0
        return float(
            np.clip(share + max(change, 0.05 if is_class_lost else -1), 0, _MOST_CLEAN_SHARE)
        )

    def next_offsets(self, verdicts: Verdicts, offsets: np.ndarray) -> np.ndarray:
        """A class that fell more than the others must lead by more in the loss."""
        if not self.loss(verdicts):
            return offsets
        if not self._clean_loss(verdicts):
            guard, changed = self._at_random(verdicts)
            return guard.next_offsets(changed, offsets)
        sizes, lost, gained = self._by_class(verdicts)
        drops = (lost - gained - self.overstated_by_class * sizes) / (sizes + _IMAGES_TO_TRUST)
        return offsets - _GAIN_OF_OFFSETS * (sizes > 0) * (drops - drops[sizes > 0].mean())

    def _clean_loss(self, verdicts: Verdicts, kind: str = "clean") -> str | None:
        if self._drop(verdicts) > self.limit + 1e-9:
            before, after = (self.shares @ each.clean for each in (self.original, verdicts))
            return (
                f"accuracy on {kind} images fell from {before - self.overstated:.1%} to {after:.1%}"
            )
        for label in self._fallen_classes(verdicts)[:1]:
            rows = self.labels == label
            before, after = (each.clean[rows].sum() for each in (self.original, verdicts))
            name = self.class_names[label]
            return f"the class {name} fell from {before} to {after} of {rows.sum()} {kind} images"
        return None

    def _at_random(self, verdicts: Verdicts) -> tuple["Guard", Verdicts]:
        """The same comparison, with the randomly changed images in place of the clean ones."""
        before, after = (
            Verdicts(np.asarray(v.at_random), v.robust) for v in (self.original, verdicts)
        )
        return dataclasses.replace(self, original=before), after

    def _accuracies(self) -> tuple[float, np.ndarray]:
        """The original's, overall and by class. That of an absent class is NaN."""
        sizes, right = (
            np.bincount(self.labels, rows, len(self.class_names))
            for rows in (None, self.original.clean)
        )
        return float(self.shares @ self.original.clean), right / np.where(sizes, sizes, np.nan)

    def _drop(self, verdicts: Verdicts) -> float:
        return (
            float(self.shares @ self.original.clean - self.shares @ verdicts.clean)
            - self.overstated
        )

    def _by_class(self, verdicts: Verdicts) -> list[np.ndarray]:
        """The images of each class, those of them that were lost, and those that were gained."""
        before, after = self.original.clean, verdicts.clean
        return [
            np.bincount(self.labels, rows, len(self.class_names))
            for rows in (None, before & ~after, after & ~before)
        ]

    def _fallen_classes(self, verdicts: Verdicts) -> np.ndarray:
        """Those that lost more images than a drop within the limit explains, the clearest first."""
        sizes, lost, gained = self._by_class(verdicts)
        limit = self.limit + self.overstated_by_class
        allowed = np.minimum(1, limit + gained / np.maximum(sizes, 1))
        chances = stats.binom.sf(lost - 1, sizes, allowed)
        is_fallen = (chances < _FALSE_ALARM / np.count_nonzero(sizes)) & (
            lost - gained > limit * sizes
        )
        return np.argsort(np.where(is_fallen, chances, 1))[: is_fallen.sum()]
