"""Notice a model that was made for another pixel scale, channel order or class order."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize

from tf_crobust.config import ModelConfig
from tf_crobust.data import classes
from tf_crobust.data.classes import COUNTING_FROM_ONE, Classes
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.fit import Fit

_Statistics = tuple[tuple[float, ...], tuple[float, ...]]
_IMAGENET: _Statistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_CIFAR10: _Statistics = ((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261))
_MNIST: _Statistics = ((0.1307,), (0.3081,))
_CAFFE_MEAN = (103.939, 116.779, 123.68)
_ESTIMATED = 0.02  # How far a sample's mean and deviation lie from those of its data set.
STATE_THE_SCALE = (
    "Give the scale that it was trained on, with --input_range, --input_mean and --input_std; "
    "pixels from 0 to 1 are --input_range=1."
)
_CHANNELS_FIRST, _BGR, _AS_TEXT = "--channels_first", "--channel_order=bgr", "--class_order=text"
_BACKGROUND, _FROM_ONE, _PERMUTED = "--background_class", "--first_label=1", "its classes permuted"
_REMEDIES = {
    _CHANNELS_FIRST: "It seems to take one whole channel after another: give that flag.",
    _BGR: "Give that flag, or --channel_order=rgb.",
    _AS_TEXT: "Keras and torchvision sort class folders as text (1, 10, 2): give --class_order.",
    _BACKGROUND: "Its first output seems to be a background class, which shifts each label by one.",
    _FROM_ONE: COUNTING_FROM_ONE,
}
# A fitted order must gain this many standard errors, after one image for each class that it moves.
_PERMUTATION_ERRORS = 2.5


class Misfit(NamedTuple):
    """What suits the model better and what to do, and whether that is another order of classes."""

    text: str
    is_order: bool


def better_convention(
    classifier: Classifier, known: Classes, may_be_untrained: bool
) -> Misfit | None:
    """The likeliest reading that was left unsaid, if one fits the model clearly better.

    Args:
        may_be_untrained: random weights often suit one reading by chance, so the loss has to show
            that the model has learnt something.
    """
    images, labels = classifier.fit_sample
    logits, is_foreign = classifier.logits_of(images), classifier.adapter.model.record is None
    as_given, others = classifier.fit(logits), dict(_by_pixels(classifier) if is_foreign else ())
    numbers = np.arange(logits.shape[1])
    orders = {_AS_TEXT: known.order_as_text}
    if is_foreign and not classifier.config.background_class and labels.max() < numbers[-1]:
        orders[_BACKGROUND] = numbers + 1
    if is_foreign and labels.min():
        orders[_FROM_ONE] = numbers - 1
    others |= {k: classifier.fit(logits, order) for k, order in orders.items() if order is not None}
    better = {k: fit for k, fit in others.items() if fit.clearly_beats(as_given)}
    better = {k: fit for k, fit in better.items() if fit.beats_a_constant}
    if (order := _permutation(logits.argmax(axis=1), labels, len(numbers))) is not None:
        permuted = classifier.fit(logits, order)
        if all(permuted.is_more_often_right(fit) for fit in better.values()):
            better = {_PERMUTED: permuted}
    better = {k: fit for k, fit in better.items() if fit.has_learnt or not may_be_untrained}
    if not better:
        return None
    most_right = max(better.values(), key=lambda fit: fit.recalls.mean())
    level = [flags for flags, fit in better.items() if not most_right.is_more_often_right(fit)]
    best = min(level, key=lambda flags: better[flags].loss.mean())
    # On greyish pictures either order of the colours does as well.
    if (plain := best.removesuffix(f" {_BGR}")) in level:
        best = best if better[best].clearly_beats(better[plain]) else plain
    remedy = _reordering(order, known) if best == _PERMUTED else _REMEDIES.get(best)
    return Misfit(
        f"On a sample, the model does clearly better with {best} ({better[best]}) than as it was "
        f"given ({as_given}). {remedy or STATE_THE_SCALE}",
        best == _PERMUTED,
    )


def _permutation(answers: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray | None:
    """The model's number for each class, if it is right once the sample's classes change places."""
    present = np.unique(labels)
    confusion = np.array([np.bincount(answers[labels == c], minlength=count) for c in present])
    # The half keeps a class in its place on a tie.
    gains = confusion[:, present] + np.eye(len(present)) / 2
    order = np.arange(count)
    order[present] = present[optimize.linear_sum_assignment(gains, maximize=True)[1]]
    moved = order[labels] != labels
    before, after = ((answers == truth)[moved].sum() for truth in (labels, order[labels]))
    gain = after - before - len(np.unique(labels[moved]))
    is_clear = gain > _PERMUTATION_ERRORS * np.sqrt(after + before) and after > moved.sum() / 2
    return order if is_clear else None


def _reordering(order: Any, known: Classes) -> str:
    names = known.written or [*map(str, range(len(order)))]
    theirs = [names[label] for label in np.argsort(order) if label < len(names)]
    return (
        f"Its own order seems to be {classes.listed(theirs).replace(', ', ',')}: give its order "
        "with --class_names, or renumber the labels."
    )


def _by_pixels(classifier: Classifier) -> Iterator[tuple[str, Fit]]:
    images, layout = classifier.fit_sample[0], classifier.adapter.layout
    readings = dict(_other_pixels(images, classifier.config))
    # One row of values does not show the order of an image's axes.
    if max(layout.shape) == images[0].size and not layout.channels_first and images.shape[3] > 1:
        readings[_CHANNELS_FIRST] = images.transpose(0, 3, 1, 2).reshape(images.shape)
    for flags, pixels in readings.items():
        try:
            yield flags, classifier.fit(classifier.logits_of(pixels))
        except tf.errors.OpError:  # The model checks its input, and this is not its kind.
            continue


def _other_pixels(images: np.ndarray, config: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
    may_be_bgr = images.shape[3] == 3 and config.channel_order is None
    if may_be_bgr:
        yield _BGR, images[..., ::-1]
    if config.states_scale:
        return
    own = [tuple(np.round(moment(images, (0, 1, 2)).tolist(), 4)) for moment in (np.mean, np.std)]
    usual: list[Any] = {1: [_MNIST], 3: [_IMAGENET, _CIFAR10]}.get(images.shape[3], [])
    # The data's own statistics, unless they are only an estimate of some well-known ones.
    if min(own[1]) > 0 and not any(np.allclose(own, known, atol=_ESTIMATED) for known in usual):
        usual = [*usual, own]
    scales = [ModelConfig(255), *(ModelConfig(None, *pair) for pair in [((0.5,), (0.5,)), *usual])]
    if may_be_bgr:
        scales += [dataclasses.replace(scale, channel_order="bgr") for scale in scales[:2]]
        scales.append(ModelConfig(255, _CAFFE_MEAN, channel_order="bgr"))
    for scale in scales:
        ordered = images[..., ::-1] if scale.channel_order else images
        shifted = ordered * (scale.input_range or 1) - np.array(scale.input_mean or 0)
        yield _as_flags(scale), (shifted / np.array(scale.input_std or 1)).astype(np.float32)


def _as_flags(config: ModelConfig) -> str:
    given = {name: np.ravel(value) for name, value in vars(config).items() if value}
    return " ".join(f"--{name}={','.join(map(str, values))}" for name, values in given.items())
