"""Read arrays and the loaders of PyTorch, Keras and tf.data, in an order that does not change."""

import hashlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from tf_crobust.data.arrays import CHANNEL_COUNTS, Normalisation, as_array
from tf_crobust.data.picture_source import MAX_FILES
from tf_crobust.errors import UserError, first_line
from tf_crobust.store import spool

_IMAGE_KEYS, _LABEL_KEYS = ("image", "images", "img", "pixel_values"), ("label", "labels")
_BATCH_SIZE = 64
_AUGMENTS = (
    "The loader gives other images each time it is read, as with random augmentation. Give one "
    "without that: figures must be of the images themselves, and training augments by itself."
)


class Reading(NamedTuple):
    """Images and labels as they were given.

    Args:
        is_repeatable: False for a random sample, which the next reading would not give again.
    """

    images: np.ndarray
    labels: np.ndarray | None
    is_repeatable: bool = True


def read(given: Any) -> Reading:
    """From a loader, from an array of images, or from a pair of images and labels."""
    if not is_loader(given):
        pair = [*map(as_array, given)] if isinstance(given, tuple) and len(given) == 2 else []
        is_pair = pair and pair[0].shape != pair[1].shape  # Or else they are two images.
        return Reading(pair[0], pair[1]) if is_pair else Reading(as_array(given), None)
    images, labels, digests = _collected(_batches(given))
    if hasattr(given, "on_epoch_end"):  # This is where Keras lets a loader shuffle.
        given.on_epoch_end()
    again = [digest for batch in _batches(given) for digest in _digests(*batch)]
    if again == digests or not again:  # A generator can be read only once.
        return Reading(images, labels)
    if sorted(again) != sorted(digests):
        if not isinstance(given, tf.data.Dataset) or _may_augment(given):
            raise UserError(_AUGMENTS)
        return Reading(images, labels, is_repeatable=False)
    # It shuffles. Sorted by their content, the examples have one order in every process.
    order = np.argsort(digests)
    return Reading(spool.take(images, order), None if labels is None else labels[order])


def is_loader(given: Any) -> bool:
    """Whether it yields examples or batches, and is no array."""
    is_keras = hasattr(given, "on_epoch_end") and hasattr(given, "__getitem__")
    is_torch = _is_torch(given, "Dataset") or _is_torch(given, "DataLoader")
    return is_keras or is_torch or isinstance(given, tf.data.Dataset | Iterator)


def class_names_of(given: Any) -> list[str] | None:
    """The name of each label, where Keras or torchvision noted them as it listed the folders."""
    for part in _wrapped(given):
        if getattr(part, "target_transform", None):  # The labels may be renumbered.
            return None
        for attribute in ("class_indices", "class_to_idx", "class_names", "classes"):
            names = getattr(part, attribute, None)
            if isinstance(names, Mapping):
                is_whole = sorted(names.values()) == [*range(len(names))]
                names = sorted(names, key=names.__getitem__) if is_whole else None
            if isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names):
                return list(names)
    return None


def normalisation_of(given: Any) -> Normalisation | None:
    """That of the `Normalize` among a torchvision data set's transforms."""
    for part in _wrapped(given):
        transform = getattr(part, "transform", None)
        for step in getattr(transform, "transforms", [transform]):
            if type(step).__name__ == "Normalize" and hasattr(step, "mean"):
                mean, std = (tuple(as_array(v).ravel().tolist()) for v in (step.mean, step.std))
                return Normalisation(mean, std)
    return None


def _is_torch(given: Any, kind: str) -> bool:
    """Whoever holds one of PyTorch's objects has imported it, so we need not."""
    module = sys.modules.get("torch.utils.data")
    return module is not None and isinstance(given, getattr(module, kind))


def _wrapped(given: Any) -> Iterator[Any]:
    """A loader, and the data sets within it that it only batches or takes a subset of."""
    yield given
    if _is_torch(given, "DataLoader") or _is_torch(given, "Subset"):
        yield from _wrapped(given.dataset)


def _collected(
    batches: Iterable[tuple[np.ndarray, np.ndarray | None]],
) -> tuple[np.ndarray, np.ndarray | None, list[bytes]]:
    """All the images and labels, and a digest of each example."""
    store, labels, digests = None, [], []
    try:
        for images, own in batches:
            store = store or spool.Spool(images.shape[1:], images.dtype)
            store.append(images)
            labels += [] if own is None else [own]
            digests += _digests(images, own)
            if len(digests) > MAX_FILES:
                raise UserError(f"The loader has over {MAX_FILES:,} images, the limit.")
    except (tf.errors.InvalidArgumentError, spool.ShapeError) as error:
        raise UserError(
            f"The data set's images must be of one size ({first_line(error)})."
        ) from error
    if store is None:
        raise UserError("The data set is empty.")
    return store.array(), np.concatenate(labels) if labels else None, digests


