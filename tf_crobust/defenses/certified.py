"""The defence that trains a network to be proved."""

from typing import Any

import keras
import tensorflow as tf

from tf_crobust import losses, warp
from tf_crobust.config import TrainConfig, check_cell_shares
from tf_crobust.defenses import cells, intervals
from tf_crobust.defenses.base import Defense
from tf_crobust.defenses.layer_calls import calls_of, window_of
from tf_crobust.defenses.optimizer import ProportionalAdam
from tf_crobust.defenses.recipes import (
    EPSILON_RAMP_SHARE,
    FastRecipe,
    Trapezoid,
    looks_like_digits,
)
from tf_crobust.defenses.search import Batch
from tf_crobust.runtime import compat
from tf_crobust.settings import check_values

_CHOICES = 3  # A random stream that the base class does not use.
_USUAL_STEPS_PER_EPOCH = 500
_CENTRED = "centred_interval_cnn"
_CELL_SETTINGS = ("blurred_share", "cell", "loss_exponent", "noiseless_share", "upright_share")


class _IntervalRecipe(FastRecipe):
    def defaults(self, config: TrainConfig, shape: tuple[int, ...], size: int) -> dict[str, Any]:
        values, threat = super().defaults(config, shape, size), config.threat
        suits = looks_like_digits(shape) and not threat.fill and threat.max_translation >= 1
        if config.network != _CENTRED and (config.network or not suits):
            return values
        # The more noise, the more cells are out of reach, and the more the other threats suffer.
        epsilon = min(threat.epsilon, 0.3)
        left = 1 - (config.noiseless_share or 0) - (config.upright_share or 0)
        return values | {
            "network": _CENTRED,
            "learning_rate": 7e-3,
            "cell": 0.02,
            "rt_draws": 6,
            "loss_exponent": round(0.1 + 2 * epsilon, 3),
            **dict.fromkeys(("noiseless_share", "upright_share"), round(left * epsilon / 3, 3)),
        }

    def ramp_share(self, config: TrainConfig) -> float:
        return 0.12 if config.network == _CENTRED else EPSILON_RAMP_SHARE

    def optimizer(self, rate: float, colour: bool, total_steps: int) -> keras.optimizers.Optimizer:
        options = {"beta_2": 0.99, "global_clipnorm": 5.0, **compat.optimizer_options()}
        return ProportionalAdam(Trapezoid(rate, total_steps), **options)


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
    spends 30% of its steps on that. A second stage begins after twice that many steps. From then on
    it takes the worst of `rt_draws` cells, and `loss_exponent` applies.

    If the network opens with a `CentredWindow`, it bounds one of each cell's windows.

    Args:
        cell: the half-width, in pixels, of the cells that training bounds. A smaller one gives a
            more accurate network, whose proofs cost more cells.
        loss_exponent: q of generalised cross-entropy. Above 0, the loss gives up on the cells
            that are far from a proof.
        noiseless_share: this share of the cells get no noise, which serves proofs of RT alone.
        blurred_share: this share of the cells are upright and half a pixel off the grid.
        upright_share: this share of the cells get all the noise and no warp, which serves proofs
            of noise alone.
    """

    usual_rt_draws, rt_spread = 1, 1.3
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
        window_of(calls_of(self.network))

    def adversarial(
        self, batch: Batch, step: tf.Tensor | int, replica: tf.Tensor | int = 0, replicas: int = 1
    ) -> tf.Tensor:
        """The lowest and the highest image of each example's box or window: [2, N, H, W, C]."""
        seed = self._seed(_CHOICES, step, replica)
        batch = self._with_transforms(batch, seed + 1)
        drawn, window = self._cells(batch, step, seed), window_of(calls_of(self.network))

        def boxes(draws: int) -> tf.Tensor:
            some = drawn._replace(centres=drawn.centres[:, :draws])
            return cells.boxes(batch.images, some, self.cell, self.threat, window, seed + 3)

        def worst_boxes() -> tf.Tensor:
            tried, labels = boxes(draws), tf.repeat(batch.labels, draws)
            bounds = losses.log_odds_against(self._margins(tried, labels, False), labels)
            worst = tf.argmax(tf.reshape(bounds, [-1, draws]), axis=1, output_type=tf.int32)
            return tf.gather(tried, draws * tf.range(tf.shape(worst)[0]) + worst, axis=1)

        draws = drawn.centres.shape[1]
        if draws == 1 or not self.epsilon_ramp_steps:
            return boxes(1) if draws == 1 else worst_boxes()
        return tf.cond(self._is_second_stage(step), worst_boxes, lambda: boxes(1))

    def example_losses(self, batch: Batch, perturbed: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
        margins = self._margins(perturbed, batch.labels, training=True)
        loss = losses.generalised_cross_entropy(margins, batch.labels, self.loss_exponent)
        if self.epsilon_ramp_steps:
            is_second_stage = self._is_second_stage(self.optimizer.iterations)
            loss = tf.where(is_second_stage, loss, losses.cross_entropy(margins, batch.labels))
        return loss, margins

    def _is_second_stage(self, step: Any) -> tf.Tensor:
        return tf.convert_to_tensor(step) >= 2 * self.epsilon_ramp_steps

    def _cells(self, batch: Batch, step: tf.Tensor | int, seed: tf.Tensor) -> cells.Cells:
        clean, blur, kind = tf.unstack(
            tf.random.stateless_uniform([3, tf.shape(batch.labels)[0]], seed)
        )
        attacked = tf.cast(clean >= 1 / (1 + self.beta), tf.float32)
        growth = self.ramp_share(step) ** 1.5
        noise = tf.where(kind >= self.noiseless_share, self.threat.epsilon * growth * attacked, 0.0)
        warped = attacked * tf.cast(kind < 1 - self.upright_share, tf.float32)
        is_blurred = blur < self.blurred_share
        centres = warped[:, None, None] * warp.blurring(batch.transforms, self.threat, is_blurred)
        return cells.Cells(centres, warped * growth, noise, tf.where(is_blurred, 0.0, warped))

    def _margins(self, box: tf.Tensor, labels: tf.Tensor, training: bool) -> tf.Tensor:
        calls = calls_of(self.network)
        return intervals.margin_bounds(calls, *tf.unstack(box, num=2), labels, training)
