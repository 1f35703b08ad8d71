"""Every pass through the model: batched, counted, and spread over the devices."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust import hardware, losses, steps, warp
from tf_crobust.attacks import objectives
from tf_crobust.attacks.batching import Batched, Kernel, ladder
from tf_crobust.attacks.objectives import Objective

Scores = Callable[[tf.Tensor], tf.Tensor]
# A randomised model is wrong on an image if it errs in this share of so many draws.
VERDICT_DRAWS, WRONG_SHARE = 16, 0.25


@dataclasses.dataclass(frozen=True)
class Target:
    """A model, as functions from float32 pixels in [0, 1] to a score per class.

    Args:
        decide: the model as it was given. It alone gives verdicts.
        logits: a copy that makes the same decisions and is easier to attack.
        fixed_batch: the one batch size that the model takes, if it has one.
        compiles: whether XLA can compile `logits`.
    """

    decide: Scores
    logits: Scores
    num_classes: int
    fixed_batch: int | None = None
    randomised: bool = False
    compiles: bool = False


class Reading(NamedTuple):
    """The model at some points. `suspect` marks those that any draw of it got wrong."""

    logits: np.ndarray
    margin: np.ndarray
    suspect: np.ndarray


class Slope(NamedTuple):
    reading: Reading
    loss: np.ndarray
    gradient: np.ndarray


@dataclasses.dataclass
class Passes:
    """Images through the network, padding included. A gradient's forward is not counted twice."""

    forward: int = 0
    gradient: int = 0
    non_finite: int = 0
    on_cost: Callable[[int], object] = lambda cost: None

    def counts(self) -> np.ndarray:
        return np.array([self.forward, self.gradient, self.non_finite])

    def add(self, forward: int = 0, gradient: int = 0, non_finite: int = 0) -> None:
        self.non_finite += non_finite
        self.forward += forward
        self.gradient += gradient
        self.on_cost(forward + 2 * gradient)


