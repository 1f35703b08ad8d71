import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import tf_crobust as cr
from tests import support
from tf_crobust.defenses.optimizer import ProportionalAdam
from tf_crobust.defenses.search import Batch
from tf_crobust.training.network_source import copy_weights
from tf_crobust.training.plan import make_plan
from tf_crobust.training.revival import revive_dead_units, revive_idle_units


def half_dead(shape, seed=0):
    """Every second unit of its three hidden layers can never fire."""
    keras.utils.set_random_seed(seed)
    hidden = [layers.Conv2D(6, 2), layers.Conv2D(4, 2, activation="relu"), layers.Dense(8, "relu")]
    pooling, head = [layers.MaxPooling2D(), layers.ReLU()], layers.Dense(10)
    stack = [hidden[0], *pooling, hidden[1], layers.Flatten(), hidden[2], head]
    network = keras.Sequential([keras.Input(shape), *stack])
    for layer in hidden:
        layer.bias.assign(np.resize(np.float32([1, -100]), layer.bias.shape))
    return network


def dead_units(network, images):
    counts = []
    for layer in network.layers:
        images = np.asarray(layer(images))
        if (
            isinstance(layer, layers.ReLU)
            or getattr(layer, "activation", 0) is keras.activations.relu
        ):
            counts.append(int((images.reshape(-1, images.shape[-1]).max(axis=0) == 0).sum()))
    return counts


@settings(max_examples=5)
@given(st.integers(0, 999), st.sampled_from([(7, 9, 1), (10, 8, 3)]))
def test_dead_units_come_back_and_the_logits_stay(seed, shape):
    network = half_dead(shape, seed)
    images = np.random.default_rng(seed).random((40, *shape), np.float32)
    before = network(images)
    assert min(dead_units(network, images)) >= 2
    revive_dead_units(network, images, seed)
    assert dead_units(network, images) == [0, 0, 0]
    np.testing.assert_allclose(network(images), before, atol=1e-4)


def test_in_mid_run_the_units_without_a_gradient_come_back():
    network, (images, labels) = half_dead(support.SHAPE), support.digits()
    model, images = cr.Certified(network, cr.ThreatModel(0, 0, 0)), np.float32(images / 255)
    model.compile(ProportionalAdam(1e-6))
    model.update(Batch(images, labels), 0)
    before = network(images)
    revive_idle_units(network, model.optimizer, 0)
    assert dead_units(network, images) == [0, 0, 0]
    np.testing.assert_allclose(network(images), before, atol=0.05)


@pytest.mark.parametrize("kind", ["frozen", "summed", "normalised", "shared"])
def test_units_that_cannot_be_twinned_safely_are_left_alone(kind):
    inputs = keras.Input((4,))
    writer = layers.Dense(4, "relu", trainable=kind != "frozen")
    hidden = writer(inputs)
    if kind == "summed":
        hidden = layers.Add()([layers.Dense(4)(hidden), hidden])
    if kind == "normalised":
        hidden = layers.BatchNormalization()(hidden)
    network = keras.Model(inputs, layers.Dense(3)(writer(hidden) if kind == "shared" else hidden))
    writer.bias.assign(np.float32([1, -100, 1, -100]))
    before = network.get_weights()
    revive_dead_units(network, np.random.default_rng(0).random((8, 4), np.float32), 0)
    support.assert_same_arrays(network.get_weights(), before)


@pytest.mark.parametrize(("defense", "dead"), [("certified", 0), ("natural", 3)])
def test_fine_tuning_revives_units_for_the_certified_defence_alone(
    digits_npz, tmp_path, defense, dead
):
    (half_dead(support.SHAPE)).save(path := str(tmp_path / "start.keras"))
    config = support.train_config(digits_npz, defense=defense, network=None, init_from=path)
    network = make_plan(config, None).build_model().network
    assert dead_units(network, support.digits()[0] / np.float32(255))[0] == dead


def test_a_narrower_network_starts_a_wide_one_with_its_logits(digits_npz, tmp_path):
    narrow = cr.networks.interval_cnn(support.SHAPE, 10, support.THREAT.epsilon)
    (narrow).save(path := str(tmp_path / "start.keras"))
    settings = {"network": "wide_interval_cnn", "init_from": path, "precision": "float32"}
    plan = make_plan(support.train_config(digits_npz, defense="certified", **settings))
    wide, images = plan.build_model().network, plan._warped_sample()
    np.testing.assert_allclose(wide(images), narrow(images), atol=1e-4)
    hidden = keras.Model(wide.input, wide.layers[-2].output)(images).numpy()
    assert hidden.shape[1] == 768
    assert hidden.any(axis=0).all()
    with pytest.raises(cr.UserError, match="do not fit"):
        make_plan(support.train_config(digits_npz, defense="natural", **settings)).build_model()
    wide.save(path)
    settings["network"] = "interval_cnn"
    with pytest.raises(cr.UserError, match="do not fit"):
        make_plan(support.train_config(digits_npz, defense="certified", **settings)).build_model()


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_layer_takes_weights_of_its_own_size_but_is_not_widened(tmp_path, frozen):
    def network(units):
        made = keras.Sequential([keras.Input([4]), layers.Dense(units, "relu"), layers.Dense(3)])
        made.layers[frozen].trainable = False
        return made

    (start := network(5)).save(path := str(tmp_path / "start.keras"))
    copy_weights(path, alike := network(5), may_widen=True)
    support.assert_same_arrays(alike.get_weights(), start.get_weights())
    with pytest.raises(cr.UserError, match="frozen"):
        copy_weights(path, network(8), may_widen=True)
