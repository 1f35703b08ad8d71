"""Choose which examples of a split are evaluated."""

import re
from collections.abc import Sequence

import numpy as np

from tf_crobust.data.label_table import read_text
from tf_crobust.errors import UserError
from tf_crobust.store import files

_HEADERS = ("index", "indices", "index_in_split")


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
    rows = [line for line in text.splitlines() if line.strip(" \t,;")]
    cells = [[cell.strip(' "').lower() for cell in re.split(r"[,;\t]", row)] for row in rows]
    if cells and (columns := [n for n, title in enumerate(cells[0]) if title in _HEADERS]):
        return ["".join(row[columns[0] :][:1]) for row in cells[1:]]
    words = [re.findall(r'[^\s,;\[\]"]+', row) for row in rows]
    if len(rows) > 1 and "[" not in text and min(map(len, words)) == max(map(len, words)) > 1:
        raise UserError(f"{path} has several columns: head the examples' places with `index`.")
    return [word for row in words for word in row]