def _digests(images: np.ndarray, labels: np.ndarray | None) -> list[bytes]:
    tails = [b""] * len(images) if labels is None else [str(row).encode() for row in labels]
    if len(tails) != len(images):
        raise UserError(f"The loader gave {len(images)} images with {len(tails)} labels.")
    return [
        hashlib.blake2b(image.tobytes() + tail, digest_size=16).hexdigest().encode()
        for image, tail in zip(images, tails, strict=True)
    ]


def _batches(given: Any) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """One pass over a loader."""
    if isinstance(given, tf.data.Dataset):
        items, are_batches = _in_batches(given).as_numpy_iterator(), True
    elif _is_torch(given, "DataLoader"):
        items, are_batches = _torch_batches(given), given.batch_sampler is not None
    elif isinstance(given, Iterator) or _is_torch(given, "IterableDataset"):
        items, are_batches = given, False
    else:
        try:
            count = getattr(given, "num_batches", 0) or len(given)
        except (TypeError, NotImplementedError):
            raise UserError(
                "The data set has no length, so it may never end: give it one."
            ) from None
        items, are_batches = map(given.__getitem__, range(count)), not _is_torch(given, "Dataset")
    for item in items:
        images, labels = (None if part is None else _pixels(part) for part in _unpacked(item))
        assert images is not None
        if images.dtype.kind not in "buif" or images.ndim < 2:
            raise UserError(f"The loader must give images; it gave {images.dtype} {images.shape}.")
        if not are_batches and images.ndim < 4:
            images, labels = images[None], None if labels is None else labels[None]
        yield images, None if labels is None else np.atleast_1d(labels)


def _unpacked(item: Any) -> tuple[Any, Any]:
    """The image and the label, if there is one, of an example or of a batch."""
    if isinstance(item, Mapping):
        images, labels = (
            [item[k] for k in keys if k in item] for keys in (_IMAGE_KEYS, _LABEL_KEYS)
        )
        if not (images and (labels or len(item) == 1)):
            raise UserError(
                "The data set must hold (image, label), or a dict with those keys; it has "
                f"{', '.join(map(str, item))}."
            )
        item = images[:1] + labels[:1]
    parts = item if isinstance(item, tuple | list) else [item]
    return parts[0], parts[1] if len(parts) > 1 else None


def _pixels(part: Any) -> np.ndarray:
    is_coded = isinstance(part, Image.Image) and part.mode in ("P", "CMYK", "YCbCr")
    return as_array(part.convert("RGB") if is_coded else part)


def _in_batches(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """In batches of one size, whether or not it had any."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError("The data set repeats for ever: cut it short with .take(N).")
    image, label = _unpacked(dataset.element_spec)
    if not isinstance(image, tf.TensorSpec):
        raise UserError("The data set must hold (image, label), or a dict with those keys.")
    # Three axes are one image with its channels, or else a batch of grey ones.
    is_grey_batch = image.shape.rank == 3 and image.shape[-1] not in (*CHANNEL_COUNTS, None)
    is_grey_batch = is_grey_batch and (label is None or bool(label.shape.rank))
    return (dataset.unbatch() if image.shape.rank == 4 or is_grey_batch else dataset).batch(
        _BATCH_SIZE
    )


def _may_augment(dataset: tf.data.Dataset) -> bool:
    """Whether any function that it maps draws at random, or runs Python, which might."""
    graphs = [function.function.graph.as_graph_def() for function in dataset._functions()]
    bodies = [[graph.node, *(f.node_def for f in graph.library.function)] for graph in graphs]
    ops = {node.op for nodes in itertools.chain(*bodies) for node in nodes}
    is_random = any(word in op for op in ops for word in ("Random", "PyFunc", "Distorted"))
    return is_random or any(map(_may_augment, dataset._inputs()))


def _torch_batches(loader: Any) -> Iterable[Any]:
    """The examples that a `DataLoader` picks, each once and in order, with a short last batch."""
    if _is_torch(loader.dataset, "IterableDataset"):
        return loader

    def picked() -> list[Any]:
        is_custom = loader.batch_size is None and loader.batch_sampler is not None
        return list(itertools.chain(*loader.batch_sampler) if is_custom else loader.sampler)

    places, again = picked(), picked()
    if sorted(places) != sorted(again) or getattr(loader.sampler, "replacement", False):
        raise UserError(
            "The DataLoader's sampler draws other examples each time: give its .dataset, or a "
            "Subset of that."
        )
    places = places if places == again else sorted(places)
    if loader.batch_sampler is None:
        return (loader.collate_fn(loader.dataset[place]) for place in places)
    size = loader.batch_size or _BATCH_SIZE
    batches = (places[start : start + size] for start in range(0, len(places), size))
    return (_collated(loader, [loader.dataset[place] for place in batch]) for batch in batches)


def _collated(loader: Any, examples: list[Any]) -> Any:
    try:
        return loader.collate_fn(examples)
    except (TypeError, RuntimeError) as error:
        raise UserError(
            f"The DataLoader cannot make a batch ({first_line(error)}). Its data set must give "
            "tensors of one size."
        ) from error
