"""Measure a run's network on its validation images, class by class."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust.data import Source
from tf_crobust.data.arrays import as_unit
from tf_crobust.data.selection import evenly_by_class
from tf_crobust.defenses import Defense
from tf_crobust.defenses.search import Batch
from tf_crobust.runtime import hardware

_BATCH = 64
_FEWEST_OF_A_CLASS = 5


class ValidationSample(NamedTuple):
    """Held-out images, taken evenly by class.

    Args:
        shares: each image's part in a figure over the whole validation split. It is 0 for the
            training images that stand in for a class of which that split has next to none.
    """

    images: np.ndarray
    labels: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(
        cls, source: Source, held_out: int, count: int, fills_classes: bool
    ) -> "ValidationSample":
        """Up to `count` of the last `held_out` training examples."""
        first, every = source.size("train") - held_out, source.labels("train")
        if every is None:
            images, labels = source.first("validation", count, held_out)
            return cls(images, labels, np.full(len(labels), 1 / len(labels)))
        places = first + evenly_by_class(every[first:], count)
        whole, taken = (
            np.bincount(every[at], minlength=every.max() + 1) for at in (slice(first, None), places)
        )
        shares = (whole / np.maximum(taken, 1))[every[places]]
        lacking = np.flatnonzero(fills_classes & (whole[every[:first]] < _FEWEST_OF_A_CLASS))
        wanted = min(count, _FEWEST_OF_A_CLASS * len(np.unique(every[lacking])))
        extra = lacking[evenly_by_class(every[lacking], wanted)]
        images, labels = source.chosen("train", np.concatenate([extra, places]))
        return cls(images, labels, np.pad(shares / shares.sum(), (len(extra), 0)))


class Validator:
    """Puts weights into a float32 defence, and gives its `monitor`'s figures for each image."""

    def __init__(
        self, model: Defense, sample: ValidationSample, strategy: tf.distribute.Strategy
    ) -> None:
        self._model, self._sample, self._strategy = model, sample, strategy
        self._monitor = tf.function(model.monitor, reduce_retracing=True)

    def __call__(self, weights: list[np.ndarray]) -> dict[str, np.ndarray]:
        self._model.network.set_weights(weights)
        images, labels, _ = self._sample
        # Batches of one size share a graph; the last is filled up with the first images.
        rows = np.arange(len(labels))
        count = -(-len(rows) // _BATCH)
        parts = [
            self._monitor(
                Batch(tf.constant(as_unit(images[at])), tf.constant(labels[at], tf.int32))
            )
            for at in np.resize(rows, (count, -(-len(rows) // count)))
        ]
        # Workers whose hardware rounds otherwise must still take the same decisions.
        return {
            name: hardware.from_chief(
                self._strategy, np.concatenate([p[name] for p in parts])[rows]
            )
            for name in sorted(parts[0])
        }
