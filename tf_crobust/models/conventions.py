"""Notice a model that was made for another pixel scale, channel order or class order."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import stats

from tf_crobust import losses
from tf_crobust.config import ModelConfig

_Statistics = tuple[tuple[float, ...], tuple[float, ...]]
_IMAGENET: _Statistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_CIFAR10: _Statistics = ((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261))
_MNIST: _Statistics = ((0.1307,), (0.3081,))
_CAFFE_MEAN = (103.939, 116.779, 123.68)
_WORST_LOSS = 50.0
# A trained model's loss is below this share of that of the best fixed guess.
_LEARNT = 0.8
_BACKGROUND, _FROM_ONE, _CHANNELS_FIRST = (
    "--background_class",
    "--first_label=1",
    "--channels_first",
)
COUNTING_FROM_ONE = f"If the labels count from 1, give {_FROM_ONE}, or subtract 1 from them."
# Factors on the logits, among which the one of least loss is taken.
_SHARPNESS = np.geomspace(0.1, 1000, 41, dtype=np.float32)


class Fit(NamedTuple):
    """How well a model does on each image of a sample.

    Args:
        calibrated: the loss once the logits are scaled to suit the sample, so that their size
            plays no part.
    """

    right: np.ndarray
    loss: np.ndarray
    calibrated: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray) -> "Fit":
        """From the model's logits on the sample."""

        def loss_of(logits: np.ndarray) -> np.ndarray:
            loss = np.nan_to_num(losses.cross_entropy(logits, labels), nan=_WORST_LOSS)
            return np.minimum(loss, _WORST_LOSS)

        margin = losses.margin(logits, labels).numpy()
        unit = np.median(np.nan_to_num(abs(margin), posinf=0)).astype(np.float32) or 1
        calibrated = min((loss_of(logits * (factor / unit)) for factor in _SHARPNESS), key=np.mean)
        return cls(margin < 0, loss_of(logits), calibrated)

    def is_more_often_right(self, other: "Fit", least: float = 0.0) -> bool:
        """By more than chance explains, and by at least that share of the sample."""
        lead, differing = self.right.sum() - other.right.sum(), (self.right != other.right).sum()
        return lead > max(least * len(self.right), 3 * np.sqrt(differing))

    def clearly_beats(self, other: "Fit") -> bool:
        """A ReLU network decides much alike at any scale, and then its loss shows the right one.

        Larger logits alone lower the loss of any model that is mostly right, so that counts only
        if the accuracy is no lower, and the loss stays lower once both are calibrated.
        """
        gain = other.loss - self.loss
        needed = max(0.1, 0.45 * other.loss.mean(), 3 * gain.std() / np.sqrt(len(gain)))
        is_surer = gain.mean() > needed and self.right.mean() > 0.5
        is_better = self.calibrated.mean() < 0.95 * other.calibrated.mean() - 0.005
        return self.is_more_often_right(other, 0.05) or (
            is_surer and is_better and self.right.sum() >= other.right.sum()
        )

    def __str__(self) -> str:
        return f"{self.right.mean():.0%} right, loss {self.loss.mean():.2f}"


def better_convention(
    logits_of: Callable[[np.ndarray], np.ndarray],
    images: np.ndarray,
    labels: np.ndarray,
    config: ModelConfig,
    class_orders: Mapping[str, np.ndarray],
    is_flat: bool = False,
    may_be_untrained: bool = False,
) -> tuple[str, str] | None:
    """The flags that were left unsaid and fit the model better, and a sentence that says so.

    Args:
        logits_of: the model under `config`, from pixels in [0, 1].
        class_orders: for the flag of each other order, the new number of each class.
        is_flat: the model takes each image as one row, which does not show the order of its axes.
        may_be_untrained: random weights often suit one scale by chance, so the loss has to show
            that the model has learnt something.
    """
    logits = logits_of(images)
    as_given, others = Fit.of(logits, labels), {}
    readings = dict(_other_pixels(images, config))
    if is_flat and images.shape[3] > 1:
        readings[_CHANNELS_FIRST] = images.transpose(0, 3, 1, 2).reshape(images.shape)
    for flags, pixels in readings.items():
        try:
            others[flags] = Fit.of(logits_of(pixels), labels)
        except tf.errors.OpError:  # The model checks its input, and this is not its kind.
            continue
    for flags, order in class_orders.items():
        others[flags] = Fit.of(logits, order[labels])
    if not config.background_class and labels.max() + 1 < logits.shape[1]:
        others[_BACKGROUND] = Fit.of(logits, labels + 1)
    if labels.min():
        others[_FROM_ONE] = Fit.of(logits, labels - 1)
    # An untrained network may give one answer to everything, which can be the commonest label.
    commonest = np.bincount(labels).max()
    least = commonest if commonest < len(labels) else 0
    most_loss = _LEARNT * stats.entropy(np.bincount(labels)) if may_be_untrained else np.inf
    better = {
        flags: fit
        for flags, fit in others.items()
        if fit.clearly_beats(as_given)
        and fit.right.sum() > least + np.sqrt(least)
        and fit.loss.mean() < most_loss
    }
    if not better:
        return None
    most_right = max(better.values(), key=lambda fit: fit.right.sum())
    level = [flags for flags, fit in better.items() if not most_right.is_more_often_right(fit)]
    best = min(level, key=lambda flags: better[flags].loss.mean())
    return best, (
        f"On a sample, the model does clearly better with {best} ({better[best]}) than as it was "
        f"given ({as_given})."
    )


def remedy(flags: str) -> str:
    """What to do about the flags that `better_convention` found."""
    if flags == _BACKGROUND:
        return "Its first output seems to be a background class, which shifts every label by one."
    if flags == _FROM_ONE:
        return COUNTING_FROM_ONE
    if flags == _CHANNELS_FIRST:
        return "It seems to take one whole channel after another: give that flag."
    if flags.startswith("--class_order"):
        return "Keras and torchvision sort class folders as text (1, 10, 2): give --class_order."
    if flags.startswith("--channel_order"):
        return "Give that flag, or --channel_order=rgb."
    return "Give the scale that it was trained on; pixels from 0 to 1 are --input_range=1."


def _other_pixels(images: np.ndarray, config: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
    may_be_bgr = images.shape[3] == 3 and config.channel_order is None
    if may_be_bgr:
        yield "--channel_order=bgr", images[..., ::-1]
    if config.states_scale:
        return
    own = [tuple(np.round(moment(images, (0, 1, 2)).tolist(), 4)) for moment in (np.mean, np.std)]
    usual: list[Any] = {1: [_MNIST], 3: [_IMAGENET, _CIFAR10]}.get(images.shape[3], [])
    # The data's own statistics, unless they are only an estimate of some well-known ones.
    if min(own[1]) > 0 and not any(np.allclose(own, known, atol=0.02) for known in usual):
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
