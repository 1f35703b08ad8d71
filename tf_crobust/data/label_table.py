"""A folder whose pictures are labelled by a `labels.csv`, and a file of class names."""

import csv
import json
import logging
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import pandas as pd

from tf_crobust.data import pictures
from tf_crobust.data.classes import normal
from tf_crobust.data.text_files import read_text, split_cells
from tf_crobust.errors import UserError
from tf_crobust.store import files

log = logging.getLogger(__name__)

_TINY_IMAGENET = "val_annotations.txt"  # It has no header, and a box after each label.
_METADATA = "metadata.csv"  # Hugging Face's. Roboflow writes _classes.csv.
FILES = (
    *("labels.csv", "labels.tsv", "labels.txt", "val.txt"),
    *(_TINY_IMAGENET, _METADATA, "_classes.csv"),
)
LABEL_HEADERS = (
    *("label", "labels", "class", "class name", "class_name", "category", "target"),
    *("truelabel", "predictionstring"),
)
_ONE, _ZERO = re.compile(r"1([.,]0+)?|true", re.I), re.compile(r"0([.,]0+)?|false|", re.I)
_NAME_HEADERS = ("label", "labels", "class", "classes", "class name", "class_name", "name")


def files_by_class(table: str, paths: Sequence[str]) -> dict[str, list[str]]:
    """The pictures of each class, among the `paths` below the table's folder."""
    known = _by_spelling(posixpath.dirname(table), paths)
    header, rows = _read_table(table, known)
    file_column, label_columns = _columns(table, header, rows, known)
    names, found = rows[file_column], rows[file_column].map(lambda name: known.get(_key(name)))
    _refuse(table, names[found.isna()], "names no picture in its folder: {!r}")
    if len(label_columns) > 1:
        marks = rows[label_columns].map(_ONE.fullmatch).notna()
        counts = marks.sum(axis="columns")
        _refuse(table, counts[counts != 1], "must mark one class, but marks {}")
        labels, classes = marks.idxmax(axis="columns").map(header), list(header[label_columns])
    else:
        labels = _plain_labels(table, header, rows[label_columns[0]])
        classes = sorted(set(labels))
    _refuse(table, names[labels == ""], "gives {} no label")
    differs = labels != labels.groupby(found).transform("first")
    _refuse(table, names[differs], "gives {} a second label")
    _refuse_look_alikes(table, classes)
    if unlisted := len(paths) - found.nunique():
        log.warning("%d picture(s) are not in %s, and are left out.", unlisted, table)
    listed = {label: sorted(set(group)) for label, group in found.groupby(labels)}
    return {name: listed.get(name, []) for name in classes}


def overrides_folders(table: str) -> bool:
    """Whether it is a `metadata.csv` with a column of labels, whatever folders lie beside it."""
    if not table.lower().endswith(_METADATA):
        return False
    header = read_text(table).partition("\n")[0].lower()
    return any(title.strip(' "') in LABEL_HEADERS for title in re.split("[,;\t]", header))


def read_class_names(given: Sequence[str] | files.PathLike) -> list[str]:
    """The listed names. A single entry is the path of a file that holds them."""
    names = [str(given)] if isinstance(given, str | os.PathLike) else list(map(str, given))
    if len(names) == 1:
        names = _names_in_file(names[0])
    if repeated := [name for name, count in Counter(map(normal, names)).items() if count > 1]:
        raise UserError(f"--class_names lists {repeated[0]!r} twice: give each class its own name.")
    return names


def _refuse(table: str, faulty: pd.Series, fault: str) -> None:
    """Names the first of the faulty cells, if there is any."""
    if len(faulty):
        raise UserError(f"Line {faulty.index[0]} of {table} {fault.format(faulty.iloc[0])}.")


def _plain_labels(table: str, header: pd.Series, cells: pd.Series) -> pd.Series:
    if "predictionstring" in set(header.str.lower()):  # Kaggle's ImageNet: a class, then boxes.
        cells = cells.str.partition(" ")[0]
    broken = cells[cells.str.contains("\n")]
    _refuse(table, broken, "has a line break in its label: remove it, or close the quote")
    # A spreadsheet may have turned class 3 into 3.0.
    return cells.str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True).map(normal)


