"""Match the classes of the data to those of a model. Every verb and every source comes here."""

import dataclasses
import importlib.util
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tf_crobust.errors import UserError

COUNTING_FROM_ONE = "If the labels count from 1, give --first_label=1, or subtract 1 from them."
_IMAGENET_CLASSES = 1000
_LISTED, _RESPELT_SHARE = 12, 0.01
_LIST_THEM = "list the model's classes in order with --class_names, as the data spells them"


@dataclasses.dataclass(frozen=True)
class Classes:
    """The model's classes, in its own order.

    Args:
        names: what to call them in results.
        written: how the data writes each. None if its labels are the model's own numbers.
        is_assumed: whether the order is only that of the sorted names.
    """

    names: list[str] | None = None
    written: list[str] | None = None
    is_assumed: bool = False

    @property
    def order_as_text(self) -> np.ndarray | None:
        """Each class's number if the model's training sorted numbered folders as 1, 10, 2."""
        written = self.written or []
        is_open = self.is_assumed and written != sorted(written)
        return np.argsort(np.argsort(written)) if is_open and _are_numbers(written) else None


def match(
    own: Sequence[str] | None,
    names: Sequence[str] | None,
    count: Callable[[], int | None],
    order: str | None = None,
    first_label: int = 0,
) -> Classes:
    """Refuses data whose classes cannot all be placed.

    Args:
        own: the data's names for its classes, if it has any.
        names: the model's, if it has any.
        count: gives the number of the model's classes, or None if the model is yet to be built.
        order: how the model's training sorted numbered folders, if the user has said.
    """
    names = list(names) if names else None
    if not own:
        is_reordered = names and sorted(names) == sorted(map(str, range(len(names))))
        return Classes(names, names if is_reordered else None)
    if names and not _are_codes(own, names):
        return Classes(names, _by_name(own, names))
    written, is_assumed = _by_number(list(own), count(), first_label)
    written = sorted(written) if order == "text" else written
    is_assumed = (is_assumed or _are_numbers(written)) and not order
    return Classes(names or written, written, is_assumed)


def as_recorded(own: Sequence[str] | None, written: list[str] | None) -> list[str] | None:
    """The order by which stored results labelled this data, or None if they kept its numbers."""
    if not own:
        return match(None, written, lambda: None).written
    return written if written and set(own) & set(map(normal, written)) else None


def number_of(name: str, known: Sequence[str] | int) -> int:
    """The class that a user means, among these names or so many unnamed classes.

    A number is a class's place, unless some of the names are numbers themselves.
    """
    names, count = ([], known) if isinstance(known, int) else (list(known), len(known))
    indices = _indices(names)
    places = _places(normal(name), indices)
    if len(places) > 1:
        raise UserError(f"{name!r} fits the classes {places[0]} and {places[1]}: give its number.")
    if places:
        return places[0]
    if name.isdecimal() and int(name) < count and not any(map(str.isdecimal, names)):
        return int(name)
    if names:
        raise UserError(f"There is no class {name!r}: the classes are {listed(names)}.")
    raise UserError(
        f"There is no class {name!r}: give a number from 0 to {count - 1}, or name the classes "
        "with --class_names."
    )


def normal(name: str) -> str:
    """macOS spells accents as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def in_order(names: Sequence[str]) -> list[str]:
    """Sorted, and by value if all are numbers."""
    return sorted(names, key=int) if _are_numbers(names) else sorted(names)


def listed(names: Sequence[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:_LISTED]) + ", …" * (len(names) > _LISTED)


def wordnet_ids() -> list[str]:
    """ImageNet's 1,000 classes in the order of every pretrained model, from the list in TFDS."""
    tfds = importlib.util.find_spec("tensorflow_datasets")  # Importing it takes seconds.
    assert tfds is not None and tfds.origin is not None
    path = Path(tfds.origin).with_name("datasets") / "imagenet2012" / "labels.txt"
    return path.read_text(encoding="utf-8").split()


def _are_numbers(names: Sequence[str]) -> bool:
    return all(map(str.isdecimal, names))


def _are_wordnet_ids(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"n\d{8}", name) for name in names)


def _are_codes(own: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the model's names cannot be meant to be the data's."""
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):  # Transformers' placeholders.
        return not set(own) <= set(names)
    return any(
        is_kind(own) and not any(is_kind([name]) for name in names)
        for is_kind in (_are_numbers, _are_wordnet_ids)
    )


def _loosely(name: str) -> str:
    return " ".join(normal(name).casefold().replace("_", " ").split())


def _indices(names: Sequence[str]) -> list[dict[str, list[int]]]:
    """The places of each exact name, of each loose one, and of each of ImageNet's synonyms."""
    indices = [dict[str, list[int]]() for _ in range(3)]
    for place, name in enumerate(names):
        spellings = [normal(name)], [_loosely(name)], set(_loosely(name).split(", "))
        for index, keys in zip(indices, spellings, strict=True):
            for key in keys:
                index.setdefault(key, []).append(place)
    return indices


def _places(name: str, indices: list[dict[str, list[int]]]) -> list[int]:
    (exact, loose, synonyms), key = indices, _loosely(name)
    return exact.get(name) or loose.get(key) or synonyms.get(key, [])


def _by_name(own: Sequence[str], names: list[str]) -> list[str]:
    """By the exact name, or else whatever its case, or else by one of ImageNet's synonyms."""
    _, loose, _ = indices = _indices(names)
    # Lists of ImageNet's classes tell the two cranes apart in different ways.
    odd = [a for a, b in zip(own, names, strict=False) if _loosely(a) != _loosely(b)]
    is_same_list = len(own) == len(names) and len(odd) <= _RESPELT_SHARE * len(own)
    if is_same_list and not any(_loosely(name) in loose for name in odd):
        return list(own)
    placed: dict[int, str] = {}
    for name in own:
        if not (places := _places(name, indices)):
            raise UserError(
                f"The data has a class {name!r}, which is not among the model's ({listed(names)}): "
                f"rename or remove it, or {_LIST_THEM}."
            )
        if len(places) > 1:
            raise UserError(
                f"The data's class {name!r} fits the model's classes {places[0]} and {places[1]} "
                f"alike: name the classes by number, or {_LIST_THEM}."
            )
        if placed.setdefault(places[0], name) != name:
            raise UserError(f"The data has both {placed[places[0]]!r} and {name!r}: keep one.")
    return [placed.get(place, name) for place, name in enumerate(names)]


def _by_number(own: list[str], count: int | None, first: int) -> tuple[list[str], bool]:
    """For a model without names, and whether the order is assumed. No class may be missing."""
    if count == _IMAGENET_CLASSES and _are_wordnet_ids(own) and set(own) <= set(wordnet_ids()):
        return wordnet_ids(), False
    if count is None or len(own) == count:
        return own, count is not None
    if not _are_numbers(own):
        raise UserError(
            f"The data has {len(own)} classes ({listed(own)}), but the model has {count}: "
            f"{_LIST_THEM}."
            + " If its first is a background, give --background_class."
            * (count == len(own) + 1)
        )
    spelt = {int(name): name for name in own}
    if len(spelt) < len(own) or not first <= min(spelt) <= max(spelt) < first + count:
        counts_from_one = not first and min(spelt) and max(spelt) == count
        raise UserError(
            f"The data has the classes {listed(own)}, but the model's {count} are numbered from "
            f"{first}. {COUNTING_FROM_ONE if counts_from_one else f'Please {_LIST_THEM}.'}"
        )
    return [spelt.get(number, str(number)) for number in range(first, first + count)], False
