"""Choose which examples of a split are measured. Every verb comes here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tf_crobust.config import SAMPLES
from tf_crobust.data import index_files
from tf_crobust.data.examples import Source
from tf_crobust.data.training_images import TrainingImages
from tf_crobust.errors import UserError, check_choice, check_range
from tf_crobust.findings import Finding, note
from tf_crobust.store import files

MOST_SAMPLED, _FEWEST_SAMPLED, _SAMPLED_PIXELS = 256, 32, 1 << 20


class Selection(NamedTuple):
    """Examples of a split.

    Args:
        labels: None if the split has none.
        sample: how the `places` were chosen: `first`, `spread`, `random`, `unseen` or `indices`.
    """

    images: np.ndarray
    labels: np.ndarray | None
    places: np.ndarray
    sample: str
    findings: list[Finding]


def select(
    source: Source,
    split: str,
    held_out: int | None = None,
    count: int | None = None,
    sample: str = "auto",
    seed: int = 0,
    indices: Sequence[int] | files.PathLike | None = None,
    trained_on: TrainingImages | None = None,
    counts: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Selection:
    """Up to `count` examples that did not train the model, or else exactly those of `indices`.

    Args:
        counts: says which labels may be chosen, if not all.
    """
    check_range("num_examples", count, 1)
    check_choice("sample", sample, SAMPLES)
    if indices is not None and (count or sample != "auto"):
        raise UserError("--indices names the examples: leave out --num_examples and --sample.")
    size = source.evaluated_size(split, held_out)
    findings = [Finding("other_split", text) for text in source.notes(split)]
    if sample == "auto":
        is_cut = count and count < size and split == "test"  # The validation split is mixed.
        sample = "spread" if is_cut and _is_ordered(source.labels(split)) else "first"
    allowed = np.arange(size)
    if counts and source.has_labels and indices is None:
        allowed = allowed[counts(_all_labels(source, split, held_out))]
        if not len(allowed):
            raise UserError(f"{source.name} has no example of a class that --errors counts.")
    if indices is None:
        places = allowed[_places(len(allowed), count, sample, seed)]
    else:
        places, sample = index_files.given_places(indices, size), "indices"
    images, labels = source.chosen(split, places, held_out)
    if trained_on and indices is None and trained_on.holds(images).any():
        size = len(allowed)
        whole = images if len(places) == size else source.chosen(split, allowed, held_out)[0]
        unseen = allowed[~trained_on.holds(whole)]
        if not len(unseen):
            raise UserError(
                f"Every image of {source.name} trained the model, so a figure on them would be too "
                "high: give other images with --dataset."
            )
        places = unseen[_places(len(unseen), count, sample, seed)]
        images, labels = source.chosen(split, places, held_out)
        text = f"{size - len(unseen):,} of the {size:,} images trained the model, and are left out."
        sample, findings = "unseen", [*findings, note("training_images_left_out", text)]
    if count and count > len(places):
        text = f"{count} examples were asked for, but the {split} split has only {len(places)}"
        text += " of the classes that count." if counts else "."
        findings.append(Finding("few_examples", text))
    wanted = np.arange(source.num_classes)
    wanted = wanted[counts(wanted)] if counts else wanted
    if source.has_labels and (present := np.isin(wanted, labels).sum()) < len(wanted):
        text = (
            f"These {len(labels)} examples hold {present} of the {len(wanted)} classes; "
            "the figures say nothing of those left out."
        )
        findings.append(Finding("missing_classes", text))
    return Selection(images, labels if source.has_labels else None, places, sample, findings)


def sample_size(image_shape: tuple[int, ...]) -> int:
    """How many examples show whether a model suits the data."""
    return int(np.clip(_SAMPLED_PIXELS // np.prod(image_shape), _FEWEST_SAMPLED, MOST_SAMPLED))


def class_sample(source: Source, split: str) -> tuple[np.ndarray, np.ndarray]:
    """That many examples of `train` or `test`, evenly by class where its labels are at hand."""
    labels, count = source.labels(split), sample_size(source.image_shape)
    if labels is None:
        return source.first(split, count)
    return source.chosen(split, evenly_by_class(labels, count))


def evenly_by_class(labels: np.ndarray, count: int) -> np.ndarray:
    """Sorted places of `count` examples, taken from each class in turn, so that rare ones show."""
    mixed = np.random.RandomState(0).permutation(len(labels))
    by_class = np.argsort(labels[mixed], kind="stable")
    turns = np.empty(len(labels), int)
    in_order = labels[mixed][by_class]
    turns[by_class] = np.arange(len(labels)) - np.searchsorted(in_order, in_order)
    return np.sort(mixed[np.argsort(turns, kind="stable")[:count]])


def _all_labels(source: Source, split: str, held_out: int | None) -> np.ndarray:
    whole, size = "test" if split == "test" else "train", source.evaluated_size(split, held_out)
    if (labels := source.labels(whole)) is not None:
        return labels[-size:]
    places = np.arange(source.size(whole))[-size:]
    return np.concatenate([part for _, part in source.in_blocks(whole, places)])


def _places(size: int, count: int | None, sample: str, seed: int) -> np.ndarray:
    count = min(size, count or size)
    if sample == "random":  # A larger count includes a smaller one's examples.
        return np.sort(np.random.RandomState(seed).permutation(size)[:count])
    if sample == "spread":  # Each class then has its share, to within one example.
        return (2 * np.arange(count) + 1) * size // (2 * count)
    return np.arange(count)


def _is_ordered(labels: np.ndarray | None) -> bool:
    """Whether the labels are sorted, or change less than half as often as shuffled ones would."""
    if labels is None or not (changes := np.diff(labels)).any():
        return False
    if_shuffled = 1 - np.sum((np.bincount(labels) / len(labels)) ** 2)
    return bool((changes >= 0).all() or np.mean(changes != 0) < if_shuffled / 2)
