"""Choose which examples of a split are evaluated."""

import csv
import re
from collections.abc import Sequence

import numpy as np

from tf_crobust.data.label_table import read_text
from tf_crobust.errors import UserError
from tf_crobust.store import files

_HEADERS = ("index", "indices", "index_in_split")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,'\u00a0\u202f]\d{3})+")


def random_places(size: int, count: int, seed: int) -> np.ndarray:
    """Rising places, drawn without repeats. A larger `count` keeps those of a smaller one."""
    return np.sort(np.random.RandomState(seed).permutation(size)[:count])


def given_places(given: Sequence[int] | files.PathLike, size: int) -> np.ndarray:
    """Rising places, from a list or from a file of numbers that count from 0."""
    if isinstance(given, str) or hasattr(given, "__fspath__"):
        source, words = str(given), _words_in(str(given))
    else:
        source, words = "indices", [str(place) for place in given]  # type: ignore[union-attr]
    if not words:
        raise UserError(f"{source} names no example.")
    places: set[int] = set()
    for word in words:
        try:
            place = float(word)  # NumPy's savetxt writes 3 as 3.000e+00.
        except ValueError:
            place = -1.0
        if not (place.is_integer() and 0 <= place < size):
            raise UserError(
                f"{source} holds {word!r}, but examples are numbered from 0 to {size - 1}."
            )
        if place in places:
            raise UserError(f"{source} names example {int(place)} twice.")
        places.add(int(place))
    return np.array(sorted(places))


def _words_in(path: str) -> list[str]:
    text = re.sub(r"#.*", "", read_text(path))
    if "[" in text:
        return re.findall(r'[^\s,;\[\]"]+', text)
    lines = [line for line in text.splitlines() if line.strip(' \t,;"')]
    delimiter = next((sign for sign in ";\t" if sign in text), ",")
    rows = [
        [cell.strip().lower() for cell in row]
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ]
    header = rows[0] if rows else []
    if ambiguous := [line for line in lines if _could_be_thousands(line, lines)]:
        raise UserError(
            f"{path} holds {ambiguous[0].strip()!r}, which can be read in two ways: write whole "
            "numbers, without separators of thousands."
        )
    columns = [place for place, title in enumerate(header) if title in _HEADERS]
    if columns or header == ["", "0"]:  # That is how pandas heads a series.
        column = (columns or [1])[0]
        return [_ungrouped("".join(row[column:][:1])) for row in rows[1:]]
    words = [re.findall(r"[^\s,]+", " ".join(map(_ungrouped, row))) for row in rows]
    if len(rows) > 1 and min(map(len, words)) == max(map(len, words)) > 1:
        raise UserError(f"{path} has several columns: head the examples' places with `index`.")
    return [word for row in words for word in row]


def _ungrouped(cell: str) -> str:
    """A spreadsheet saves 1204 as "1,204" if it shows it so."""
    return re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell


def _could_be_thousands(line: str, lines: list[str]) -> bool:
    """A bare 1,204 or 1.000 among lines that otherwise hold one plain number."""
    if not re.fullmatch(r"[1-9]\d{0,2}([,. ]\d{3})+", line.strip()):
        return False
    return any(other.strip().isalnum() for other in lines if other != line) and not any(
        re.search(r"\d[, ]+(\d{1,2}|\d{4,})\b", other) for other in lines
    )
