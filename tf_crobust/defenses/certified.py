"""The defence that trains a network to be proved."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust import losses, warp
from tf_crobust.bounds import pixels
from tf_crobust.bounds.network import Propagation, read_network
from tf_crobust.bounds.operations import Interval, Mode
from tf_crobust.config import TrainConfig, check_cell_shares
from tf_crobust.defenses.base import Defense
from tf_crobust.defenses.optimizer import ProportionalAdam
from tf_crobust.defenses.recipes import EPSILON_RAMP_SHARE, FastRecipe, WarmUpCosine
from tf_crobust.defenses.search import Batch
from tf_crobust.runtime import compat
from tf_crobust.settings import check_values

_CHOICES = 3  # A random stream that the base class does not use.
_USUAL_STEPS_PER_EPOCH = 500
_CELL_SETTINGS = ("blurred_share", "cell", "loss_exponent", "noiseless_share", "upright_share")


class _IntervalRecipe(FastRecipe):
    def optimizer(self, rate: float, colour: bool, total_steps: int) -> keras.optimizers.Optimizer:
        schedule = WarmUpCosine(rate, total_steps)
        return ProportionalAdam(schedule, beta_2=0.99, **compat.optimizer_options())


class _RampOverFit(keras.callbacks.Callback):
    """Sets the length of ε's ramp once Keras has counted the steps of this call of `fit`."""

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.model.epsilon_ramp_steps:
            steps = self.params["epochs"] * (self.params["steps"] or _USUAL_STEPS_PER_EPOCH)
            self.model.epsilon_ramp_steps = max(1, round(EPSILON_RAMP_SHARE * steps))


@compat.register
class Certified(Defense):
    """Cross-entropy on the interval bounds of a cell of transforms, with all noise within ε.

        model = Certified(interval_cnn((28, 28, 1), 10), ThreatModel(0.3))

    One image in 1 + β is left clean. The cell and ε must grow slowly from nothing, or the network
    settles on a constant answer: unless `epsilon_ramp_steps` is given, the first call of `fit`
    spends 30% of its steps on that. With `rt_draws` above 1, it takes the cell of worst bound.

    Args:
        cell: the half-width, in pixels, of the cells that training bounds. A smaller one gives a
            more accurate network, whose proofs cost more cells.
        loss_exponent: q of generalised cross-entropy. Above 0, the loss gives up on the cells
            that are far from a proof, which suits a network that is already trained.
        noiseless_share: this share of the cells get no noise, which serves proofs of RT alone.
        blurred_share: this share of the cells are upright and half a pixel off the grid.
        upright_share: this share of the cells get all the noise and no warp, which serves proofs
            of noise alone.
    """

    usual_rt_draws, rt_spread = 1, 2.0
    settings = ("beta", "rt_draws", *_CELL_SETTINGS)
    recipes = {
        "fast": _IntervalRecipe(1_200_000, most_epochs=100, batch_size=128, network="interval_cnn")
    }
    revives_units = needs_ranges = True

    def __init__(
        self,
        *args: Any,
        cell: float = 0.1,
        loss_exponent: float = 0.0,
        noiseless_share: float = 0.0,
        blurred_share: float = 0.15,
        upright_share: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.cell, self.loss_exponent, self.noiseless_share = cell, loss_exponent, noiseless_share
        self.blurred_share, self.upright_share = blurred_share, upright_share
        check_values(TrainConfig, **{name: getattr(self, name) for name in _CELL_SETTINGS})
        check_cell_shares(noiseless_share, upright_share)

    def fit(self, *args: Any, callbacks: Any = None, **kwargs: Any) -> keras.callbacks.History:
        """As Keras's, with ε growing over the first steps."""
        return super().fit(*args, callbacks=[_RampOverFit(), *(callbacks or ())], **kwargs)

    def check_network(self) -> None:
        read_network(self.network)

    def adversarial(
        self, batch: Batch, step: tf.Tensor | int, replica: tf.Tensor | int = 0, replicas: int = 1
    ) -> tf.Tensor:
        """The lowest and the highest image of each example's box: [2, N, H, W, C]."""
        seed = self._seed(_CHOICES, step, replica)
        batch = self._with_transforms(batch, seed + 1)
        draw = tf.random.stateless_uniform([tf.shape(batch.labels)[0], 2], seed)
        attacked = tf.cast(draw[:, :1] >= 1 / (1 + self.beta), tf.float32)
        growth = attacked * self.ramp_share(step) ** 1.5
        kind = tf.random.stateless_uniform(tf.shape(growth), seed + 2)
        noise = tf.where(kind >= self.noiseless_share, self.threat.epsilon * growth, 0.0)
        warped = attacked * tf.cast(kind < 1 - self.upright_share, tf.float32)
        transforms = warp.blurring(batch.transforms, self.threat, draw[:, 1] < self.blurred_share)
        boxes = [
            self._box(batch, warped * centres, warped * growth, noise[:, :, None, None])
            for centres in tf.unstack(transforms, axis=1)
        ]
        if len(boxes) == 1:
            return boxes[0]
        bounds = [self._margins(box, batch.labels, training=False) for box in boxes]
        worst = tf.argmax([losses.margin(bound, batch.labels) for bound in bounds], axis=0)
        chosen = tf.one_hot(worst, len(boxes), axis=0)[:, None, :, None, None, None]
        return tf.stop_gradient(tf.reduce_sum(chosen * tf.stack(boxes), axis=0))

    def example_losses(self, batch: Batch, perturbed: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
        margins = self._margins(perturbed, batch.labels, training=True)
        return losses.generalised_cross_entropy(margins, batch.labels, self.loss_exponent), margins

    def _box(
        self, batch: Batch, centres: tf.Tensor, growth: tf.Tensor, noise: tf.Tensor
    ) -> tf.Tensor:
        shape, space = tuple(batch.images.shape[1:]), self.threat.space
        turn = math.degrees(self.cell / (0.4 * max(shape[:2])))
        radii = np.array([turn, *self.cell / space.pixels_per_unit(shape)[1:]], np.float32)
        radii = np.minimum(radii, space.radius)
        reads = self.threat.fill, pixels.window_for(radii, shape, space), space.families
        low, high = pixels.pixel_ranges(batch.images, centres, growth * radii, *reads)
        return tf.clip_by_value(tf.stack([low - noise, high + noise]), 0.0, 1.0)

    def _margins(self, box: tf.Tensor, labels: tf.Tensor, training: bool) -> tf.Tensor:
        calls = read_network(self.network)
        inputs = Interval(*tf.unstack(tf.cast(box, calls[0].layer.compute_dtype), num=2))
        return Propagation(calls, inputs, Mode(0, training)).interval_margins(labels)
