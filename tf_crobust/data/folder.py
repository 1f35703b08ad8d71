"""Folders of images, by class or with a table of labels, split in `train` and `test` or not."""

import functools
import itertools
import logging
import math
import os
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_crobust.config import MAX_CLASSES, DataConfig
from tf_crobust.data import label_table, pictures
from tf_crobust.data.arrays import check_image_shape
from tf_crobust.data.examples import Examples, Source, Streamed, mixed_order
from tf_crobust.data.label_table import normal
from tf_crobust.errors import UserError, explaining_full_tmpdir
from tf_crobust.store import files, spool

log = logging.getLogger(__name__)

MAX_FILES = 5_000_000
_SHARD_BYTES = 32 << 20
_COLOUR_SAMPLE = 200
# For each of our splits, the subfolders that may hold it, best first.
_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


class FolderSource(Source):
    """A folder of pictures. Without split subfolders, all of it serves as both splits.

    Args:
        class_names: the classes of the model at hand, which then decide the labels.
        background: what shows through transparent pixels.
    """

    def __init__(
        self, config: DataConfig, split: str, class_names: Sequence[str] | None, background: float
    ) -> None:
        self.name, self._background = config.dataset, background
        subfolders = {name.lower(): name for name in _subfolders(self.name)}
        self._roots = {
            ours: max(found, key=_has_labels)  # Test images often come without their labels.
            for ours, names in _SPLIT_FOLDERS.items()
            if (found := [files.join(self.name, subfolders[n]) for n in names if n in subfolders])
        }
        self.is_split = bool(self._roots)
        if not self.is_split:
            self._roots = dict.fromkeys(_SPLIT_FOLDERS, self.name)
        self._classes_in = functools.cache(_files_by_class)
        self._listing = functools.cache(self._list)
        self.class_names = list(class_names or self._own_classes(split))
        self.num_classes = len(self.class_names)
        self._config = config
        paths = self._listing(split)[0]
        size = config.final_size or pictures.inspect(paths[0])[0]
        check_image_shape(size, paths[0])
        sample = paths[:: max(1, len(paths) // _COLOUR_SAMPLE)]
        channels = config.channels or (3 if any(pictures.inspect(p)[1] for p in sample) else 1)
        self.image_shape = (*size, channels)

    def notes(self, split: str) -> list[str]:
        used = posixpath.basename(self._roots.get(split, ""))
        has_test = "test" in map(str.lower, _subfolders(self.name))
        if split != "test" or not has_test or used.lower() == "test":
            return []
        return [f"The test folder of {self.name} has no labels, so its {used} folder was used."]

    def size(self, split: str) -> int:
        return len(self._listing(split)[0])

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
        sizing = bool(config.image_size), config.crop and (config.resize or 0)

        def fill(row: int) -> None:
            images[row] = pictures.decode(
                paths[places[row]], self.image_shape, self._background, *sizing
            )

        with ThreadPoolExecutor(os.cpu_count()) as pool:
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

    def _root(self, split: str) -> str:
        if split not in self._roots:
            raise UserError(f"{self.name} has no {split} folder: add one, or name another folder.")
        return self._roots[split]

    def _own_classes(self, split: str) -> list[str]:
        names = list(self._classes_in(self._roots.get("train") or self._root(split)))
        if len(names) > MAX_CLASSES:
            raise UserError(f"{self.name} has {len(names)} classes; the limit is {MAX_CLASSES}.")
        return sorted(names, key=int) if all(map(str.isdecimal, names)) else names

    def _list(self, split: str) -> tuple[list[str], np.ndarray]:
        root = self._root(split)
        label_of = {normal(name): label for label, name in enumerate(self.class_names or ())}
        by_class = self._classes_in(root)
        if unknown := [name for name in by_class if name not in label_of]:
            raise UserError(
                f"{root} has a class {unknown[0]!r}, which is not among "
                f"{', '.join(list(label_of)[:12])}: rename or remove it."
            )
        pairs = [
            (path, label) for name, label in label_of.items() for path in by_class.get(name, ())
        ]
        if split == "train":
            pairs = [pairs[row] for row in mixed_order(len(pairs))]
        return [path for path, _ in pairs], np.array([label for _, label in pairs], np.int32)


def _subfolders(folder: str) -> list[str]:
    return [
        name
        for name in files.names_in(folder)
        if name not in _SYSTEM_FOLDERS and files.gfile.isdir(files.join(folder, name))
    ]


def _pictures_below(folder: str) -> Iterator[str]:
    for name in files.names_in(folder):
        path = files.join(folder, name)
        if name.lower().endswith(pictures.EXTENSIONS):
            yield path
        elif name.lower().endswith((".heic", ".heif", ".avif")):
            raise UserError(f"{path} is in a format that cannot be read: save it as PNG or JPEG.")
        elif name not in _SYSTEM_FOLDERS and files.gfile.isdir(path):
            yield from _pictures_below(path)


def _list_pictures(folder: str, room: int, root: str) -> list[str]:
    paths = list(itertools.islice(_pictures_below(folder), room + 1))
    if len(paths) > room:
        raise UserError(f"{root} has over {MAX_FILES:,} images, the limit: use TFDS.")
    return paths


def _label_tables(root: str) -> list[str]:
    names = {name.lower(): name for name in files.names_in(root)}
    return [names[name] for name in label_table.FILES if name in names]


def _has_labels(root: str) -> bool:
    return bool(_label_tables(root) or set(map(str.lower, _subfolders(root))) - {"images"})


def _files_by_class(root: str) -> dict[str, list[str]]:
    """The pictures of each class, sorted by class name unless a one-hot table gives an order."""
    by_class: dict[str, list[str]] = {}
    room = MAX_FILES
    for name in _subfolders(root):
        if paths := _list_pictures(files.join(root, name), room, root):
            by_class.setdefault(normal(name), []).extend(paths)
            room -= len(paths)
    tables = _label_tables(root)
    if tables and len(by_class) < 2:  # One subfolder, such as images/, is no class.
        paths = _list_pictures(root, MAX_FILES, root)
        return label_table.files_by_class(files.join(root, tables[0]), paths)
    if not by_class:
        raise UserError(
            f"{root} has no images in class folders, such as {root}/cat/1.png, and no labels.csv."
        )
    return dict(sorted(by_class.items()))
