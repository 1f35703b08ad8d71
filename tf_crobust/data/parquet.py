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
from tf_crobust.data.examples import mixed_order
from tf_crobust.data.label_table import normal
from tf_crobust.data.npz import MAX_ARRAY_BYTES
from tf_crobust.data.picture_source import MAX_FILES, SPLIT_NAMES, PictureSource
from tf_crobust.data.pictures import Embedded
from tf_crobust.errors import UserError, first_line
from tf_crobust.store import files

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class")
_UNLABELLED = -1


class ParquetSource(PictureSource):
    """One file, which serves as either split, or a folder of files that are named for theirs.

    Args:
        class_names: the classes of the model at hand. Where the file's classes have names that are
            all among them, they decide the labels.
    """

    def __init__(
        self,
        config: DataConfig,
        paths: Sequence[str],
        split: str,
        class_names: Sequence[str] | None,
        background: float,
    ) -> None:
        self.name, self._first_label = config.dataset, config.first_label
        self._rows = functools.cache(_Rows)
        by_name: dict[str, list[str]] = {}
        for path in paths if files.gfile.isdir(self.name) else ():
            for word in set(re.split("[^a-z]+", posixpath.relpath(path, self.name).lower())):
                by_name.setdefault(word, []).append(path)
        self._paths = {
            ours: max(found, key=lambda paths: self._rows(paths).labels is not None)
            for ours, names in SPLIT_NAMES.items()
            if (found := [tuple(by_name[name]) for name in names if name in by_name])
        }
        self.is_split = bool(self._paths)
        self._paths = self._paths or dict.fromkeys(SPLIT_NAMES, tuple(paths))
        rows = self._rows_of(split)
        self.has_labels = rows.labels is not None
        own = self._rows(self._paths.get("train", self._paths[split])).names
        by_names = bool(class_names and own) and set(own) <= set(map(normal, class_names or ()))
        self.class_names = list(class_names or own) if by_names or not own else own
        if class_names and not by_names and rows.are_text:
            raise UserError(f"{self.name} has classes that are not among those of the model.")
        super().__init__(config, split, background)
        self.num_classes = len(self.class_names) or int(self._listing(split)[1].max()) + 1
        self.class_names = self.class_names or None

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
        if rows.names and self.has_labels:
            places = {normal(name): place for place, name in enumerate(self.class_names or ())}
            if rows.names != self.class_names:
                if unknown := [name for name in rows.names if name not in places]:
                    raise UserError(f"The {split} split of {self.name} alone has {unknown[0]!r}.")
                labels = np.array([places[name] for name in rows.names], np.int32)[labels]
        elif self.has_labels:
            if labels.min() < self._first_label:
                raise UserError(f"{self.name} has a label 0: leave out --first_label.")
            labels = labels - self._first_label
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
    folders = [
        path
        for path in inner
        if posixpath.basename(path) in ("data", *sum(SPLIT_NAMES.values(), ()))
    ]
    inner += [files.join(folder, entry) for folder in folders for entry in files.names_in(folder)]
    return [path for path in inner if path.lower().endswith(".parquet")]


class _Rows:
    """The rows of some files. A picture's group of rows is read when the picture is.

    Attributes:
        names: of the classes, if the files give them.
        are_text: whether the labels are stored as those names.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._lock, self._group = threading.Lock(), functools.lru_cache(2)(_read_group)
        self.pictures: list[Embedded] = []
        self._bytes, self._name, cells, self.names = 0, paths[0], list[Any](), list[str]()
        for path in paths:
            with _opened(path) as file:
                if len(self.pictures) + file.metadata.num_rows > MAX_FILES:
                    raise UserError(f"{path} has over {MAX_FILES:,} images, the limit: use TFDS.")
                image, label, self.names = _columns(path, file.schema_arrow)
                cells += file.read([label]).column(0).to_pylist() if label else []
                self._add_pictures(path, image, file.metadata)
        if not self.pictures:
            raise UserError(f"{paths[0]} has no rows.")
        self.are_text = any(isinstance(cell, str) for cell in cells)
        self.labels = None if set(cells) <= {_UNLABELLED, None} else self._as_labels(cells)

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
        return (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    def _as_labels(self, cells: list[Any]) -> np.ndarray:
        if None in cells or len(cells) != len(self.pictures):
            raise UserError(f"Some rows of {self._name} have no label: leave those rows out.")
        if self.are_text:
            cells = [normal(cell) for cell in cells]
            self.names = sorted(set(cells), key=int if all(map(str.isdecimal, cells)) else None)
            cells = list(map({name: label for label, name in enumerate(self.names)}.get, cells))
        labels = clean_labels(cells, len(cells), f"The labels of {self._name}")
        if self.names and labels.max() >= len(self.names):
            raise UserError(f"{self._name} has a label {labels.max()}, which names no class.")
        return labels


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
    if len(images) != 1 or len(labels := labels or classed) > 1:
        raise UserError(
            f"{path} has the columns {', '.join(schema.names)}. It needs one of encoded pictures, "
            "named image, and its classes in one named label."
        )
    names = features[labels[0]]["names"] if labels and labels[0] in classed else []
    return images[0], labels[0] if labels else None, [normal(str(name)) for name in names]
