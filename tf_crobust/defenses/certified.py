"""The defence that trains a network to be proved."""

from typing import Any

import keras
import tensorflow as tf

from tf_crobust import losses, warp
from tf_crobust.config import TrainConfig, check_cell_shares
from tf_crobust.defenses import adapting, cells, intervals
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
# Half of the draws go to the quarter of the images whose log-odds so far lie nearest to this.
_POOLED, _NARROW_PASS = 4, -1.5
_USUAL_STEPS_PER_EPOCH = 500
_CENTRED = "centred_interval_cnn"
_CELL_SETTINGS = ("blurred_share", "cell", "loss_exponent", "noiseless_share", "upright_share")


class _IntervalRecipe(FastRecipe):
    def defaults(self, config: TrainConfig, shape: tuple[int, ...], size: int) -> dict[str, Any]:
        values = self._common_defaults(config, size) | {"network": "interval_cnn"}
        threat = config.threat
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

    def optimizer(
        self, config: TrainConfig, shape: tuple[int, ...], total_steps: int
    ) -> keras.optimizers.Optimizer:
        assert config.learning_rate is not None
        options = {"beta_2": 0.99, "global_clipnorm": 5.0, **compat.optimizer_options()}
        return ProportionalAdam(Trapezoid(config.learning_rate, total_steps), **options)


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
    it takes the worst of `rt_draws` cells on average, with more for the images that it only just
    proves, and `loss_exponent` applies.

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
    recipes = {"fast": _IntervalRecipe(1_200_000, most_epochs=100, batch_size=128)}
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
        candidates: tf.Tensor = batch.transforms
        window, draws = window_of(calls_of(self.network)), candidates.shape[1]

        def boxes(transforms: tf.Tensor, rows: Any = None) -> tf.Tensor:
            drawn = batch.images, self._cells(batch._replace(transforms=transforms), step, seed)
            if rows is not None:
                drawn = tf.nest.map_structure(lambda part: tf.gather(part, rows), drawn)
            return cells.boxes(
                *drawn, self.cell, self.threat, window, seed + 3 + (rows is not None)
            )

        def first_boxes() -> tf.Tensor:
            return boxes(candidates[:, :1])

        def worst_boxes() -> tf.Tensor:
            first, spare = tf.split(candidates, [draws - draws // 2, draws // 2], axis=1)
            worst, bounds = self._worst(boxes(first), batch.labels)
            count = (tf.shape(bounds)[0] + _POOLED - 1) // _POOLED
            rows = tf.math.top_k(-abs(bounds - _NARROW_PASS), count).indices
            pooled = tf.concat([tf.roll(spare, shift, 0) for shift in range(_POOLED)], axis=1)
            others, higher = self._worst(boxes(pooled, rows), tf.gather(batch.labels, rows))
            is_chosen = tf.range(tf.shape(bounds)[0])[:, None] == rows
            is_replaced = tf.reduce_any(is_chosen & (higher > bounds[:, None]), axis=1)
            others = tf.gather(others, tf.argmax(is_chosen, axis=1), axis=1)
            return tf.where(is_replaced[:, None, None, None], others, worst)

        if draws == 1 or not self.epsilon_ramp_steps:
            return first_boxes() if draws == 1 else worst_boxes()
        return tf.cond(self._is_second_stage(step), worst_boxes, first_boxes)

    def _worst(self, boxes: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The worst of each example's boxes, which lie one after another, and its bound."""
        count = tf.shape(labels)[0]
        draws = tf.shape(boxes)[1] // count
        labels = tf.reshape(tf.broadcast_to(labels[:, None], [count, draws]), [-1])
        bounds = self.criterion.log_odds(self._margins(boxes, labels, False), labels)
        worst = tf.argmax(tf.reshape(bounds, [count, draws]), axis=1, output_type=tf.int32)
        worst += draws * tf.range(count)
        return tf.gather(boxes, worst, axis=1), tf.gather(bounds, worst)

    def example_losses(self, batch: Batch, perturbed: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
        margins = self._margins(perturbed, batch.labels, training=True)
        shifted = batch.shifted(margins)
        loss = losses.generalised_cross_entropy(shifted, batch.labels, self.loss_exponent)
        if self.epsilon_ramp_steps:
            is_second_stage = self._is_second_stage(self.optimizer.iterations)
            loss = tf.where(is_second_stage, loss, losses.cross_entropy(shifted, batch.labels))
        return loss, margins

    def _under_quick_attack(self, batch: Batch, stands: tf.Tensor) -> dict[str, tf.Tensor]:
        """With whether the bounds prove a random cell of each image, as it trains for that."""
        bounds = self._margins(
            self.adversarial(batch, self.epsilon_ramp_steps), batch.labels, False
        )
        is_proved = self.criterion.margin(bounds, batch.labels) < 0
        return super()._under_quick_attack(batch, stands) | {"proved": stands & is_proved}

    def _is_second_stage(self, step: Any) -> tf.Tensor:
        return tf.convert_to_tensor(step) >= 2 * self.epsilon_ramp_steps

    def _cells(self, batch: Batch, step: tf.Tensor | int, seed: tf.Tensor) -> cells.Cells:
        clean, blur, kind = tf.unstack(
            tf.random.stateless_uniform([3, tf.shape(batch.labels)[0]], seed)
        )
        attacked = tf.cast(clean >= 1 / (1 + self.beta), tf.float32)
        if batch.stays_clean is not None:
            attacked *= tf.cast(~batch.stays_clean, tf.float32)
        growth = self.ramp_share(step) ** 1.5
        noise = tf.where(kind >= self.noiseless_share, self.threat.epsilon * growth * attacked, 0.0)
        warped = attacked * tf.cast(kind < 1 - self.upright_share, tf.float32)
        is_blurred = blur < self.blurred_share
        centres = warped[:, None, None] * warp.blurring(batch.transforms, self.threat, is_blurred)
        return cells.Cells(centres, warped * growth, noise, tf.where(is_blurred, 0.0, warped))

    def _margins(self, box: tf.Tensor, labels: tf.Tensor, training: bool) -> tf.Tensor:
        calls = calls_of(self.network)
        bounds = intervals.margin_bounds(calls, box[0], box[1], labels, training)
        return adapting.with_threshold(self.network, bounds)
