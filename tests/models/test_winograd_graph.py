import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tf_crobust.models import attacked
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.keras import graphs, winograd_graph
from tf_crobust.models.loading import load

IMAGES = np.random.default_rng(0).random((6, 8, 7, 3), np.float32)


def wide_network(**options):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Conv2D(128, 1, activation="tanh"),
        keras.layers.Conv2D(128, 3, **{"padding": "same", **options}),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(4),
    ]
    return keras.Sequential([keras.Input(IMAGES.shape[1:]), *layers])


def frozen(network):
    spec = tf.TensorSpec([None, *IMAGES.shape[1:]])
    return graphs.frozen(tf.function(network).get_concrete_function(spec))


def convolutions(flat):
    return sum(op.type == "Conv2D" for op in flat.graph.get_operations())


@pytest.mark.parametrize("options", [{}, {"padding": "valid"}, {"dilation_rate": 2}])
def test_the_copy_has_the_scores_and_gradients_of_the_network(options, monkeypatch):
    monkeypatch.setattr(winograd_graph.winograd, "is_quicker", lambda _, k, __: k[0] == 3)
    network = wide_network(activation="tanh", **options)
    flat = frozen(network)
    operations = len(flat.graph.get_operations())
    tiled = winograd_graph.with_winograd(flat)
    assert (convolutions(tiled), len(flat.graph.get_operations())) == (1, operations)
    found, expected = (
        tf.function(lambda x, f=f: (f(x), *tf.gradients(f(x), x)))(IMAGES) for f in (tiled, network)
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("options", [{"strides": 2}, {"groups": 2}])
def test_other_kinds_of_convolution_are_left_alone(options):
    assert winograd_graph.with_winograd(frozen(wide_network(**options))) is None


def test_the_copy_takes_no_more_kernels_than_its_limit(monkeypatch):
    monkeypatch.setattr(winograd_graph, "_MOST_WEIGHTS", 9 * 128 * 128 - 1)
    assert winograd_graph.with_winograd(frozen(wide_network())) is None


@pytest.mark.parametrize(("cancelled", "direct"), [(0.0, 1), (1e6, 2)])
def test_attacks_use_it_unless_the_model_magnifies_its_rounding(cancelled, direct):
    network = wide_network()
    first, bias, kernel, *rest = network.get_weights()
    # Two equal channels with opposite weights cancel, and leave only their rounding.
    first[..., 1], bias[:2] = first[..., 0], 0
    kernel[:, :, :2] = 0
    kernel[1, 1, 0], kernel[1, 1, 1] = cancelled, -cancelled
    network.set_weights([first, bias, kernel, *rest])
    labels = np.argmax(network(IMAGES), 1).astype(np.int32)
    classifier = Classifier(load(network), cr.ModelConfig(), IMAGES, labels)
    assert convolutions(attacked._copies_of(classifier).plain) == direct
