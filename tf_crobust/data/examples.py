"""What every source provides: splits, held in memory if they fit and streamed if not."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.data import classes
from tf_crobust.errors import UserError
from tf_crobust.store import files, spool

STREAM_ABOVE_BYTES = 1 << 30
SHUFFLE_BUFFER_BYTES = 256 << 20


class Examples(abc.ABC):
    """Labelled images that can be read in a seeded order."""

    size: int
    fingerprint: str

    @abc.abstractmethod
    def records(self, seed: int) -> tf.data.Dataset:
        """One cheap handle per example, shuffled by `seed`."""

    @abc.abstractmethod
    def decode(self, records: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The images and labels of a batch of handles."""


class InMemory(Examples):
    """Examples that are held as tensors on the host."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.size = len(labels)
        self.fingerprint = files.fingerprint(images, labels)
        with tf.device("CPU"):
            self._images, self._labels = tf.constant(images), tf.constant(labels)

    def records(self, seed: int) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(
            np.random.RandomState(seed).permutation(self.size)
        )

    def decode(self, records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.gather(self._images, records), tf.gather(self._labels, records)


@dataclasses.dataclass
class Streamed(Examples):
    """Read from disk in every epoch: shards in a seeded order, then a shuffle buffer."""

    size: int
    fingerprint: str
    record_bytes: int
    read_shards: Callable[[int], tf.data.Dataset]
    decode_batch: Callable[[Any], tuple[tf.Tensor, tf.Tensor]]

    def records(self, seed: int) -> tf.data.Dataset:
        buffer = max(1, SHUFFLE_BUFFER_BYTES // self.record_bytes)
        return self.read_shards(seed).shuffle(buffer, seed, reshuffle_each_iteration=False)

    def decode(self, records: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return self.decode_batch(records)


class Source(abc.ABC):
    """A data set. `test` keeps the source's own order; `train` has one fixed, mixed order.

    The validation split is the end of `train`, so it is the same for every seed, and never
    touches the test set.
    """

    name: str
    image_shape: tuple[int, ...]
    num_classes: int
    class_names: list[str] | None = None
    # False for a set that is all in one piece, which then serves as either split.
    is_split = True
    # False if the split that it was opened for has none. Its labels are then zeros.
    has_labels = True

    @abc.abstractmethod
    def size(self, split: str) -> int:
        """How many examples `train` or `test` has; a missing split is refused."""

    @abc.abstractmethod
    def read(self, split: str, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Images and labels, in memory."""

    def notes(self, split: str) -> list[str]:
        """What a reader of figures on `test` or `validation` should know about the examples."""
        return []

    def renumber(self, class_names: Sequence[str]) -> None:
        """Labels each example by the place of its class among these names, spelt as its own."""
        self.class_names, self.num_classes = list(class_names), len(class_names)

    def numbers_of(self, own: Sequence[str]) -> np.ndarray:
        """The label of each class that it has written so."""
        places = {classes.normal(name): n for n, name in enumerate(self.class_names or ())}
        if unknown := [name for name in own if name not in places]:
            raise UserError(
                f"{self.name} has a class {unknown[0]!r}, which is not among "
                f"{classes.listed(list(places))}: rename or remove it."
            )
        return np.array([places[name] for name in own], np.int32)

    def labels(self, split: str) -> np.ndarray | None:
        """Those of a whole split, or None if only reading all of its images would give them."""
        return None

    def stream(self, stop: int) -> Examples:
        """The first `stop` training examples, which are too many to hold in memory."""
        return InMemory(*self.read("train", 0, stop))

    def validation_size(self, wanted: int | None) -> int:
        """How many training examples are held out: by default a tenth, up to 2,000."""
        total = self.size("train")
        if wanted is not None and wanted >= total:
            raise UserError(f"--validation_examples={wanted} leaves none of {total} to train on.")
        return min(total // 10, 2000) if wanted is None else wanted

    def training(self, count: int | None, held_out: int) -> Examples:
        """Up to `count` examples to train on, in memory if they fit."""
        stop = min(self.size("train") - held_out, count or math.inf)
        if stop * math.prod(self.image_shape) > STREAM_ABOVE_BYTES:
            return self.stream(int(stop))
        return InMemory(*self.read("train", 0, int(stop)))

    def first(
        self, split: str, count: int | None, held_out: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first `count` examples of `test` or `validation`; all of them for None."""
        size = self.evaluated_size(split, held_out)
        return self.chosen(split, np.arange(min(size, count or size)), held_out)

    def evaluated_size(self, split: str, held_out: int | None = None) -> int:
        """How many examples `test` or `validation` has; an empty one is refused."""
        size = self.validation_size(held_out) if split == "validation" else self.size(split)
        if not size:
            raise UserError(f"{self.name} has no examples in that split.")
        return size

    def chosen(
        self, split: str, places: np.ndarray, held_out: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The examples at these sorted indices of `test` or `validation`. Large sets go to disk."""
        if split == "validation":
            split, places = "train", places + self.size("train") - self.validation_size(held_out)
        images, labels = None, []
        for part in self.in_blocks(split, places):
            images = images or spool.Spool(self.image_shape, part[0].dtype)
            images.append(part[0])
            labels.append(part[1])
        assert images is not None
        return images.array(), np.concatenate(labels)

    def in_blocks(self, split: str, places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The images and labels at these sorted indices, a few megabytes at a time."""
        blocks = places // spool.rows_per_block(self.image_shape)
        for rows in np.split(places, np.flatnonzero(np.diff(blocks)) + 1):
            images, labels = self.read(split, int(rows[0]), int(rows[-1]) + 1)
            yield images[rows - rows[0]], labels[rows - rows[0]]


def mixed_order(size: int) -> np.ndarray:
    """The fixed order of a training split. RandomState's stream is frozen across NumPy releases."""
    return np.random.RandomState(2210).permutation(size)
