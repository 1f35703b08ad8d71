"""Folders of images, by class or with a table of labels, split in `train` and `test` or not."""

import functools
import itertools
import posixpath
import re
from collections.abc import Iterator

import numpy as np

from tf_crobust.config import MAX_CLASSES, DataConfig
from tf_crobust.data import label_table, pictures
from tf_crobust.data.classes import normal
from tf_crobust.data.examples import mixed_order
from tf_crobust.data.picture_source import MAX_FILES, SPLIT_NAMES, PictureSource
from tf_crobust.errors import UserError
from tf_crobust.store import files

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")
_TABLE = re.compile(r"(?!readme|licen[cs]e).*\.([ct]sv|txt|jsonl?|xlsx?|xml|parquet|mat|npy)", re.I)
_NO_CLASS = ""
_NO_CLASSES = "has no images in class folders, such as cat/1.png, and no labels.csv."


class FolderSource(PictureSource):
    """A folder of pictures. Without split subfolders, all of it serves as both splits.

    Args:
        background: what shows through transparent pixels.
    """

    def __init__(self, config: DataConfig, split: str, background: float) -> None:
        self.name = config.dataset
        subfolders = {name.lower(): name for name in _subfolders(self.name)}
        self._roots = {
            ours: max(found, key=_has_labels)  # Test images often come without their labels.
            for ours, names in SPLIT_NAMES.items()
            if (found := [files.join(self.name, subfolders[n]) for n in names if n in subfolders])
        }
        self.is_split = bool(self._roots)
        if not self.is_split:
            self._roots = dict.fromkeys(SPLIT_NAMES, self.name)
        self._classes_in = functools.cache(_files_by_class)
        self.has_labels = _NO_CLASS not in self._classes_in(self._root(split))
        if not self.has_labels:
            _refuse_unread_tables(self.name, self._root(split))
        self.class_names = self._own_classes(split) if self.has_labels else []
        self.num_classes = len(self.class_names)
        super().__init__(config, split, background)

    def notes(self, split: str) -> list[str]:
        used = posixpath.basename(self._roots.get(split, ""))
        has_test = "test" in map(str.lower, _subfolders(self.name))
        if split != "test" or not has_test or used.lower() == "test":
            return []
        return [f"The test folder has no labels, so the {used} folder was used."]

    def _root(self, split: str) -> str:
        if split not in self._roots:
            raise UserError(f"{self.name} has no {split} folder: add one, or name another folder.")
        return self._roots[split]

    def _own_classes(self, split: str) -> list[str]:
        """Those of the training images count too, as a test folder may lack some."""
        trained = list(self._classes_in(self._roots.get("train") or self._root(split)))
        further = [name for name in self._classes_in(self._root(split)) if name not in trained]
        names = sorted({*trained, *further} - {_NO_CLASS}) if further else trained
        if len(names) > MAX_CLASSES:
            raise UserError(f"{self.name} has {len(names)} classes; the limit is {MAX_CLASSES}.")
        return sorted(names, key=int) if all(map(str.isdecimal, names)) else names

    def _list(self, split: str) -> tuple[list[str], np.ndarray]:
        root = self._root(split)
        by_class = self._classes_in(root)
        if _NO_CLASS in by_class:
            if self.has_labels:
                raise UserError(f"{root} {_NO_CLASSES}")
            return by_class[_NO_CLASS], np.zeros(len(by_class[_NO_CLASS]), np.int32)
        numbered = sorted(zip(self.numbers_of(list(by_class)), by_class.values(), strict=True))
        pairs = [(path, label) for label, paths in numbered for path in paths]
        if split == "train":
            pairs = [pairs[row] for row in mixed_order(len(pairs))]
        return [path for path, _ in pairs], np.array([label for _, label in pairs], np.int32)


def _subfolders(folder: str) -> list[str]:
    return [
        name
        for name in files.names_in(folder)
        if name not in _SYSTEM_FOLDERS and files.gfile.isdir(files.join(folder, name))
    ]


def pictures_below(folder: str) -> Iterator[str]:
    """The image files in a folder and in all those within it."""
    for name in files.names_in(folder):
        path = files.join(folder, name)
        if name.lower().endswith(pictures.EXTENSIONS):
            yield path
        elif name.lower().endswith((".heic", ".heif", ".avif")):
            raise UserError(f"{path} is in a format that cannot be read: save it as PNG or JPEG.")
        elif name not in _SYSTEM_FOLDERS and files.gfile.isdir(path):
            yield from pictures_below(path)


def _list_pictures(folder: str, room: int, root: str) -> list[str]:
    paths = list(itertools.islice(pictures_below(folder), room + 1))
    if len(paths) > room:
        raise UserError(f"{root} has over {MAX_FILES:,} images, the limit: use TFDS.")
    return paths


def _label_tables(root: str) -> list[str]:
    names = {name.lower(): name for name in files.names_in(root)}
    return [names[name] for name in label_table.FILES if name in names]


def _refuse_unread_tables(*folders: str) -> None:
    """Pictures beside a table that was not read may well have labels."""
    for folder in folders:
        for name in files.names_in(folder):
            if _TABLE.fullmatch(name):
                raise UserError(
                    f"{files.join(folder, name)} may hold the labels of these pictures. If it "
                    "does, save it beside them as labels.csv, with lines such as 1.png,cat. If "
                    "they have none, move it elsewhere."
                )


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
    table = files.join(root, *tables[:1])
    # One subfolder, such as images/, is no class.
    if tables and (len(by_class) < 2 or label_table.overrides_folders(table)):
        return label_table.files_by_class(table, _list_pictures(root, MAX_FILES, root))
    if not set(map(str.lower, by_class)) - {"images"}:
        if not (paths := _list_pictures(root, MAX_FILES, root)):
            raise UserError(f"{root} {_NO_CLASSES}")
        return {_NO_CLASS: paths}
    return dict(sorted(by_class.items()))
