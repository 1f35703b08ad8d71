"""Choose which examples of a split are evaluated."""

import re
from collections.abc import Sequence

import numpy as np

from tf_crobust.data.label_table import read_text
from tf_crobust.errors import UserError
from tf_crobust.store import files


def random_places(size: int, count: int, seed: int) -> np.ndarray:
    """Rising places, drawn without repeats. A larger `count` keeps those of a smaller one."""
    return np.sort(np.random.RandomState(seed).permutation(size)[:count])


def given_places(given: Sequence[int] | files.PathLike, size: int) -> np.ndarray:
    """Rising places, from a list or from a file of numbers that count from 0."""
    if isinstance(given, str) or hasattr(given, "__fspath__"):
        source, text = str(given), re.sub(r"#.*", "", read_text(str(given)))
        words = re.findall(r"[^\s,;\[\]\"]+", text)
        words = words[1:] if words and words[0].lower() in ("index", "indices") else words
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