class Engine:
    """Takes NumPy rows, as many as there are survivors, and never traces a new shape for them.

    Args:
        eot_samples: draws of a randomised model to average over.
    """

    def __init__(
        self,
        target: Target,
        batch_size: int = 128,
        strategy: tf.distribute.Strategy | None = None,
        eot_samples: int = 8,
        passes: Passes | None = None,
    ) -> None:
        self.target, self.batch_size, self.passes = target, batch_size, passes or Passes()
        self._guide: Engine | None = None
        self.draws = eot_samples if target.randomised else 1
        replicas = strategy.num_replicas_in_sync if strategy else 1
        on_tpu = strategy is not None and hardware.is_tpu(strategy)
        spread = strategy if replicas > 1 or on_tpu else None

        def batched(
            kernel: Kernel, kind: str, xla: bool, strategy: tf.distribute.Strategy | None
        ) -> Batched:
            count = replicas if strategy else 1
            fixed = target.fixed_batch
            return Batched(
                _compile(kernel, xla, static=bool(xla or strategy or fixed)),
                [fixed * count] if fixed else ladder(batch_size, count),
                strategy,
                lambda size: self.passes.add(**{kind: size}),
            )

        xla = target.compiles and hardware.wants_xla()
        self._forward = batched(_reader(target.logits), "forward", xla, spread)
        self._gradient = batched(self._slope_kernel, "gradient", xla, spread)
        # A TPU rounds float32 products, so its verdicts come from the host.
        self._decide = batched(_reader(target.decide), "forward", False, None if on_tpu else spread)
        self._warp = Batched(_warp_kernel, ladder(batch_size))
        self._warp_slope = Batched(_warp_slope_kernel, ladder(batch_size))

    def guided_by(self, surrogate: "Engine") -> "Engine":
        """This engine, with the surrogate's gradients in place of its own."""
        guided = copy.copy(self)
        guided._guide = surrogate
        return guided

    def read(self, points: np.ndarray, labels: np.ndarray) -> Reading:
        return _averaged([self._forward(points, labels) for _ in range(self.draws)])[0]

    def slope(self, points: np.ndarray, labels: np.ndarray, objective: Objective) -> Slope:
        """The objective's gradient in the pixels, up to a positive factor per row."""
        if self._guide:
            guided = self._guide.slope(points, labels, objective)
            return guided._replace(reading=self.read(points, labels))
        aim = objective.as_arrays(len(points), self.target.num_classes)
        draws = [self._gradient(points, labels, *aim) for _ in range(self.draws)]
        reading, (loss, gradient) = _averaged(draws)
        return Slope(reading, loss, gradient)

    def decide(self, points: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        """The scores and the margins of one draw of the model as it was given."""
        return self._decide(points, labels)

    def is_wrong(self, points: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The verdict on each point. A tie or a score that is not finite is wrong."""
        draws = VERDICT_DRAWS if self.target.randomised else 1
        margins = np.array([self.decide(points, labels)[1] for _ in range(draws)])
        self.passes.non_finite += int(np.isposinf(margins).any(axis=0).sum())
        return (margins >= 0).mean(axis=0) >= WRONG_SHARE

    def warp(self, images: np.ndarray, transforms: np.ndarray, fill: float) -> np.ndarray:
        if not transforms.any():
            return images
        return self._warp(images, transforms, np.full(len(images), fill, np.float32))[0]

    def warp_slope(
        self, images: np.ndarray, transforms: np.ndarray, fill: float, gradient: np.ndarray
    ) -> np.ndarray:
        """Carries a gradient in the warped pixels back to (θ, dx, dy)."""
        fills = np.full(len(images), fill, np.float32)
        return np.nan_to_num(self._warp_slope(images, transforms, fills, gradient)[0])

    def _slope_kernel(self, points: tf.Tensor, *aim: tf.Tensor) -> list[tf.Tensor]:
        logits, [gradient] = steps.scaled_gradients(
            self.target.logits, lambda logits: objectives.value(logits, *aim), [points]
        )
        return [logits, losses.margin(logits, aim[0]), objectives.value(logits, *aim), gradient]


def _reader(scores_of: Scores) -> Kernel:
    def read(points: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        scores = scores_of(points)
        return [scores, losses.margin(scores, labels)]

    return read


def _compile(kernel: Kernel, xla: bool, static: bool) -> Kernel:
    """A trace per batch size where shapes must be static, else one for all."""
    if static:
        return tf.function(kernel, jit_compile=xla, autograph=False)
    traces: list[Kernel] = []

    def call(*batch: tf.Tensor) -> list[tf.Tensor]:
        if not traces:
            specs = [tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for tensor in batch]
            traces.append(tf.function(kernel, autograph=False).get_concrete_function(*specs))
        return list(traces[0](*batch))

    return call


def _averaged(draws: list[list[np.ndarray]]) -> tuple[Reading, list[np.ndarray]]:
    logits, margin, *rest = (
        column[0] if len(column) == 1 else np.mean(column, axis=0)
        for column in zip(*draws, strict=True)
    )
    suspect = np.max([draw[1] for draw in draws], axis=0) >= 0
    return Reading(logits, margin, suspect), rest


def _warp_rows(images: tf.Tensor, transforms: tf.Tensor, fills: tf.Tensor) -> tf.Tensor:
    # Rounding can leave a blend of pixels a hair outside their range.
    return tf.clip_by_value(warp.warp(images, transforms, fills[0]), 0.0, 1.0)


def _compiled_per_shape(kernel: Kernel) -> Kernel:
    """Under XLA. A plain call would make TensorFlow warn when it meets several sizes in a row."""
    function = tf.function(kernel, jit_compile=True, autograph=False)
    trace = functools.cache(function.get_concrete_function)
    return lambda *batch: trace(*(tf.TensorSpec(part.shape, part.dtype) for part in batch))(*batch)


@_compiled_per_shape
def _warp_kernel(images: tf.Tensor, transforms: tf.Tensor, fills: tf.Tensor) -> list[tf.Tensor]:
    return [_warp_rows(images, transforms, fills)]


@_compiled_per_shape
def _warp_slope_kernel(
    images: tf.Tensor, transforms: tf.Tensor, fills: tf.Tensor, gradient: tf.Tensor
) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(transforms)
        warped = _warp_rows(images, transforms, fills)
    return [tape.gradient(warped, transforms, gradient)]
