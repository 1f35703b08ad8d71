"""The paper's six defences, which differ only in how x' is found, and every defence by name."""

import tensorflow as tf

from tf_crobust import losses, user_code
from tf_crobust.defenses.base import Defense
from tf_crobust.defenses.certified import Certified
from tf_crobust.defenses.joint import Joint
from tf_crobust.defenses.search import Batch, Search
from tf_crobust.errors import UserError
from tf_crobust.runtime import compat, steps


@compat.register
class Natural(Defense):
    """Cross-entropy alone. The threat is optional, and serves only to report robust accuracy."""

    settings = ()
    perturbs = False
    uses_warps = False


@compat.register
class TradesLinf(Defense):
    """TRADES against l-infinity noise: PGD on the KL divergence."""

    settings = ("beta", "pgd_steps", "pgd_step_size")
    monitored_threat = "linf"
    uses_warps = False

    def perturb(self, search: Search, batch: Batch, clean: tf.Tensor) -> tf.Tensor:
        return search.pgd_on_kl(batch.images, clean)


@compat.register
class TradesRT(Defense):
    """TRADES against rotation and translation: the worst of ten random warps."""

    settings = ("beta", "rt_draws")
    monitored_threat = "rt"

    def perturb(self, search: Search, batch: Batch, clean: tf.Tensor) -> tf.Tensor:
        return search.worst_warp_by_kl(batch, clean)[0]


@compat.register
class TradesUnion(Defense):
    """TRADES against noise or a warp: per image, the one of higher KL (Max Strategy)."""

    monitored_threat = "union"

    def perturb(self, search: Search, batch: Batch, clean: tf.Tensor) -> tf.Tensor:
        noisy = search.pgd_on_kl(batch.images, clean)
        warped, warped_logits = search.worst_warp_by_kl(batch, clean)
        noisy_kl = losses.kl_divergence(clean, search.logits_of(noisy))
        return steps.choose(noisy_kl >= losses.kl_divergence(clean, warped_logits), noisy, warped)


@compat.register
class TradesComposition(Defense):
    """TRADES against a warp and then noise: PGD around the worst warp (Worst-on-Worst)."""

    def perturb(self, search: Search, batch: Batch, clean: tf.Tensor) -> tf.Tensor:
        return search.pgd_on_kl(*search.worst_warp_by_kl(batch, clean))


@compat.register
class TradesAll(Defense):
    """TRADES with each batch cut in three: noise, composition, and warps for the rest."""

    def perturb(self, search: Search, batch: Batch, clean: tf.Tensor) -> tf.Tensor:
        size = batch.images.shape[0] or tf.shape(batch.images)[0]
        third, spare = size // 3, size % 3
        # The replicas pool the rows that their own thirds leave over, and cut those in three
        # as well. Masks give such rows their part, so that every replica runs the same shapes.
        pooled_third = search.replicas * spare // 3
        noisy_rows = 2 * third + (spare if search.replicas > 1 else 0)
        row = tf.range(third, noisy_rows)
        place_in_pool = search.replica * spare + row - 2 * third
        is_spare = row >= 2 * third
        stays_unwarped = is_spare & (place_in_pool < pooled_third)
        gets_noise = ~is_spare | (place_in_pool < 2 * pooled_third)

        warped, warped_logits = search.worst_warp_by_kl(batch.rows_from(third), clean[third:])
        both = noisy_rows - third

        def centres(unwarped: tf.Tensor, warped: tf.Tensor) -> tf.Tensor:
            mixed = steps.choose(stays_unwarped, unwarped[third:noisy_rows], warped[:both])
            return tf.concat([unwarped[:third], mixed], axis=0)

        noisy = search.pgd_on_kl(centres(batch.images, warped), centres(clean, warped_logits))
        middle = steps.choose(gets_noise, noisy[third:], warped[:both])
        return tf.concat([noisy[:third], middle, warped[both:]], axis=0)


BY_NAME: dict[str, type[Defense]] = {
    "natural": Natural,
    "linf": TradesLinf,
    "rt": TradesRT,
    "union": TradesUnion,
    "composition": TradesComposition,
    "all": TradesAll,
    "joint": Joint,
    "certified": Certified,
}


def named(name: str) -> type[Defense]:
    """One of our defences, or a user's `module:Class`."""
    kind = BY_NAME.get(name) or user_code.imported(name, "defense")
    if not (isinstance(kind, type) and issubclass(kind, Defense)):
        raise UserError(f"{name} must be a subclass of cr.Defense.")
    return kind
