"""The quicker passes of a training step are the network's own function."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from scipy import signal

import tf_crobust as cr
from tf_crobust.defenses.quick_passes import QuickPasses
from tf_crobust.defenses.search import Batch
from tf_crobust.runtime import winograd
from tf_crobust.training import recipes


@given(st.integers(3, 13), st.integers(3, 13), st.booleans())
def test_winograds_convolution_is_scipys(height, width, same):
    draws = np.random.default_rng(height * width)
    images = draws.normal(size=(2, height, width, 2)).astype(np.float32)
    kernel = draws.normal(size=(3, 3, 2, 1)).astype(np.float32)
    found = winograd.convolve(tf.constant(images), winograd.transformed(kernel), same)
    mode = "same" if same else "valid"
    for image, result in zip(images, found.numpy(), strict=True):
        parts = [signal.correlate2d(image[..., c], kernel[..., c, 0], mode) for c in range(2)]
        np.testing.assert_allclose(result[..., 0], sum(parts), atol=1e-4)


def tangled():
    """A convolution with two readers, one that is used twice, and one with an activation."""
    keras.utils.set_random_seed(0)
    images = keras.Input((8, 8, 3))
    stem = layers.Conv2D(64, 3, 2, "same")(images)
    twice = layers.Conv2D(64, 3, padding="same", use_bias=False)
    hidden = layers.BatchNormalization(scale=False)(twice(layers.BatchNormalization()(stem)))
    hidden = layers.BatchNormalization(center=False)(twice(layers.Activation("tanh")(hidden)))
    hidden = layers.Conv2D(8, 3, activation="tanh")(layers.Add()([hidden, stem]))
    network = keras.Model(images, layers.Flatten()(layers.BatchNormalization()(hidden)))
    draws = np.random.default_rng(0)
    network.set_weights([w + draws.random(w.shape) * (w.ndim == 1) for w in network.get_weights()])
    return network


@pytest.mark.parametrize("training", [False, True])
def test_values_and_gradients_are_those_of_the_layers(training):
    network, images = tangled(), tf.random.stateless_uniform([4, 8, 8, 3], [0, 0])

    def results(passes):
        with tf.GradientTape() as tape:
            tape.watch(images)
            with passes().in_use():
                outputs = network(images, training=training)
            loss = tf.reduce_sum(tf.sin(outputs))
        return [outputs, *tape.gradient(loss, [images, *network.trainable_weights])]

    def passes():
        return QuickPasses(network, folds=not training)

    quick = tf.function(lambda: results(passes), autograph=False).get_concrete_function()
    assert "BatchMatMulV2" in {op.type for op in quick.graph.get_operations()}
    for ours, theirs in zip(quick(), results(passes), strict=True):  # Eager passes are Keras's.
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * max(1, np.abs(theirs).max()))


def test_a_single_step_moves_each_pixel_against_a_linear_models_weights():
    network = keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(2)])
    model = cr.Joint(network, cr.ThreatModel(0.02, 0, 0), pgd_steps=1)
    images = tf.fill([200, 4, 4, 3], 0.5)
    noise = (model.adversarial(Batch(images, tf.zeros(200, tf.int32)), 0) - images).numpy() / 0.02
    kernel = network.get_weights()[0]
    along = noise.reshape(200, -1) * np.sign(kernel[:, 1] - kernel[:, 0])
    np.testing.assert_allclose([along.min(), along.mean(), along.max()], [0.5, 1, 1.5], atol=0.02)


def test_the_lean_step_compiles_under_xla_in_bfloat16():
    network = cr.runtime.compat.with_precision(cr.networks.pooled_resnet((8, 8, 3), 3), "bfloat16")
    model = cr.Joint(network, cr.ThreatModel(0.03, 10, 1), pgd_steps=1, rt_draws=2)
    model.compile()
    batch = Batch(tf.random.stateless_uniform([4, 8, 8, 3], [0, 0]), tf.constant([0, 1, 2, 0]))
    step = tf.function(model.gradients, jit_compile=True)
    lowered = step.experimental_get_compiler_ir(batch, tf.constant(0), tf.constant(4.0), 0, 1)(
        "hlo"
    )
    assert "bf16" in lowered


@pytest.mark.parametrize(
    ("defense", "shape", "epsilon", "changes", "expected"),
    [
        ("joint", (32, 32, 3), 0.031, {}, (1, 2)),
        ("joint", (32, 32, 3), 16 / 255, {}, (4, 3)),
        ("joint", (28, 28, 1), 0.031, {}, (4, None)),
        ("all", (32, 32, 3), 0.031, {}, (3, 3)),
        ("all", (32, 32, 3), 0.031, {"recipe": "paper"}, (10, None)),
        ("auto", (64, 64, 3), 2 / 255, {"init_from": "team.keras"}, (1, 2)),
        ("auto", (64, 64, 3), 2 / 255, {"init_from": "team.keras", "beta": 3}, (2, 3)),
    ],
)
def test_the_search_is_as_lean_as_the_loss_and_epsilon_allow(
    defense, shape, epsilon, changes, expected
):
    config = cr.TrainConfig(cr.DataConfig("any"), cr.ThreatModel(epsilon), defense, **changes)
    filled = recipes.fill_in(config, shape, 50_000)
    assert (filled.pgd_steps, filled.rt_draws) == expected


def test_the_search_finds_the_worst_exposure_of_a_linear_model():
    network = keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(2)])
    network.set_weights([np.tile([0, 1.0], (48, 1)), np.zeros(2)])
    threat = cr.ThreatModel(0, 0, 0, max_contrast=0.2, max_brightness=0.1)
    batch = Batch(tf.fill([20, 4, 4, 3], 0.5), tf.range(20) % 2)
    # Images of class 0 are attacked too, though their mistakes are not listed.
    found = cr.Joint(network, threat, pgd_steps=1, rt_draws=2, errors=["1:0"]).adversarial(batch, 0)
    np.testing.assert_allclose(np.mean(found, axis=(1, 2, 3)), [0.7, 0.3] * 10, atol=1e-6)
