"""Parquet files of encoded images and labels, as Hugging Face stores them."""

import contextlib
import functools
import json
import posixpath
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tf_crobust.config import DataConfig
from tf_crobust.data.arrays import clean_labels
from tf_crobust.data.classes import in_order, normal
from tf_crobust.data.examples import mixed_order
from tf_crobust.data.label_table import LABEL_HEADERS
from tf_crobust.data.npz import MAX_ARRAY_BYTES
from tf_crobust.data.picture_source import MAX_FILES, SPLIT_NAMES, PictureSource
from tf_crobust.data.pictures import Embedded
from tf_crobust.errors import UserError, first_line
from tf_crobust.store import files

_LABEL_COLUMNS = ("label", "labels", "fine_label", *LABEL_HEADERS)
# Columns that only say which picture a row is, or how large.
_NO_LABELS = re.compile(
    r"(.*_)?(id|index|path|url|filename)|file_name|width|height|__index.*", re.I
)
_SHARD = re.compile(r"([-_./](part[-_]?)?\d+(-of-\d+(-\w+)?)?)?\.parquet$")
_UNLABELLED = -1


class ParquetSource(PictureSource):
    """One file, which serves as either split, or a folder of files that are named for theirs."""

    def __init__(
        self, config: DataConfig, paths: Sequence[str], split: str, background: float
    ) -> None:
        self.name, self._first_label = config.dataset, config.first_label
        self._rows = functools.cache(_Rows)
        by_split = _by_split(self.name, paths) if files.gfile.isdir(self.name) else {}
        self._paths = {
            ours: max(found, key=lambda paths: self._rows(paths).labels is not None)
            for ours, found in by_split.items()
        }
        self.is_split = bool(self._paths)
        self._paths = self._paths or dict.fromkeys(SPLIT_NAMES, tuple(paths))
        rows = self._rows_of(split)
        self.has_labels = rows.labels is not None
        trained = self._rows(self._paths.get("train", self._paths[split])).names
        self.class_names = _all_names([trained, rows.names]) if rows.names else None
        super().__init__(config, split, background)
        self.num_classes = len(self.class_names or ()) or int(self.labels(split).max()) + 1

    def _rows_of(self, split: str) -> "_Rows":
        if split not in self._paths:
            raise UserError(
                f"{self.name} has no file for the {split} split, such as {split}.parquet."
            )
        return self._rows(self._paths[split])

    def _list(self, split: str) -> tuple[list[Embedded], np.ndarray]:
        rows = self._rows_of(split)
        if rows.labels is None and self.has_labels:
            raise UserError(f"The {split} split of {self.name} has no labels.")
        labels = np.zeros(len(rows.pictures), np.int32) if rows.labels is None else rows.labels
        if self.has_labels and not rows.names:
            if labels.min() < self._first_label:
                raise UserError(f"{self.name} has a label 0: leave out --first_label.")
            labels = labels - self._first_label
        if self.has_labels and self.class_names:
            labels = self.numbers_of(rows.names or [*map(str, range(labels.max() + 1))])[labels]
        if split != "train":
            return rows.pictures, labels
        rows.keep_in_memory()
        order = mixed_order(len(labels))
        return [rows.pictures[row] for row in order], labels[order]


def files_of(name: str) -> list[str]:
    """The Parquet files at a path, or in a folder and those directly in it."""
    if not files.gfile.isdir(name):
        return [name] * (name.lower().endswith(".parquet") and files.gfile.exists(name))
    inner = [files.join(name, entry) for entry in files.names_in(name)]
    inner += [files.join(folder, entry) for folder in inner for entry in files.names_in(folder)]
    return [path for path in inner if path.lower().endswith(".parquet")]


def _by_split(folder: str, paths: Sequence[str]) -> dict[str, list[tuple[str, ...]]]:
    """For each of our splits, the sets of shards that could be it, best first."""
    shards: dict[str, list[str]] = {}
    for path in paths:
        shards.setdefault(_SHARD.sub("", posixpath.relpath(path, folder).lower()), []).append(path)
    by_split: dict[str, list[tuple[str, ...]]] = {}
    for ours, names in SPLIT_NAMES.items():
        # mnist_test is a test split, but test_corrupted is not where there is a plain one.
        for separators in ("/", "[^a-z]+"):
            for name in () if ours in by_split else names:
                stems = [stem for stem in shards if name in re.split(separators, stem)]
                if len({stem.partition(f"{name}/")[0] for stem in stems}) > 1:
                    raise UserError(
                        f"{folder} has several {name} splits, {' and '.join(stems[:2])}: name the "
                        "subfolder or the file of one with --dataset."
                    )
                if stems:
                    by_split.setdefault(ours, []).append(sum((tuple(shards[s]) for s in stems), ()))
    return by_split


def _all_names(lists: Sequence[list[str]]) -> list[str]:
    """The longest list of classes if that has them all, and otherwise all of them, sorted."""
    longest, names = max(lists, key=len), {name for names in lists for name in names}
    return longest if names <= set(longest) else in_order(list(names))


