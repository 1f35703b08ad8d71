import keras
import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tf_crobust.defenses.optimizer import OrthogonalAdam, orthogonalised


@given(st.integers(1, 8), st.booleans(), st.integers(0, 99))
def test_singular_vectors_stay_and_singular_values_come_near_one(side, tall, seed):
    matrix = np.random.default_rng(seed).normal(size=(40, side) if tall else (side, 40))
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalised(tf.constant(matrix)).numpy() @ right.T
    np.testing.assert_allclose(values, 0.94 * np.eye(side), atol=0.27)
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-9)


def test_wide_kernels_take_muons_step_and_the_rest_adams():
    shapes, random = [(3, 3, 4, 16), (3, 3, 1, 16), (16,), ()], np.random.default_rng(0)
    gradients = [tf.constant(random.normal(size=shape), tf.float32) for shape in shapes]

    def stepped(optimizer):
        weights = [keras.layers.Layer().add_weight(shape=s, initializer="zeros") for s in shapes]
        optimizer.apply_gradients(zip(gradients, weights, strict=True))
        return [weight.numpy() for weight in weights]

    ours, adams = stepped(OrthogonalAdam(0.06)), stepped(keras.optimizers.Adam(0.06))
    np.testing.assert_equal(ours[1:], adams[1:])
    left, _, right = np.linalg.svd(gradients[0].numpy().reshape(36, 16), full_matrices=False)
    np.testing.assert_allclose(
        left.T @ ours[0].reshape(36, 16) @ right.T / (-0.01 * 0.2 * 6), 0.94 * np.eye(16), atol=0.27
    )


def test_a_fading_momentum_gives_no_large_step():
    matrix = np.ones((16, 40), np.float32)
    matrix[0, 0] = 3
    for power in np.arange(14, 24, 0.25):
        assert tf.norm(orthogonalised(tf.constant(matrix * np.float32(10**-power)))) < 2
