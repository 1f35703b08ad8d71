"""Check the shape and the type of every array in an evaluation's results."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tf_crobust.errors import UserError
from tf_crobust.proofs.record import JOINED
from tf_crobust.store import legacy

# The one column of verdicts that holds shares: those of each image's draws that are right.
AT_RANDOM = "at_random"
# A side that is None may have any length.
Shape = tuple[int | None, ...]
_KINDS = {"b": "true or false", "iu": "whole numbers", "f": "floats", "U": "text"}


class MisfitError(UserError):
    """An array that is not what the format says, as in an edited or truncated file."""


def check_array(name: str, array: np.ndarray, kind: str, shape: Shape) -> None:
    """`kind` lists the NumPy kinds of element that are allowed."""
    sides = zip(shape, array.shape, strict=False)
    fits = array.ndim == len(shape) and all(due in (None, side) for due, side in sides)
    if not fits or array.dtype.kind not in kind:
        due = ", ".join("any" if side is None else str(side) for side in shape)
        raise MisfitError(
            f"{name} must be {_KINDS[kind]} of shape ({due}), but is {array.dtype} {array.shape}."
        )


def check_columns(file: str, columns: Mapping[str, np.ndarray], count: int) -> None:
    """Verdicts or details: one entry for each example."""
    kinds = {"margin": "f", "predicted": "iu", "index": "iu", "stage": "U"}
    kinds = kinds if file == "details" else {}
    for name, column in columns.items():
        kind = "iu" if name == "label" else kinds.get(name.rpartition("_")[2], "b")
        kind = "f" if name.startswith("smallest_") and kinds else kind
        kind = "f" if name == AT_RANDOM else kind
        check_array(f"{file}: {name}", column, kind, (count,))


def check_witnesses(name: str, arrays: Mapping[str, np.ndarray], count: int, width: int) -> None:
    """One set of witnesses, under the names that files use, whose transforms are so wide."""
    index = arrays["index"]
    check_array(f"{name}: index", index, "iu", (None,))
    check_array(f"{name}: transform", arrays["transform"], "f", (len(index), width))
    check_array(f"{name}: image", arrays["image"], "f", (len(index), None, None, None))
    if ((index < 0) | (index >= count)).any():
        raise MisfitError(f"{name}: the arrays do not fit these examples.")


def check_exhibits(exhibits: Mapping[str, np.ndarray], width: int) -> None:
    """The pictures and the map of the page."""
    forms: dict[str, tuple[str, Shape]] = {
        "clean": ("f", (None,) * 4),
        "predicted": ("iu", (None,)),
        "confidence": ("f", (None, 2)),
        "moved": ("f", (None,) * 4),
        "transforms": ("f", (None, width)),
        "margin": ("f", (None,)),
        "examples": ("iu", (None,)),
        "rows": ("iu", (None,)),
        "mattered": ("f", (None, None)),
    }
    for name, array in exhibits.items():
        if form := forms.get(name.rpartition("_")[2]):
            check_array(f"exhibits: {name}", array, *form)


def check_proofs(arrays: Mapping[str, np.ndarray], count: int, attack_version: int) -> None:
    """The arrays of `proofs.npz`."""
    forms: dict[str, tuple[str, Shape]] = {
        "transform": ("f", (count, None)),
        "nodes": ("iu", (None,)),
        "boxes": ("iu", (None,)),
        "noise": ("f", (None,)),
        "slack": ("iu", ()),
    }
    divides = {ends: joined for joined, ends in JOINED.values()}
    for name, array in arrays.items():
        search, _, part = name.rpartition("_")
        check_array(f"proofs: {name}", array, *forms.get(part, ("iu", (count,))))
        if part in divides:
            is_rising = (np.diff(array.astype(np.int64), prepend=0) >= 0).all()
            if not is_rising or array[-1] != arrays[f"{search}_{divides[part]}"].size:
                raise MisfitError(
                    f"proofs: {name} does not divide the {divides[part]} among the examples."
                )
    if arrays and arrays.get("slack") != (due := legacy.proof_slack(attack_version)):
        raise MisfitError(f"proofs: slack must be {due} in results of this release.")


def check_random(figure: Any, record: Any, limits: Collection[str]) -> None:
    """The random accuracy, and the record beside it of what was drawn."""
    low, high = record["interval"]
    if not (0 <= figure <= 1 and 0 <= low <= high <= 1 and record["draws"] > 0):
        raise ValueError(f"the random accuracy is {figure!r}, from {low!r} to {high!r}")
    for counts, most in (("wrong_alone", "tries_alone"), ("breaks_that_need", "breaks_examined")):
        if not all(name in limits and 0 <= n <= record[most] for name, n in record[counts].items()):
            raise ValueError(f"{counts} is {record[counts]!r}")


def check_set_name(name: str) -> None:
    """A set of witnesses is stored under its name, which must not lead out of the folder."""
    if not re.fullmatch(r"\w+", name):
        raise UserError(f"{name!r} cannot name a set of witnesses: the results were edited.")
