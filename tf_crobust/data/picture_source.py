"""What sources of encoded pictures share: decoding them in blocks, and into shards to stream."""

import abc
import functools
import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_crobust.config import DataConfig
from tf_crobust.data import pictures
from tf_crobust.data.arrays import check_image_shape
from tf_crobust.data.examples import Examples, Source, Streamed
from tf_crobust.errors import explaining_full_tmpdir
from tf_crobust.runtime import cores
from tf_crobust.store import files, spool

log = logging.getLogger(__name__)

MAX_FILES = 5_000_000
# For each of our splits, the names that it may go by, best first.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
_SHARD_BYTES = 32 << 20  # Shards are shuffled whole, so a large set needs many.
# So many pictures show whether a set has colour, and how many of its 16 bits it uses.
_COLOUR_SAMPLE, _DEPTH_SAMPLE = 200, 32


class PictureSource(Source):
    """A subclass sets up its classes, and then calls this.

    Args:
        background: what shows through transparent pixels.
    """

    def __init__(self, config: DataConfig, split: str, background: float) -> None:
        self._config, self._background = config, background
        self._listing = functools.cache(self._list)
        paths = self._listing(split)[0]
        size = config.final_size or pictures.inspect(paths[0])[0]
        check_image_shape(size, str(paths[0]))
        if not config.white_level:
            pictures.refuse_unused_bits(paths[:: max(1, len(paths) // _DEPTH_SAMPLE)])
        sample = paths[:: max(1, len(paths) // _COLOUR_SAMPLE)]
        channels = config.channels or (3 if any(pictures.inspect(p)[1] for p in sample) else 1)
        self.image_shape = (*size, channels)

    @abc.abstractmethod
    def _list(self, split: str) -> tuple[Sequence[pictures.File], np.ndarray]:
        """The pictures of a split in its order, and their labels."""

    def size(self, split: str) -> int:
        return len(self._listing(split)[0])

    def renumber(self, class_names: Sequence[str]) -> None:
        super().renumber(class_names)
        self._listing.cache_clear()

    def labels(self, split: str) -> np.ndarray:
        return self._listing(split)[1]

    def read(self, split: str, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return self._decoded(split, np.arange(start, stop))

    def in_blocks(self, split: str, places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        size = spool.rows_per_block(self.image_shape)
        return (
            self._decoded(split, rows) for rows in np.split(places, range(size, len(places), size))
        )

    def _decoded(self, split: str, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (paths, labels), config = self._listing(split), self._config
        images = np.empty((len(places), *self.image_shape), np.uint8)

        def fill(row: int) -> None:
            path = paths[places[row]]
            images[row] = pictures.decode_as(config, path, self.image_shape, self._background)

        with ThreadPoolExecutor(cores.usable()) as pool:
            list(pool.map(fill, range(len(images))))
        return images, labels[places]

    def stream(self, stop: int) -> Examples:
        """Decodes each file once, into temporary shards of raw pixels."""
        with explaining_full_tmpdir():
            scratch = tempfile.TemporaryDirectory(prefix="crobust-")
        log.info("Decoding %d images into %s", stop, scratch.name)
        record_bytes = 4 + math.prod(self.image_shape)
        per_shard = max(1, _SHARD_BYTES // record_bytes)
        starts, digests = range(0, stop, per_shard), []
        for start in starts:
            images, labels = self.read("train", start, min(stop, start + per_shard))
            label_bytes = labels.astype("<i4")[:, None].view(np.uint8)
            rows = np.hstack([label_bytes, images.reshape(len(labels), -1)])
            with explaining_full_tmpdir():
                Path(scratch.name, str(start)).write_bytes(rows.tobytes())
            digests.append(files.fingerprint(rows))

        def read_shards(seed: int) -> tf.data.Dataset:
            order = np.random.RandomState(seed).permutation(starts)
            shards = [files.join(scratch.name, str(start)) for start in order]
            return tf.data.FixedLengthRecordDataset(shards, record_bytes)

        def decode(records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            labels = tf.io.decode_raw(tf.strings.substr(records, 0, 4), tf.int32)[:, 0]
            pixels = tf.io.decode_raw(records, tf.uint8)[:, 4:]
            return tf.reshape(pixels, [-1, *self.image_shape]), labels

        return Streamed(stop, files.fingerprint(*digests), record_bytes, read_shards, decode)
