"""A folder whose pictures are labelled by a `labels.csv`, and a file of class names."""

import csv
import importlib.util
import io
import json
import logging
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tf_crobust.data import pictures
from tf_crobust.errors import UserError
from tf_crobust.store import files

log = logging.getLogger(__name__)

# The last is Tiny ImageNet's, which has no header, and a box after each label.
FILES = ("labels.csv", "labels.tsv", "labels.txt", "val.txt", "val_annotations.txt")
_LABEL_HEADERS = (
    *("label", "labels", "class", "class name", "class_name", "category", "target"),
    *("truelabel", "predictionstring"),
)
_ONE, _ZERO = re.compile(r"1([.,]0+)?|true", re.I), re.compile(r"0([.,]0+)?|false|", re.I)
_Rows = list[tuple[int, list[str]]]


def normal(name: str) -> str:
    """macOS spells accents as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def files_by_class(table: str, paths: Sequence[str]) -> dict[str, list[str]]:
    """The pictures of each class, among the `paths` below the table's folder."""
    known = _by_spelling(posixpath.dirname(table), paths)
    rows, delimiter = _rows(table, known)
    first = next(place for place, (_, cells) in enumerate(rows) if _names_any(cells, known))
    for line, cells in rows[:first]:
        if any(cell.lower().endswith(pictures.EXTENSIONS) for cell in cells):
            raise UserError(f"Line {line} of {table} names no picture in its folder: {cells[0]!r}.")
    header = [cell.lower() for cell in rows[first - 1][1]] if first else []
    if table.lower().endswith(FILES[-1]) and not header:
        header = ["file", "label"]
    file_column, label_columns = _columns(table, header, rows[first:], known)
    one_hot = [rows[first - 1][1][column] for column in label_columns if len(label_columns) > 1]
    labels: dict[str, str] = {}
    for line, cells in rows[first:]:
        name, *marks = (cells[c] if c < len(cells) else "" for c in (file_column, *label_columns))
        label = _marked_class(table, line, one_hot, marks) if one_hot else marks[0]
        if "predictionstring" in header:  # Kaggle's ImageNet: each box follows its class.
            label = label.partition(" ")[0]
        if (path := known.get(_key(name))) is None:
            raise UserError(f"Line {line} of {table} names no picture in its folder: {name!r}.")
        if not label:
            raise UserError(f"Line {line} of {table} gives {name} no label.")
        if any(cells[max(len(header), len(rows[first][1])) :]):
            raise UserError(f"Line {line} of {table} has too many {delimiter!r}: quote its label.")
        # A spreadsheet may have turned class 3 into 3.0.
        label = re.sub(r"^(\d+)[.,]0+$", r"\1", label)
        if labels.setdefault(path, label) != label:
            raise UserError(f"Line {line} of {table} gives {name} a second label, {label!r}.")
    _refuse_look_alikes(table, sorted(set(labels.values())))
    if unlisted := len(paths) - len(labels):
        log.warning("%d picture(s) are not in %s, and are left out.", unlisted, table)
    by_class: dict[str, list[str]] = {name: [] for name in one_hot or sorted(set(labels.values()))}
    for path in sorted(labels):
        by_class[labels[path]].append(path)
    return by_class


def read_class_names(given: Sequence[str] | files.PathLike) -> list[str]:
    """The names as they are listed, or from the one file that is given in their place."""
    names = [str(name) for name in given] if _is_listing(given) else [str(given)]  # type: ignore[union-attr]
    if len(names) == 1:
        names = _names_in_file(names[0])
    if repeated := [name for name, count in Counter(map(normal, names)).items() if count > 1]:
        raise UserError(f"--class_names lists {repeated[0]!r} twice: give each class its own name.")
    return names


def wordnet_ids() -> list[str]:
    """ImageNet's 1,000 classes in the order of every pretrained model, from the list in TFDS."""
    tfds = importlib.util.find_spec("tensorflow_datasets")  # Importing it takes seconds.
    assert tfds is not None and tfds.origin is not None
    path = Path(tfds.origin).with_name("datasets") / "imagenet2012" / "labels.txt"
    return path.read_text(encoding="utf-8").split()


def _marked_class(table: str, line: int, classes: list[str], marks: list[str]) -> str:
    marked = [name for name, mark in zip(classes, marks, strict=True) if _ONE.fullmatch(mark)]
    if len(marked) != 1:
        raise UserError(f"Line {line} of {table} must mark one class, but marks {len(marked)}.")
    return marked[0]


