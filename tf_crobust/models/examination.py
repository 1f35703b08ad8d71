"""Pair a model with data, and stop where the two do not fit. Every verb comes here."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tf_crobust.config import CLASS_ORDERS, DataConfig, ModelConfig
from tf_crobust.data import Source, classes
from tf_crobust.data.classes import Classes
from tf_crobust.data.label_table import read_class_names
from tf_crobust.data.sources import open_split
from tf_crobust.errors import UserError, check_choice
from tf_crobust.findings import Finding, Severity, note
from tf_crobust.models import conventions
from tf_crobust.models.adapter import Adapter
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.protocol import Loaded, Passes
from tf_crobust.store import files

# Fewer examples than this may well get one answer from a sound model.
_FEWEST_TO_SHOW_A_CONSTANT = 8
_UNCHECKED_SCALE = Finding(
    "unchecked_scale",
    "Without labels, nothing shows that the model takes pixels from 0 to 1. State its scale with "
    "--input_range, --input_mean and --input_std.",
    Severity.BLOCKING,  # At too small a scale, no change moves a model's answer.
)


def open_matched(
    model: Loaded | None,
    config: ModelConfig,
    data: DataConfig,
    split: str,
    background: float,
    class_names: Sequence[str] | files.PathLike | None = None,
    class_order: str | None = None,
) -> tuple[Source, Classes]:
    """The data in the model's channels, and labelled in the order of its classes.

    Args:
        model: None for one that is yet to be built, and so takes the data's classes.
    """
    check_choice("class_order", class_order or "numeric", CLASS_ORDERS)
    shape = model.spec.shape if model and model.spec is not None else ()
    if not data.channels and shape and len(shape) == 4 and shape[3] in (1, 3):
        data = dataclasses.replace(data, channels=shape[3])
    source = open_split(data, split, background)

    @functools.cache
    def count() -> int | None:
        return count_classes(model, config, source.image_shape) if model else None

    names = read_class_names(class_names) if class_names else model and _own_names(model)
    if class_names and names and count() not in (None, len(names)):
        raise UserError(f"--class_names lists {len(names)} classes, but the model has {count()}.")
    if not source.has_labels:
        return source, Classes(names or None)
    found = classes.match(source.class_names, names or None, count, class_order, data.first_label)
    if found.written:
        source.renumber(found.written)
    return source, found


def count_classes(model: Loaded, config: ModelConfig, image_shape: tuple[int, ...]) -> int:
    """How many classes the model has, without its background."""
    blank, flags = np.zeros((1, *image_shape), np.float32), flags_for(model, config)
    return max(2, Adapter.fitted(model, flags, blank).num_outputs) - flags.background_class


def flags_for(model: Loaded, config: ModelConfig) -> ModelConfig:
    """The flags that apply. Those of the model that a run began from are already within the run."""
    if not model.takes_plain_pixels:
        return config
    within = ModelConfig(**(model.record or {}).get("drop_in", {}))
    repeated = [name for name, value in vars(config).items() if _same(value, getattr(within, name))]
    left = dataclasses.replace(config, **{name: getattr(ModelConfig, name) for name in repeated})
    if left.input_range == 255 or left.input_mean or left.input_std or left.channel_order == "bgr":
        raise UserError(
            f"{model.name} takes RGB pixels from 0 to 1, and scales them itself: leave out the "
            "--input flags and --channel_order."
        )
    # Results say at which threshold they were measured, even if it is built in.
    return dataclasses.replace(left, threshold=config.threshold or within.threshold)


def examined(
    model: Loaded,
    config: ModelConfig,
    images: np.ndarray,
    labels: np.ndarray | None,
    known: Classes | None = None,
    batch_size: int = 128,
    passes: Passes | None = None,
    may_be_untrained: bool = False,
    sample: tuple[np.ndarray, np.ndarray] | None = None,
) -> Classifier:
    """The model as a classifier. It is refused if it suits other pixels or another class order.

    Args:
        sample: examples from all classes of the data, if the images are only some of it.
    """
    flags = flags_for(model, config)
    classifier = Classifier(model, flags, images, labels, batch_size, passes, sample)
    knows_scale = bool(model.record or classifier.config.states_scale)
    if labels is None:
        classifier.findings += [] if knows_scale else [_UNCHECKED_SCALE]
        return classifier
    # One of our runs may have learnt nothing, and so suit another order by chance.
    is_doubtful = may_be_untrained or bool(model.training)
    classifier.findings += _of_conventions(classifier, known or Classes(), is_doubtful)
    labels = classifier.fit_sample[1]
    if not may_be_untrained and len(np.unique(labels)) > 1 and classifier.is_constant_on(images):
        text = "The model gives one answer to every example, so no figure shows anything of it."
        text += " Check --threshold." * bool(classifier.threshold)
        if not knows_scale and len(labels) >= _FEWEST_TO_SHOW_A_CONSTANT:
            raise UserError(f"{text} {conventions.STATE_THE_SCALE}")
        classifier.findings.append(Finding("constant_answer", text, Severity.BLOCKING))
    return classifier


def _same(first: Any, second: Any) -> bool:
    """A mean may have been typed once, and have passed through float32 the other time."""
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return np.allclose(first, second)
    return bool(first == second)


def _own_names(model: Loaded) -> list[str] | None:
    trained_on = None if model.class_names else model.trained_on
    return trained_on.class_names if trained_on else model.class_names


def _of_conventions(
    classifier: Classifier, known: Classes, may_be_untrained: bool
) -> Iterator[Finding]:
    better = conventions.better_convention(classifier, known, may_be_untrained)
    if better and (known.is_assumed or not better.is_order):
        raise UserError(better.text)
    if better:
        yield Finding("permuted_classes", better.text, Severity.BLOCKING)
    names = known.written or []
    if known.is_assumed and names != [*map(str, range(len(names)))]:
        yield note(
            "assumed_classes",
            f"The model does not name its classes, so they were taken as {classes.listed(names)}. "
            "If it has another order, give --class_names.",
        )
