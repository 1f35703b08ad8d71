"""Our defence against the composition."""

import tensorflow as tf

from tf_crobust import losses
from tf_crobust.defenses.base import Defense
from tf_crobust.defenses.search import Batch, Search
from tf_crobust.runtime import compat


@compat.register
class Joint(Defense):
    """Cross-entropy on a composite example alone. It has no use for β.

        model = Joint(network, ThreatModel(0.3))

    By default it takes the worst of 3 warps, and 4 steps of PGD around it.
    """

    usual_pgd_steps, usual_rt_draws, rt_spread = 4, 3, 2.0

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