def _refuse_look_alikes(table: str, labels: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        # Single letters, as in A and a, may well be two classes.
        if len(plain) > 1 and seen.setdefault(plain, label) != label:
            raise UserError(
                f"{table} has both {seen[plain]!r} and {label!r}: spell a class one way."
            )


def _is_listing(given: object) -> bool:
    return not isinstance(given, str) and not hasattr(given, "__fspath__")


def _names_in_file(path: str) -> list[str]:
    text = read_text(path).strip()
    if not text:
        raise UserError(f"{path} is empty: it must hold one class name a line.")
    if text.startswith(("[", "{")):
        try:
            names = json.loads(text)
        except ValueError:
            names = None
        if not isinstance(names, list):
            raise UserError(f"{path} must hold one class name a line, or a JSON list of them.")
        return [str(name) for name in names]
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return [name.strip() for name in next(csv.reader(lines))] if len(lines) == 1 else lines


def read_text(path: str) -> str:
    """A text file of a user's, in UTF-8 with or without a byte-order mark."""
    try:
        return files.read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8: save it again as UTF-8.") from error


def _key(name: str) -> str:
    return normal(name).replace("\\", "/").removeprefix("./").lower()


def _by_spelling(root: str, paths: Sequence[str]) -> dict[str, str]:
    """Each picture by its path, its name and its name's stem, wherever those fit only one."""
    candidates: dict[str, set[str]] = {}
    for path in paths:
        relative = _key(path.removeprefix(f"{root}/"))
        name = posixpath.basename(relative)
        for spelling in (relative, name, posixpath.splitext(name)[0], _key(files.absolute(path))):
            candidates.setdefault(spelling, set()).add(path)
    return {spelling: found.pop() for spelling, found in candidates.items() if len(found) == 1}


def _names_any(cells: Sequence[str], known: dict[str, str]) -> bool:
    return len(cells) > 1 and any(_key(cell) in known for cell in cells)


def _rows(table: str, known: dict[str, str]) -> tuple[_Rows, str]:
    """The rows that are not empty, by the delimiter under which most of them name a picture."""
    text = read_text(table)

    def split_by(delimiter: str) -> _Rows:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [normal(cell.strip()) for cell in row]) for row in reader]
        except csv.Error as error:
            raise UserError(f"Line {reader.line_num} of {table} is not CSV: {error}.") from error
        return [(line, cells) for line, cells in rows if any(cells)]

    def split_after_picture(line: str) -> list[str]:
        """Either cell may hold spaces of its own."""
        cuts = [match.start() for match in re.finditer(" +", line)] or [0]
        cut = next((cut for cut in cuts if _key(line[:cut].strip('"')) in known), cuts[-1])
        return [normal(cell.strip(' "')) for cell in (line[:cut], line[cut:])]

    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    readings = {delimiter: split_by(delimiter) for delimiter in ",;\t|"}
    readings[" "] = [(number, split_after_picture(line)) for number, line in lines if line]
    hits = {d: sum(_names_any(cells, known) for _, cells in rows) for d, rows in readings.items()}
    best = max(hits, key=hits.__getitem__)
    if not hits[best]:
        raise UserError(f"No line of {table} names a picture in its folder, as in 1.png,cat.")
    return readings[best], best


def _columns(
    table: str, header: list[str], rows: _Rows, known: dict[str, str]
) -> tuple[int, list[int]]:
    """The column of the pictures, and that of the labels or else one column for each class."""
    filled = sorted({column for _, cells in rows for column, cell in enumerate(cells) if cell})
    named = [column for column in filled if header[column:][:1] in ([h] for h in _LABEL_HEADERS)]

    def fit(column: int) -> tuple[int, int]:
        # Row numbers and class numbers can pass for the stems of names such as 3.png.
        cells = {_key(cells[column]) for _, cells in rows if column < len(cells)}
        whole_names = sum(cell.endswith(pictures.EXTENSIONS) for cell in cells)
        return whole_names, len(cells & known.keys())

    fits = {column: fit(column) for column in filled if column not in named} or {filled[0]: (0, 0)}
    file_column, *rivals = (column for column in fits if fits[column] == max(fits.values()))
    if rivals:
        raise UserError(
            f"It is unclear which column of {table} names the pictures: add their extensions."
        )
    others = [column for column in named or filled if column != file_column]
    if len(others) == 1:
        return file_column, others
    headed = [column for column, title in enumerate(header) if title and column != file_column]
    marks = {cell for _, cells in rows for c, cell in enumerate(cells) if c in headed}
    if named or len(headed) < 2 or not all(_ONE.fullmatch(m) or _ZERO.fullmatch(m) for m in marks):
        raise UserError(f"{table} needs one column of labels: head exactly one with `label`.")
    return file_column, headed
