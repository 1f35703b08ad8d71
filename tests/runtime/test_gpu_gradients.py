"""The gradients for a GPU are TensorFlow's own, where they apply and where they step aside."""

import numpy as np
import pytest
import tensorflow as tf

from tf_crobust.runtime.gpu_gradients import fused_gradients


def assert_same_gradient(layer, shape, replaced, is_fused):
    # So few values leave ties in most windows.
    images = np.random.default_rng(0).integers(3, size=shape).astype(np.float32)

    @tf.function(input_signature=[tf.TensorSpec([None, *shape[1:]])], autograph=False)
    def fused(images):
        with fused_gradients():
            values = layer(images)
        return tf.gradients(values, images, tf.sin(values + 1))[0]

    with tf.GradientTape() as tape:
        tape.watch(images := tf.constant(images))
        values = layer(images)
    expected = tape.gradient(values, images, tf.sin(values + 1))
    np.testing.assert_allclose(fused(images), expected, atol=1e-4)
    ops = {op.type for op in fused.get_concrete_function().graph.get_operations()}
    assert (replaced not in ops) == is_fused


@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding", "is_fused"),
    [
        ((2, 4, 6, 3), 2, 2, "VALID", True),
        ((2, 5, 6, 3), 2, 2, "VALID", False),
        ((2, 4, 6, 3), 2, 1, "VALID", False),
        ((2, 4, 6, 3), 3, 2, "SAME", False),
    ],
)
def test_max_pooling(shape, size, stride, padding, is_fused):
    def layer(images):
        return tf.nn.max_pool2d(images, size, stride, padding)

    assert_same_gradient(layer, shape, "MaxPoolGrad", is_fused)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "is_fused"),
    [
        ((3, 3, 1, 4), 1, "VALID", True),
        ((2, 5, 1, 4), 1, "VALID", True),
        ((5, 5, 1, 4), 1, "VALID", False),
        ((3, 3, 3, 4), 1, "VALID", False),
        ((3, 3, 1, 4), 2, "VALID", False),
        ((3, 3, 1, 4), 1, "SAME", False),
    ],
)
def test_convolution(kernel, stride, padding, is_fused):
    weights = np.random.default_rng(1).normal(size=kernel).astype(np.float32)

    def layer(images):
        return tf.nn.conv2d(images, weights, stride, padding)

    assert_same_gradient(layer, (2, 7, 8, kernel[2]), "Conv2DBackpropInput", is_fused)
