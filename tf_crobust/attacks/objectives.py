"""What a gradient step climbs. Each row names its loss, so one compiled kernel serves all."""

import enum

import tensorflow as tf

from tf_crobust import losses


class Loss(enum.IntEnum):
    """The losses that a slot can climb."""

    MARGIN = 0
    CROSS_ENTROPY = 1
    TARGETED_MARGIN = 2


def value(logits: tf.Tensor, labels: tf.Tensor, loss: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Each row's own `loss`, towards its own `target` class where that has one."""
    by_kind = {
        Loss.MARGIN: losses.margin(logits, labels),
        Loss.CROSS_ENTROPY: losses.log_odds_against(logits, labels),
        Loss.TARGETED_MARGIN: losses.targeted_margin(logits, labels, target),
    }
    return tf.add_n([tf.where(loss == int(kind), part, 0.0) for kind, part in by_kind.items()])