class _Rows:
    """The rows of some files. A picture's group of rows is read when the picture is.

    Attributes:
        names: of the classes, if the files give them.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._lock, self._group = threading.Lock(), functools.lru_cache(2)(_read_group)
        self.pictures: list[Embedded] = []
        self._bytes, self._name, cells, listed = 0, paths[0], list[Any](), list[list[str]]()
        for path in paths:
            with _opened(path) as file:
                if len(self.pictures) + file.metadata.num_rows > MAX_FILES:
                    raise UserError(f"{path} has over {MAX_FILES:,} images, the limit: use TFDS.")
                image, label, names = _columns(path, file.schema_arrow)
                cells += _written(path, file.read([label]).column(0), names) if label else []
                listed.append(names)
                self._add_pictures(path, image, file.metadata)
        if not self.pictures:
            raise UserError(f"{paths[0]} has no rows.")
        texts = {cell for cell in cells if isinstance(cell, str)}
        self.names = _all_names([*listed, in_order(list(texts))]) if texts else []
        self.labels = None if set(cells) <= {None} else self._as_labels(cells)

    def keep_in_memory(self) -> None:
        """For reading in a mixed order, which would read each group again and again."""
        if self._bytes > MAX_ARRAY_BYTES:
            raise UserError(
                f"The training split of {self._name} is past the limit of {MAX_ARRAY_BYTES >> 30} "
                "GiB for Parquet: use a folder of images or TFDS, which stream."
            )
        self._group = functools.cache(_read_group)

    def _add_pictures(self, path: str, column: str, metadata: Any) -> None:
        first = len(self.pictures)
        for group in range(metadata.num_row_groups):
            self._bytes += metadata.row_group(group).total_byte_size
            for row in range(metadata.row_group(group).num_rows):
                read = functools.partial(self._read, path, column, group, row)
                self.pictures.append(Embedded(f"Row {len(self.pictures) - first} of {path}", read))

    def _read(self, path: str, column: str, group: int, row: int) -> bytes:
        with self._lock:
            cell = self._group(path, column, group)[row].as_py()
        if not (content := cell["bytes"] if isinstance(cell, dict) else cell):
            raise UserError(
                f"{path} does not embed all its pictures, as when `to_parquet` keeps their paths "
                "alone: give --dataset the pictures' own folder, or embed their bytes."
            )
        return content

    def _as_labels(self, cells: list[Any]) -> np.ndarray:
        if None in cells or len(cells) != len(self.pictures):
            raise UserError(f"Some rows of {self._name} have no label: leave those rows out.")
        places = {name: label for label, name in enumerate(self.names)}
        if places and not all(cell in places for cell in cells):
            raise UserError(f"Only some of the files beside {self._name} name their classes.")
        labels = [places.get(cell, cell) for cell in cells]
        return clean_labels(labels, len(cells), f"The labels of {self._name}")


def _written(path: str, column: Any, names: list[str]) -> list[Any]:
    """Each row's class by name, as shards may number them apart; or else its number, or None."""
    if pa.types.is_nested(column.type):
        raise UserError(f"{path} gives each picture a list of labels: give each one class.")
    cells = [None if cell == _UNLABELLED else cell for cell in column.to_pylist()]
    spelt = dict[Any, str](enumerate(names))
    if names and (odd := {cell for cell in cells if isinstance(cell, int)} - spelt.keys()):
        raise UserError(f"{path} has a label {max(odd)}, which names no class.")
    return [normal(cell) if isinstance(cell, str) else spelt.get(cell, cell) for cell in cells]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[parquet.ParquetFile]:
    try:
        source = path if files.is_local(path) else pa.BufferReader(files.read_bytes(path))
        with parquet.ParquetFile(source) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}.") from error


def _read_group(path: str, column: str, group: int) -> Any:
    with _opened(path) as file:
        return file.read_row_group(group, [column]).column(0)


def _columns(path: str, schema: pa.Schema) -> tuple[str, str | None, list[str]]:
    """The columns of the images and of the labels, and the names of the classes."""

    def is_image(kind: pa.DataType) -> bool:
        is_struct = pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
        return is_struct or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    classed = [
        n for n in schema.names if isinstance(features.get(n), dict) and "names" in features[n]
    ]
    images = [field.name for field in schema if is_image(field.type)]
    images = ["image"] if "image" in images else images
    labels = [n for wanted in _LABEL_COLUMNS for n in schema.names if n.lower() == wanted][:1]
    labels = labels or classed
    unread = [
        name for name in schema.names if name not in images and not _NO_LABELS.fullmatch(name)
    ]
    if len(images) != 1 or len(labels) > 1 or (unread and not labels):
        raise UserError(
            f"{path} has the columns {', '.join(schema.names)}. It needs one of encoded pictures, "
            "named image, and its classes in one named label. If it has no labels, keep the "
            "pictures alone."
        )
    names = features[labels[0]]["names"] if labels and labels[0] in classed else []
    return images[0], labels[0] if labels else None, [normal(str(name)) for name in names]
