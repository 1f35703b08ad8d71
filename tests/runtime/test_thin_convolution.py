import numpy as np
import pytest
import tensorflow as tf

from tf_crobust.runtime.thin_convolution import tiled_gradients


def gradient_graph(images, kernel, upstream_of, *options):
    @tf.function(input_signature=[tf.TensorSpec([None, *images.shape[1:]])], autograph=False)
    def gradient(images):
        with tiled_gradients():
            outputs = tf.nn.conv2d(images, kernel, *options)
        return tf.gradients(outputs, images, upstream_of(outputs))[0]

    return gradient.get_concrete_function()


def assert_gradient_is_plain(images, kernel, *options):
    """Returns whether it was tiled."""
    graph = gradient_graph(images, kernel, tf.sin, *options)
    with tf.GradientTape() as tape:
        tape.watch(images)
        loss = -tf.cos(tf.nn.conv2d(images, kernel, *options))
    np.testing.assert_allclose(graph(images), tape.gradient(loss, images), atol=2e-4)
    return any(op.type == "GatherV2" for op in graph.graph.get_operations())


def test_any_shape_gets_the_gradient_that_tensorflow_gives():
    draw = np.random.default_rng(0)
    for _ in range(40):
        channels, stride = draw.integers(1, 5, 2).tolist()
        images = tf.constant(draw.random((2, *draw.integers(6, 15, 2), channels), np.float32))
        kernel = draw.standard_normal((*draw.integers(1, 7, 2), channels, 3), np.float32)
        assert assert_gradient_is_plain(
            images, kernel, stride, draw.choice(["SAME", "VALID"]).item()
        )


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (5, (1, "SAME")),
        (1, ([1, 2], "SAME")),
        (1, (1, [[0, 0], [2, 0], [1, 3], [0, 0]])),
    ],
)
def test_other_convolutions_are_left_alone(channels, options):
    images = tf.random.stateless_uniform([2, 8, 8, channels], [0, 0])
    kernel = tf.random.stateless_normal([3, 3, channels, 4], [0, 1])
    assert not assert_gradient_is_plain(images, kernel, *options)
