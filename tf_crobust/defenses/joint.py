"""Our defence against the composition."""

from typing import Any

import tensorflow as tf

from tf_crobust import losses, warp
from tf_crobust.defenses.base import Defense
from tf_crobust.defenses.search import Batch, Search
from tf_crobust.errors import check_range
from tf_crobust.runtime import compat


@compat.register
class Joint(Defense):
    """Cross-entropy on a composite example alone. It has no use for β.

        model = Joint(network, ThreatModel(0.3))

    By default it takes the worst of 3 warps, and 4 steps of PGD around it.

    Args:
        blurred_share: this share of the images get warps that are upright and half a pixel off
            the grid, where thin strokes are faintest.
    """

    usual_pgd_steps, usual_rt_draws, rt_spread = 4, 3, 2.0
    settings = ("pgd_steps", "pgd_step_size", "rt_draws", "blurred_share")

    def __init__(self, *args: Any, blurred_share: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_range("blurred_share", blurred_share, 0, 1)
        self.blurred_share = blurred_share

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"blurred_share": self.blurred_share}

    def start(self, search: Search, centres: tf.Tensor) -> tf.Tensor:
        """Where the warps are judged and the search for noise begins.

        A robust network thresholds away what is near black or white, and has no gradient there.
        """
        return search.norm.project(tf.fill(tf.shape(centres), 0.5), centres, search.epsilon)

    def step_scales(self, search: Search, count: tf.Tensor | int) -> tf.Tensor:
        """Falling, and random.

        Even steps from grey reach only a few pixel values, and a network learns to be right at
        those alone.
        """
        jitter = tf.random.stateless_uniform([search.pgd_steps, count], search.seed, 0.6, 1.4)
        return tf.linspace(1.5, 0.7, search.pgd_steps)[:, None] * jitter

    def perturb(self, search: Search, batch: Batch, clean: tf.Tensor) -> tf.Tensor:
        labels = batch.labels
        if self.blurred_share:
            chosen = tf.random.stateless_uniform(tf.shape(labels), search.seed + 1)
            transforms = warp.blurring(batch.transforms, self.threat, chosen < self.blurred_share)
            batch = batch._replace(transforms=transforms, warped=None)
        warped, _ = search.worst_warp(
            batch,
            lambda logits: losses.margin(logits, labels[:, None]),
            lambda candidates: self.start(search, candidates),
        )
        return search.pgd(
            self.start(search, warped),
            warped,
            lambda logits: losses.log_odds_against(logits, labels),
            self.step_scales(search, labels.shape[0] or tf.shape(labels)[0]),
        )

    def example_losses(self, batch: Batch, perturbed: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
        logits = self._logits(perturbed, training=True)
        return losses.cross_entropy(logits, batch.labels), logits
