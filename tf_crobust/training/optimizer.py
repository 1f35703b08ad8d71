"""The optimiser of the `fast` recipe."""

import math
from typing import Any

import keras
import tensorflow as tf

from tf_crobust import compat

# Biases and narrow kernels must travel far before a network can threshold noise away.
MATRIX_RATE_SHARE = 1 / 6
_NARROWEST_MATRIX = 16
# The size of a typical entry of Adam's step, at a rate of 1.
_ADAM_STEP = 0.2


def orthogonalised(matrix: tf.Tensor) -> tf.Tensor:
    """The matrix with its singular values brought near 1, by Muon's Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return tf.transpose(orthogonalised(tf.transpose(matrix)))
    # The norm of a dead layer's fading momentum underflows, and the iteration diverges above 1.
    matrix /= tf.norm(matrix) + 1e-15
    for _ in range(5):
        gram = tf.matmul(matrix, matrix, transpose_b=True)
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


@compat.register
class OrthogonalAdam(keras.optimizers.Adam):
    """Adam, but wide kernels follow their orthogonalised momentum: Muon, which Keras 2 lacks."""

    def update_step(self, gradient: tf.Tensor, variable: Any, *rate: tf.Tensor) -> None:
        *leading, columns = tuple(variable.shape) or (1,)
        rows = math.prod(leading)
        if min(rows, columns) < _NARROWEST_MATRIX:
            super().update_step(gradient, variable, *rate)
            return
        gradient = tf.convert_to_tensor(gradient)
        momentum = self._momentums[compat.slot_of(self, variable)]
        carried = self.beta_1 * tf.convert_to_tensor(momentum) + gradient
        momentum.assign(carried)
        direction = orthogonalised(tf.reshape(gradient + self.beta_1 * carried, [rows, columns]))
        # Keras 3 hands the rate over, and Keras 2 does not.
        adam_rate = tf.cast(rate[0] if rate else self.learning_rate, direction.dtype)
        size = adam_rate * (MATRIX_RATE_SHARE * _ADAM_STEP * math.sqrt(max(rows, columns)))
        variable.assign_sub(size * tf.reshape(direction, gradient.shape))
