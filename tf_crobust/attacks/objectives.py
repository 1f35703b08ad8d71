"""What a gradient step climbs. It is data, row by row, so one compiled kernel serves all."""

import enum
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust import losses


class Loss(enum.IntEnum):
    MARGIN = 0
    CROSS_ENTROPY = 1
    TARGETED_MARGIN = 2
    TARGETED_DLR = 3
    DIRECTION = 4


class Objective(NamedTuple):
    """A loss, for all rows or per row, with each row's target class or direction w for w·z."""

    loss: Loss | np.ndarray = Loss.MARGIN
    target: np.ndarray | None = None
    direction: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Objective":
        parts = (part[rows] if isinstance(part, np.ndarray) else part for part in self)
        return Objective._make(parts)

    def as_arrays(self, rows: int, num_classes: int) -> list[np.ndarray]:
        target = 0 if self.target is None else self.target
        direction = 0 if self.direction is None else self.direction
        return [
            np.full(rows, self.loss, np.int32),
            np.full(rows, target, np.int32),
            np.full((rows, num_classes), direction, np.float32),
        ]


def value(
    logits: tf.Tensor, labels: tf.Tensor, loss: tf.Tensor, target: tf.Tensor, direction: tf.Tensor
) -> tf.Tensor:
    by_kind = {
        Loss.MARGIN: losses.margin(logits, labels),
        Loss.CROSS_ENTROPY: losses.log_odds_against(logits, labels),
        Loss.TARGETED_MARGIN: losses.targeted_margin(logits, labels, target),
        Loss.TARGETED_DLR: losses.targeted_dlr(logits, labels, target),
        Loss.DIRECTION: tf.reduce_sum(direction * logits, axis=-1),
    }
    return tf.add_n([tf.where(loss == int(kind), part, 0.0) for kind, part in by_kind.items()])
