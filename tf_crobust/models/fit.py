"""How well a model does on a sample, and whether one reading of it clearly beats another."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from tf_crobust import losses

_WORST_LOSS = 50.0
# Factors on the logits, among which the one of least loss is taken.
_SHARPNESS = np.geomspace(0.1, 1000, 41, dtype=np.float32)
# A lead counts from so many standard errors, as about ten readings are tried on every model.
_ERRORS = 3
# Smaller leads in accuracy, and in loss, also come of resampling or of a shift in the data.
_LEAST_LEAD, _LEAST_LOSS_GAIN, _LEAST_LOSS_SHARE = 0.05, 0.1, 0.45
# What the calibrated loss must fall by, as a share and outright, to be more than rounding.
_CALIBRATED_SHARE, _CALIBRATED_GAIN = 0.05, 0.005
# A class is recovered if so large a share and so many of its images come right, at a small cost.
_RECOVERED_SHARE, _RECOVERED_IMAGES, _TOLERATED_FALL = 0.5, 3, 0.1
# A trained model's loss is below this share of that of the best fixed guess.
_LEARNT = 0.8


class Fit(NamedTuple):
    """How well a model does on each image of a sample.

    Args:
        labels: the data's own, which say what class each image counts for.
        calibrated: the loss once the logits are scaled to suit the sample, so that their size
            plays no part.
    """

    labels: np.ndarray
    right: np.ndarray
    loss: np.ndarray
    calibrated: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, order: np.ndarray | None = None) -> "Fit":
        """From the model's logits on the sample. `order` is the model's number for each label."""
        truth = labels if order is None else order[labels]

        def loss_of(logits: np.ndarray) -> np.ndarray:
            loss = np.nan_to_num(losses.cross_entropy(logits, truth), nan=_WORST_LOSS)
            return np.minimum(loss, _WORST_LOSS)

        margin = losses.margin(logits, truth).numpy()
        unit = np.median(np.nan_to_num(abs(margin), posinf=0)).astype(np.float32) or 1
        calibrated = min((loss_of(logits * (factor / unit)) for factor in _SHARPNESS), key=np.mean)
        return cls(labels, margin < 0, loss_of(logits), calibrated)

    @property
    def recalls(self) -> np.ndarray:
        """The share that is right of each class in the sample."""
        _, places, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        return np.bincount(places, self.right) / counts

    @property
    def beats_a_constant(self) -> bool:
        """Whether it is better, class by class, than one answer to everything."""
        chance = 1 / len(self.recalls) if len(self.recalls) > 1 else 0
        return self.recalls.mean() > chance + np.sqrt(chance / len(self.right))

    @property
    def has_learnt(self) -> bool:
        """Random weights are often right by chance, but seldom sure."""
        return self.loss.mean() < _LEARNT * stats.entropy(np.bincount(self.labels))

    def is_more_often_right(self, other: "Fit", least: float = 0.0) -> bool:
        """By more than chance explains, and by at least that share of the sample."""
        lead, differing = self.right.sum() - other.right.sum(), (self.right != other.right).sum()
        return lead > max(least * len(self.right), _ERRORS * np.sqrt(differing))

    def clearly_beats(self, other: "Fit") -> bool:
        """In all, on a class that may be too rare to show in all, or by its loss."""
        rises, counts = self.recalls - other.recalls, np.unique(self.labels, return_counts=True)[1]
        is_recovered = (rises >= _RECOVERED_SHARE) & (np.rint(rises * counts) >= _RECOVERED_IMAGES)
        return (
            self.is_more_often_right(other, _LEAST_LEAD)
            or (is_recovered.any() and rises.min() >= -_TOLERATED_FALL)
            or self._is_surer(other)
        )

    def _is_surer(self, other: "Fit") -> bool:
        """A ReLU network decides much alike at any scale, and then its loss shows the right one.

        Larger logits alone lower the loss of any model that is mostly right, so that counts only
        if the accuracy is no lower, and the loss stays lower once both are calibrated.
        """
        gain = other.loss - self.loss
        by_chance = _ERRORS * gain.std() / np.sqrt(len(gain))
        needed = max(_LEAST_LOSS_GAIN, _LEAST_LOSS_SHARE * other.loss.mean(), by_chance)
        most = (1 - _CALIBRATED_SHARE) * other.calibrated.mean() - _CALIBRATED_GAIN
        is_as_right = self.right.mean() > 0.5 and self.right.sum() >= other.right.sum()
        return gain.mean() > needed and self.calibrated.mean() < most and is_as_right

    def __str__(self) -> str:
        return f"{self.recalls.mean():.0%} right in the mean class, loss {self.loss.mean():.2f}"
