"""Read the places of examples, as a user lists them."""

import os
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tf_crobust.data.text_files import read_text, split_cells
from tf_crobust.errors import UserError
from tf_crobust.store import files

_HEADERS = ("index", "indices", "index_in_split")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,'\u00a0\u202f]\d{3})+")


def given_places(given: Sequence[int] | files.PathLike, size: int) -> np.ndarray:
    """Sorted indices, from a list or from a file of numbers that count from 0."""
    if isinstance(given, str | os.PathLike):
        source, words = str(given), _words_in(str(given))
    else:
        source, words = "indices", [str(place) for place in given]
    if not words:
        raise UserError(f"{source} names no example.")
    places = pd.to_numeric(pd.Series(words, index=words), errors="coerce")  # 3.0e+00 is 3.
    if len(unfit := places.index[~places.between(0, size - 1) | (places % 1 != 0)]):
        raise UserError(
            f"{source} holds {unfit[0]!r}, but examples are numbered from 0 to {size - 1}."
        )
    if len(twice := places.index[places.duplicated()]):
        raise UserError(f"{source} names example {twice[0]} twice.")
    return np.sort(places.to_numpy(int))


def _words_in(path: str) -> list[str]:
    text = re.sub(r"#.*", "", read_text(path))
    if "[" in text:
        return re.findall(r'[^\s,;\[\]"]+', text)
    lines = [line for line in text.splitlines() if line.strip(' \t,;"')]
    if ambiguous := [line for line in lines if _could_be_thousands(line, lines)]:
        raise UserError(
            f"{path} holds {ambiguous[0].strip()!r}, which can be read in two ways: write whole "
            "numbers, without separators of thousands."
        )
    delimiter = next((sign for sign in ";\t" if sign in text), ",")
    cells = split_cells(path, text, delimiter).fillna("").map(_ungrouped)
    header = [title.lower() for title in cells.head(1).to_numpy().flat]
    columns = [place for place, title in enumerate(header) if title in _HEADERS]
    if columns or header == ["", "0"]:  # That is how pandas heads a series.
        return list(cells.iloc[1:, (columns or [1])[0]])
    if header == ["0"] and "0" in set(cells[0][1:]):  # And so without its index.
        return list(cells[0][1:])
    if header == ["0"] and len(cells) > 1 and path.lower().endswith(".csv"):
        raise UserError(
            f"{path} starts with 0, which may be an example or the header that pandas writes: "
            "head the column with `index`."
        )
    words = [re.findall(r"[^\s,]+", " ".join(row)) for row in cells.to_numpy()]
    if len(words) > 1 and min(map(len, words)) == max(map(len, words)) > 1:
        raise UserError(f"{path} has several columns: head the examples' places with `index`.")
    return [word for row in words for word in row]


def _ungrouped(cell: str) -> str:
    """Removes the separators of thousands that a spreadsheet writes, as in "1,204"."""
    return re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell


def _could_be_thousands(line: str, lines: list[str]) -> bool:
    """A bare 1,204 or 1.000 among lines that otherwise hold one plain number."""
    if not re.fullmatch(r"[1-9]\d{0,2}([,. ]\d{3})+", line.strip()):
        return False
    return any(other.strip().isalnum() for other in lines if other != line) and not any(
        re.search(r"\d[, ]+(\d{1,2}|\d{4,})\b", other) for other in lines
    )
