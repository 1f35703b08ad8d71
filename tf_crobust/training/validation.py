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


class Sample(NamedTuple):
    """Images of one split, taken evenly by class.

    Args:
        shares: each image's part in a figure over the whole split. It is 0 for the
            training images that stand in for a class of which that split has next to none.
    """

    images: np.ndarray
    labels: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, source: Source, held_out: int, count: int, fills_classes: bool) -> "Sample":
        """Up to `count` of the last `held_out` training examples."""
        first, every = source.size("train") - held_out, source.labels("train")
        if every is None:
            return cls._alike(*source.first("validation", count, held_out))
        places, shares = _evenly(every[first:], count)
        sizes = np.bincount(every[first:], minlength=every.max() + 1)
        lacking = np.flatnonzero(fills_classes & (sizes[every[:first]] < _FEWEST_OF_A_CLASS))
        wanted = min(count, _FEWEST_OF_A_CLASS * len(np.unique(every[lacking])))
        extra = lacking[evenly_by_class(every[lacking], wanted)]
        images, labels = source.chosen("train", np.concatenate([extra, first + places]))
        return cls(images, labels, np.pad(shares, (len(extra), 0)))

    @classmethod
    def of_test(cls, source: Source, count: int) -> "Sample":
        """Up to `count` test examples."""
        if (every := source.labels("test")) is None:
            return cls._alike(*source.first("test", count))
        places, shares = _evenly(every, count)
        return cls(*source.chosen("test", places), shares)

    @classmethod
    def _alike(cls, images: np.ndarray, labels: np.ndarray) -> "Sample":
        return cls(images, labels, np.full(len(labels), 1 / len(labels)))


def _evenly(labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Places that are taken evenly by class, and the share of the examples behind each."""
    places = evenly_by_class(labels, count)
    shares = np.bincount(labels)[labels[places]] / np.bincount(labels[places])[labels[places]]
    return places, shares / shares.sum()


class Validator:
    """Puts weights into a float32 defence, and gives its `monitor`'s figures for each image."""

    def __init__(self, model: Defense, strategy: tf.distribute.Strategy) -> None:
        self.network, self._strategy = model.network, strategy
        self._monitor = tf.function(model.monitor, reduce_retracing=True)

    def __call__(
        self, weights: list[np.ndarray], sample: Sample, attacks: bool = True
    ) -> dict[str, np.ndarray]:
        self.network.set_weights(weights)
        images, labels, _ = sample
        # Batches of one size share a graph; the last is filled up with the first images.
        rows = np.arange(len(labels))
        count = -(-len(rows) // _BATCH)
        parts = [
            self._monitor(
                Batch(tf.constant(as_unit(images[at])), tf.constant(labels[at], tf.int32)), attacks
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
