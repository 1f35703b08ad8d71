"""The optimisers of the `fast` recipe."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust.runtime import compat, hardware

# Biases and narrow kernels must travel far before a network can threshold noise away.
MATRIX_RATE_SHARE = 1 / 6
_NARROWEST_MATRIX = 16
# The size of a typical entry of Adam's step, at a rate of 1.
_ADAM_STEP = 0.2
# Decoupled weight decay. Without it the large weights grow until no step can change them much.
_SHRINKAGE = 0.1
# A weight that is exactly zero still gets this share of its gradient, or it could never grow.
_SLOPE_AT_ZERO = 1e-3
# Iterating on the small Gram matrix alone is cheaper, but it magnifies rounding twelvefold a time.
_ITERATIONS_ON_GRAM = 3


def orthogonalised(matrix: tf.Tensor, iterations: int = 5) -> tf.Tensor:
    """The matrix with its singular values brought near 1, by Muon's Newton-Schulz iteration."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    # The norm of a dead layer's fading momentum underflows, and the iteration diverges above 1.
    matrix /= tf.norm(matrix) + 1e-15
    for done in range(0, iterations, _ITERATIONS_ON_GRAM):
        gram = tf.matmul(matrix, matrix, transpose_a=is_tall, transpose_b=not is_tall)
        product = None
        for _ in range(min(_ITERATIONS_ON_GRAM, iterations - done)):
            factor = 2.0315 * (gram @ gram) - 4.775 * gram + 3.4445 * np.eye(gram.shape[0])
            product = factor if product is None else factor @ product
            gram = factor @ gram @ factor
        matrix = matrix @ product if is_tall else product @ matrix
    return matrix


@compat.register
class OrthogonalAdam(keras.optimizers.Adam):
    """Adam, but wide kernels follow their orthogonalised momentum: Muon, which Keras 2 lacks.

    Args:
        kernel_decay: those kernels' decoupled weight decay.
    """

    def __init__(
        self, *args: Any, iterations_of_muon: int = 5, kernel_decay: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.iterations_of_muon, self.kernel_decay = iterations_of_muon, kernel_decay

    def get_config(self) -> dict[str, Any]:
        """What Keras stores of the optimiser."""
        own = {"iterations_of_muon": self.iterations_of_muon, "kernel_decay": self.kernel_decay}
        return super().get_config() | own

    def update_step(self, gradient: tf.Tensor, variable: Any, *rate: tf.Tensor) -> None:
        """Keras's hook for one variable's update."""
        if not _is_matrix(variable.shape):
            super().update_step(gradient, variable, *rate)
            return
        rows, columns = math.prod(variable.shape[:-1]), variable.shape[-1]
        gradient = tf.convert_to_tensor(gradient)
        momentum = self._momentums[compat.slot_of(self, variable)]
        carried = self.beta_1 * tf.convert_to_tensor(momentum) + gradient
        momentum.assign(carried)
        ahead = tf.reshape(gradient + self.beta_1 * carried, [rows, columns])
        direction = tf.reshape(orthogonalised(ahead, self.iterations_of_muon), gradient.shape)
        change = _ADAM_STEP * math.sqrt(max(rows, columns)) * direction
        if self.kernel_decay:
            change += self.kernel_decay * tf.convert_to_tensor(variable)
        # Keras 3 hands the rate over, and Keras 2 does not.
        adam_rate = tf.cast(rate[0] if rate else self.learning_rate, direction.dtype)
        variable.assign_sub(adam_rate * MATRIX_RATE_SHARE * change)


@compat.register
class ProportionalAdam(keras.optimizers.Adam):
    """Adam on the signed root of each entry of a wide kernel, so that small entries barely move.

    Plain Adam keeps every unused weight jittering, and interval bounds add up all that jitter.
    """

    def update_step(self, gradient: tf.Tensor, variable: Any, *rate: tf.Tensor) -> None:
        """Keras's hook for one variable's update."""
        slot = compat.slot_of(self, variable)
        targets = variable, self._momentums[slot], self._velocities[slot]
        tensors = (gradient, *targets, rate[0] if rate else self.learning_rate, self.iterations)
        values = [tf.cast(tf.convert_to_tensor(tensor), tf.float32) for tensor in tensors]
        compiled = hardware.compiled(_proportional_step)
        step = compiled.get_concrete_function(*values, self.beta_1, self.beta_2)
        for target, value in zip(targets, step(*values), strict=True):
            target.assign(value)

    def mean_square_gradient(self, variable: Any) -> np.ndarray:
        """Adam's running mean of each entry's squared gradient."""
        return self._velocities[compat.slot_of(self, variable)].numpy()


def _proportional_step(
    gradient: tf.Tensor,
    weight: tf.Tensor,
    momentum: tf.Tensor,
    velocity: tf.Tensor,
    rate: tf.Tensor,
    done: tf.Tensor,
    beta_1: float,
    beta_2: float,
) -> tuple[tf.Tensor, ...]:
    is_rooted = _is_matrix(weight.shape)
    if is_rooted:
        weight = tf.sign(weight) * tf.sqrt(abs(weight))
        gradient *= 2 * abs(weight) + _SLOPE_AT_ZERO
    momentum += (1 - beta_1) * (gradient - momentum)
    velocity += (1 - beta_2) * (gradient**2 - velocity)
    direction = (
        momentum
        / (1 - beta_1 ** (done + 1))
        / (tf.sqrt(velocity / (1 - beta_2 ** (done + 1))) + 1e-8)
    )
    if not is_rooted:
        return weight - rate * direction, momentum, velocity
    root = weight - rate * (direction + _SHRINKAGE * weight)
    return root * abs(root), momentum, velocity


def _is_matrix(shape: Sequence[int]) -> bool:
    """Whether a variable is a kernel with many rows and columns, which a head seldom is."""
    *leading, columns = tuple(shape) or (1,)
    return min(math.prod(leading), columns) >= _NARROWEST_MATRIX
