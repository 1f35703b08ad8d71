"""Examples that a program holds, as arrays or in a loader. Every verb reads them here."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.config import DataConfig, HeldData, ModelConfig
from tf_crobust.data import arrays, classes, loaders
from tf_crobust.data.arrays import Normalisation
from tf_crobust.data.examples import Source, mixed_order
from tf_crobust.errors import UserError
from tf_crobust.findings import Finding, note
from tf_crobust.store import spool

_RANDOM_SAMPLE = Finding(
    "random_sample",
    "The data set gives another sample each time it is read, so these figures cannot be verified "
    "or resumed from it. Take the sample before you shuffle.",
)


class Held(NamedTuple):
    """Examples in our standard form.

    Args:
        class_names: the loader's name for each label, if it has any.
        normalisation: what was undone to bring the pixels to the scale of 0 to 1.
    """

    images: np.ndarray
    labels: np.ndarray | None
    class_names: list[str] | None
    normalisation: Normalisation | None
    findings: list[Finding]


def dataset_of(images: Any, labels: Any) -> str:
    """The `dataset` of a `DataConfig`, from the images and labels that a verb was given."""
    is_path = isinstance(images, str | os.PathLike)
    if labels is not None and (is_path or loaders.is_loader(images)):
        raise UserError("A folder or a data set holds its own labels: leave that argument out.")
    given: Any = images if labels is None else (images, labels)
    return DataConfig(given).dataset


def read(data: HeldData, stated: ModelConfig | None = None) -> Held:
    """The examples, which are read only once. `stated` may say how they were normalised."""
    if data.read is None:
        given, labels, is_repeatable = loaders.read(data.given)
        images, normalisation = _pixels(data.given, arrays.channels_last(given), stated)
        labels = None if labels is None else arrays.clean_labels(labels, len(images))
        names = loaders.class_names_of(data.given) if labels is not None else None
        if labels is not None and names and labels.max() >= len(names):
            raise UserError(
                f"The loader names {len(names)} classes, but has a label {labels.max()}."
            )
        names = names and [*map(classes.normal, names)]
        findings = [] if is_repeatable else [_RANDOM_SAMPLE]
        data.read = Held(images, labels, names, normalisation, findings)
    return data.read


def labelled(images: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Images and their labels, for a caller that takes the labels for the model's own numbers."""
    data = dataset_of(images, labels)
    if not isinstance(data, HeldData):
        raise UserError(f"This takes arrays or a loader: read {data} with cr.data.open_source.")
    found = read(data)
    if found.labels is None:
        raise UserError("Give the images' labels, or a data set of (image, label).")
    if found.normalisation:
        raise UserError("This takes pixels that are not normalised: use cr.attack or cr.evaluate.")
    return found.images, found.labels


def with_normalisation(
    dataset: str, config: ModelConfig, scales_pixels: bool
) -> tuple[ModelConfig, list[Finding]]:
    """A model that a loader fed normalised pixels still gets those, unless it scales its own."""
    if not isinstance(dataset, HeldData):
        return config, []
    found = read(dataset, config)
    if not (undone := found.normalisation):
        return config, found.findings
    text = (
        "The images came normalised. That was undone, so that the limits are on a scale of 0 to 1"
    )
    if not (scales_pixels or config.states_scale):
        config = dataclasses.replace(config, input_mean=undone.mean, input_std=undone.std)
        text += ", and the model gets each changed image normalised in the same way"
    return config, [*found.findings, note("normalised_images", f"{text}.")]


def _pixels(
    given: Any, images: np.ndarray, stated: ModelConfig | None
) -> tuple[np.ndarray, Normalisation | None]:
    if hasattr(given, "file_paths") and images.dtype.kind == "f":
        # Those of image_dataset_from_directory run from 0 to 255, and some filters overshoot.
        return arrays.clean_images(images, white=255), None
    known = [loaders.normalisation_of(given)]
    is_stated = stated and (stated.input_mean or stated.input_std) and stated.channel_order != "bgr"
    if stated and is_stated and images.size and images.dtype.kind == "f":
        scale = stated.input_mean or (0.0,), stated.input_std or (1.0,), stated.input_range or 1
        known += [Normalisation(*scale)] * bool(arrays.pixel_range(images)[0] < -arrays.ROUNDING)
    for normalisation in filter(None, known):
        if (pixels := normalisation.undone(images)) is not None:
            return arrays.clean_images(pixels), normalisation
    return arrays.clean_images(images), None


class HeldSource(Source):
    """Held examples as a data set that is not split. Labels without names are the model's own."""

    is_split = False

    def __init__(self, config: DataConfig) -> None:
        assert isinstance(config.dataset, HeldData)
        self._held = held = read(config.dataset)
        self.name, self.image_shape = str(config.dataset), held.images.shape[1:]
        if config.final_size not in (None, self.image_shape[:2]):
            raise UserError(
                f"These images are of shape {self.image_shape}, and only files are resized: give "
                f"their folder, or have the loader make them {config.final_size}."
            )
        self.has_labels, self.class_names = held.labels is not None, held.class_names
        self._labels = np.zeros(len(held.images), np.int32)
        if held.labels is not None:
            self._labels = held.labels - (0 if held.class_names else config.first_label)
        if self._labels.min() < 0:
            raise UserError("The labels include 0: leave out --first_label.")
        self.num_classes = len(held.class_names or ()) or int(self._labels.max()) + 1

    def renumber(self, class_names: Sequence[str]) -> None:
        if own := self.class_names:
            super().renumber(class_names)
            self._labels = self.numbers_of(own)[self._labels]

    def size(self, split: str) -> int:
        return len(self._labels)

    def labels(self, split: str) -> np.ndarray:
        return self._labels[self._order(split)]

    def read(self, split: str, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        places = self._order(split)[start:stop]
        return spool.read(self._held.images, places), self._labels[places]

    def chosen(
        self, split: str, places: np.ndarray, held_out: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        if split == "test" and len(places) == self.size(split):  # All of them need no copy.
            return self._held.images, self._labels
        return super().chosen(split, places, held_out)

    def _order(self, split: str) -> np.ndarray:
        return (mixed_order if split == "train" else np.arange)(self.size(split))
