import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import tf_crobust as cr
from tests import support
from tf_crobust.models.keras import graphs
from tf_crobust.models.keras.half_precision import in_bfloat16
from tf_crobust.runtime import hardware


def convolutional():
    """The digit classifier, with its first layer as one large convolution."""
    layers = [keras.layers.Conv2D(24, 14, activation="relu"), keras.layers.Flatten()]
    network = keras.Sequential([keras.Input(support.SHAPE), *layers, keras.layers.Dense(10)])
    first, *rest = support.digit_weights()
    network.set_weights([first.reshape(14, 14, 1, 24), *rest])
    return network


def test_the_copy_rounds_its_convolutions_and_not_its_logits():
    network, images = convolutional(), np.float32(support.digits()[0] / 255)
    graph = tf.function(network).get_concrete_function(tf.TensorSpec([None, *support.SHAPE]))
    quick = in_bfloat16(graphs.frozen(graph))
    types = {op.type: op.outputs[0].dtype for op in quick.graph.get_operations() if op.outputs}
    assert (types["Conv2D"], types["MatMul"]) == (tf.bfloat16, tf.float32)
    assert 0 < abs(quick(tf.constant(images)) - network(images)).numpy().max() < 0.2


def test_silu_in_the_copy_has_the_slope_of_its_formula():
    def scores(images):
        hidden = tf.nn.conv2d(images, tf.ones([1, 1, 1, 1]), 1, "VALID")
        return tf.reshape(hidden * tf.sigmoid(hidden), [-1, 1]) @ tf.ones([1, 1])

    graph = tf.function(scores).get_concrete_function(tf.TensorSpec([None, 1, 1, 1]))
    quick, x = in_bfloat16(graphs.frozen(graph)), np.linspace(-12, 12, 200, dtype=np.float32)
    assert any("_gradient_op_type" in op.node_def.attr for op in quick.graph.get_operations())
    [slope] = tf.function(lambda x: tf.gradients(quick(x), x))(x.reshape(-1, 1, 1, 1))
    expected = special.expit(x) * (1 + x * special.expit(-x))
    np.testing.assert_allclose(np.ravel(slope), expected, atol=0.07)


@pytest.mark.slow
def test_a_search_in_bfloat16_gives_the_verdicts_of_float32(monkeypatch):
    monkeypatch.setattr(
        hardware, "resolve_precision", lambda asked, _: asked.replace("auto", "bfloat16")
    )
    options = {"attacks": ["standard"], "threats": ["union"], "effort": 0.3}
    quick, exact = (
        support.evaluate(convolutional(), precision=p, **options) for p in ("auto", "float32")
    )
    assert (quick.search_precision, exact.search_precision) == ("bfloat16", "float32")
    np.testing.assert_equal(quick.verdicts, exact.verdicts)
    assert cr.verify(quick, convolutional(), *support.digits())
