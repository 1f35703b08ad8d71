"""Our defence against the composition."""

from typing import Any

import tensorflow as tf

from tf_crobust import losses, warp
from tf_crobust.config import TrainConfig
from tf_crobust.defenses.base import Defense
from tf_crobust.defenses.recipes import FastRecipe, FineTuningRecipe
from tf_crobust.defenses.search import Batch, Search
from tf_crobust.runtime import compat
from tf_crobust.settings import check_values

# A single step does most harm if it aims at the nearest rivals, so its logits are magnified.
_SHARPNESS = 4.0


@compat.register
class Joint(Defense):
    """Cross-entropy on the warped and noisy image alone, so it has no β.

        model = Joint(network, ThreatModel(0.3))

    By default it takes the worst of 3 warps, and 4 steps of PGD around it. For ε up to 8/255,
    `pgd_steps=1` serves as well, at half the cost.

    Args:
        blurred_share: this share of the images get warps that are upright and half a pixel off
            the grid, where thin strokes are faintest.
    """

    usual_pgd_steps, usual_rt_draws, rt_spread = 4, 3, 2.0
    settings = ("pgd_steps", "pgd_step_size", "rt_draws", "blurred_share")
    recipes = Defense.recipes | {
        "fast": FastRecipe(images=240_000, pgd_steps=usual_pgd_steps, takes_one_step=True),
        "fine_tuning": FineTuningRecipe(pgd_steps=usual_pgd_steps, takes_one_step=True),
    }

    def __init__(self, *args: Any, blurred_share: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_values(TrainConfig, blurred_share=blurred_share)
        self.blurred_share = blurred_share

    def start(self, search: Search, centres: tf.Tensor) -> tf.Tensor:
        """The point nearest to grey within ε, where warps are compared and PGD starts.

        A robust network thresholds away what is near black or white, and has no gradient there.
        """
        return search.norm.project(tf.fill(tf.shape(centres), 0.5), centres, search.epsilon)

    def step_scales(self, search: Search, count: tf.Tensor | int) -> tf.Tensor:
        """A factor on each PGD step's size, for each image. They fall, and vary at random.

        Equal steps from grey reach only a few pixel values, and a network learns to be right at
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
        if search.pgd_steps == 1:
            warped, _ = search.worst_warp_by_margin(batch)
            return search.single_step(
                warped, lambda logits: search.criterion.log_odds(_SHARPNESS * logits, labels)
            )
        warped, _ = search.worst_warp_by_margin(batch, lambda warps: self.start(search, warps))
        return search.pgd(
            self.start(search, warped),
            warped,
            lambda logits: search.criterion.log_odds(logits, labels),
            self.step_scales(search, labels.shape[0] or tf.shape(labels)[0]),
        )

    def example_losses(self, batch: Batch, perturbed: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
        logits = self._logits(perturbed, training=True)
        return losses.cross_entropy(batch.shifted(logits), batch.labels), logits