def _refuse_look_alikes(table: str, labels: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        plain = "".join(filter(str.isprintable, plain))
        # Single letters, as in A and a, may well be two classes.
        if len(plain) > 1 and seen.setdefault(plain, label) != label:
            raise UserError(
                f"{table} has both {seen[plain]!r} and {label!r}: spell a class one way."
            )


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
    names = [name.strip() for name in next(csv.reader(lines))] if len(lines) == 1 else lines
    if names[0].lower() in _NAME_HEADERS:
        raise UserError(
            f"{path} starts with {names[0]!r}, which looks like a header and would shift every "
            "class by one: remove it. If it is a class, give the names as a JSON list."
        )
    return names


def _key(name: str) -> str:
    return normal(name).replace("\\", "/").removeprefix("./").lower()


def _by_spelling(root: str, paths: Sequence[str]) -> dict[str, str]:
    """Maps each picture's path, name and stem to the picture. Ambiguous ones are left out."""
    candidates: dict[str, set[str]] = {}
    for path in paths:
        relative = _key(path.removeprefix(f"{root}/"))
        name = posixpath.basename(relative)
        for spelling in (relative, name, posixpath.splitext(name)[0], _key(files.absolute(path))):
            candidates.setdefault(spelling, set()).add(path)
    return {spelling: found.pop() for spelling, found in candidates.items() if len(found) == 1}


def _read_table(table: str, known: dict[str, str]) -> tuple[pd.Series, pd.DataFrame]:
    """The header, which is blank if there is none, and the rows from the first picture on."""
    text = read_text(table)
    readings = {delimiter: split_cells(table, text, delimiter) for delimiter in ",;\t|"}
    readings[" "] = _split_at_spaces(text, known)
    lines = {delimiter: _picture_lines(cells, known) for delimiter, cells in readings.items()}
    delimiter = max(lines, key=lambda delimiter: len(lines[delimiter]))
    if not len(lines[delimiter]):
        raise UserError(f"No line of {table} names a picture in its folder, as in 1.png,cat.")
    cells, first = readings[delimiter], lines[delimiter][0]
    width = cells.loc[:first].tail(2).count(axis="columns").max()
    cells = cells.fillna("")
    above, rows = cells.loc[: first - 1], cells.loc[first:]
    strays = above[0][above.map(_has_extension).any(axis="columns")]
    _refuse(table, strays, "names no picture in its folder: {!r}")
    too_long = rows[0][rows.iloc[:, width:].ne("").any(axis="columns")]
    _refuse(table, too_long, f"has too many {delimiter!r}: quote its label")
    if len(above):
        return above.iloc[-1].map(normal), rows
    columns = ["file", "label"] if table.lower().endswith(_TINY_IMAGENET) else []
    return pd.Series(columns, dtype=str).reindex(rows.columns, fill_value=""), rows


def _split_at_spaces(text: str, known: dict[str, str]) -> pd.DataFrame:
    """Two cells a line, cut after the picture's name, as either may hold spaces of its own."""
    rows = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        cuts = [match.start() for match in re.finditer(" +", line)] or [0]
        cut = next((cut for cut in cuts if _key(line[:cut].strip('"')) in known), cuts[-1])
        if line:
            rows[number] = [line[:cut].strip(' "'), line[cut:].strip(' "')]
    return pd.DataFrame.from_dict(rows, orient="index")


def _picture_lines(cells: pd.DataFrame, known: dict[str, str]) -> pd.Index:
    """The lines that have several cells, one of which names a picture."""
    cells = cells[cells.count(axis="columns") > 1].fillna("")
    return cells.index[cells.map(lambda cell: _key(cell) in known).any(axis="columns")]


def _has_extension(cell: str) -> bool:
    return cell.lower().endswith(pictures.EXTENSIONS)


def _columns(
    table: str, header: pd.Series, rows: pd.DataFrame, known: dict[str, str]
) -> tuple[int, list[int]]:
    """The column of the pictures, and that of the labels or else one column for each class."""
    filled = list(rows.columns[rows.ne("").any()])
    named = [column for column in filled if header[column].lower() in LABEL_HEADERS]

    def fit(column: int) -> tuple[int, int]:
        # Row numbers and class numbers can pass for the stems of names such as 3.png.
        cells = set(map(_key, rows[column]))
        return sum(map(_has_extension, cells)), len(cells & known.keys())

    fits = {column: fit(column) for column in filled if column not in named} or {filled[0]: (0, 0)}
    file_column, *rivals = (column for column in fits if fits[column] == max(fits.values()))
    if rivals:
        raise UserError(
            f"It is unclear which column of {table} names the pictures: add their extensions."
        )
    others = [column for column in named or filled if column != file_column]
    if len(others) == 1:
        return file_column, others
    headed = [column for column, title in header.items() if title and column != file_column]
    marks = set(rows[headed].to_numpy().flat)
    if named or len(headed) < 2 or not all(_ONE.fullmatch(m) or _ZERO.fullmatch(m) for m in marks):
        raise UserError(f"{table} needs one column of labels: head exactly one with `label`.")
    return file_column, headed
