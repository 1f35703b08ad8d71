import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize

import tf_crobust as cr
from tests import support, tiny_networks
from tf_crobust.defenses.search import Batch
from tf_crobust.models.keras import keras_files
from tf_crobust.training import recipes
from tf_crobust.training.plan import make_plan
from tf_crobust.training.run import run_plan

NOISE = cr.ThreatModel(0.1, 0, 0)


@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_its_loss_and_update_on_a_linear_model_are_the_closed_forms(xla):
    rng = np.random.default_rng(0)
    images, labels = rng.random((6, 2, 3, 1), np.float32), np.int32([0, 1, 2] * 2)
    layers = [keras.layers.Flatten(), keras.layers.Dense(3, use_bias=False)]
    network = keras.Sequential([keras.Input((2, 3, 1)), *layers])
    [before] = network.get_weights()

    def per_example(weights):
        kernel = weights.reshape(6, 3)
        gaps = kernel[None] - kernel.T[labels][..., None]
        margins = (gaps * np.clip(images.reshape(6, -1, 1) + 0.1 * np.sign(gaps), 0, 1)).sum(axis=1)
        return np.log(np.exp(margins).sum(axis=1))

    model = cr.Certified(network, NOISE, beta=1e9)
    model.compile(keras.optimizers.SGD(1.0))
    step = tf.function(model.update, jit_compile=xla)
    figures = step(Batch(tf.constant(images), tf.constant(labels)), tf.constant(0))
    np.testing.assert_allclose(figures["loss"], per_example(before), atol=1e-4)
    slope = optimize.approx_fprime(np.float64(before).ravel(), lambda w: per_example(w).mean())
    np.testing.assert_allclose((before - network.get_weights()[0]).ravel(), slope, atol=1e-4)


def test_beta_sets_the_share_of_clean_images_and_more_draws_find_worse_cells():
    images, labels = support.digits("train", 400)
    batch, network = Batch(tf.constant(images / 255, tf.float32), labels), support.digit_network()
    losses = []
    for draws in (1, 4):
        model = cr.Certified(network, support.THREAT, beta=3, rt_draws=draws)
        box = model.adversarial(batch, 0)
        is_clean = np.abs(box - batch.images).max(axis=(0, 2, 3, 4)) < 1e-4
        assert is_clean.mean() == pytest.approx(1 / 4, abs=0.06)
        losses.append(np.mean(model.example_losses(batch, box)[0]))
    assert losses[1] > losses[0]


def test_a_share_of_the_cells_get_no_noise_and_the_loss_is_bounded():
    images, labels = support.digits("train", 400)
    batch, network = Batch(tf.constant(images / 255, tf.float32), labels), support.digit_network()
    model = cr.Certified(network, NOISE, beta=1e9, noiseless_share=0.3, loss_exponent=0.5)
    model = cr.Certified.from_config(model.get_config())
    low, high = box = model.adversarial(batch, 0)
    widths = np.max(high - low, axis=(1, 2, 3))
    assert np.mean(widths < 1e-3) == pytest.approx(0.3, abs=0.06)
    assert np.all((widths < 1e-3) | (widths > 0.099))
    plain = cr.Certified(model.network, NOISE).example_losses(batch, box)[0]
    bounded = model.example_losses(batch, box)[0]
    np.testing.assert_allclose(bounded, 2 - 2 * np.sqrt(np.exp(-plain)), atol=1e-5)


def test_a_share_of_the_cells_are_the_upright_image_with_all_its_noise():
    images, labels = support.digits("train", 400)
    images, threat = images / np.float32(255), cr.ThreatModel(0.1, 30, 2)
    network, shares = support.digit_network(), {"upright_share": 0.4, "noiseless_share": 0.5}
    model = cr.Certified(network, threat, beta=1e9, rt_draws=2, **shares)
    box = cr.Certified.from_config(model.get_config()).adversarial(Batch(images, labels), 0)
    upright = np.clip([images - 0.1, images + 0.1], 0, 1)
    is_upright = np.abs(box - upright).max(axis=(0, 2, 3, 4)) < 1e-4
    assert is_upright.mean() == pytest.approx(0.4, abs=0.06)
    with pytest.raises(cr.UserError, match=r"noiseless_share \+ upright_share"):
        cr.Certified(network, threat, upright_share=0.6, noiseless_share=0.5)
    with pytest.raises(cr.UserError, match=r"noiseless_share \+ upright_share"):
        support.train_config("unread.npz", upright_share=0.6, noiseless_share=0.5)


def test_the_second_stage_brings_the_worst_of_several_cells_and_the_bounded_loss():
    images, labels = support.digits("train", 200)
    batch, network = Batch(tf.constant(images / 255, tf.float32), labels), support.digit_network()
    settings = {"beta": 1e9, "rt_draws": 4, "loss_exponent": 1.0, "epsilon_ramp_steps": 5}
    model, means = cr.Certified(network, support.THREAT, **settings), []
    model.compile(keras.optimizers.SGD())
    for step in (9, 10):
        model.optimizer.iterations.assign(step)
        loss, margins = model.example_losses(batch, model.adversarial(batch, step))
        plain = cr.losses.cross_entropy(margins, labels).numpy()
        np.testing.assert_allclose(loss, plain if step == 9 else 1 - np.exp(-plain), atol=1e-5)
        means.append(plain.mean())
    assert means[1] > 1.05 * means[0]


def test_a_centred_network_trains_on_windows_that_its_layer_can_cut():
    images, labels = cr.data.open_source(cr.DataConfig("mnist_5k")).read("train", 0, 24)
    network, images = (
        cr.networks.centred_interval_cnn((28, 28, 1), 10, 0.0),
        np.float32(images / 255),
    )
    model = cr.Certified(network, cr.ThreatModel(0, 0, 0), beta=1e9, cell=0)
    low, high = model.adversarial(Batch(images, labels), 0)
    is_its_window = (
        np.abs(network.layers[1](images) - np.array([low, high])).max((0, 2, 3, 4)) < 1e-3
    )
    assert is_its_window.mean() > 0.9, "Only at a tie may it take the neighbouring window."
    margins = model.example_losses(Batch(images, labels), tf.stack([low, high]))[1].numpy()
    logits = network(images).numpy()
    expected = logits - logits[np.arange(24), labels, None]
    np.testing.assert_allclose(margins[is_its_window], expected[is_its_window], atol=0.02)


@pytest.mark.parametrize(
    ("shape", "budgets", "network"),
    [
        ((28, 28, 1), {}, "centred_interval_cnn"),
        ((28, 28, 3), {}, "interval_cnn"),
        ((28, 28, 1), {"fill": 0.5}, "interval_cnn"),
        ((28, 28, 1), {"max_translation": 0}, "interval_cnn"),
    ],
)
def test_only_shifted_grey_images_on_black_get_the_recipe_with_centring(shape, budgets, network):
    config = cr.TrainConfig(
        cr.DataConfig("unread.npz"), cr.ThreatModel(0.3, **budgets), "certified"
    )
    filled = recipes.fill_in(config, shape, 1000)
    assert (filled.network, filled.rt_draws) == (network, 6 if "centred" in network else None)


@pytest.mark.slow
def test_one_command_runs_both_stages_and_resumes_to_the_same_weights(tmp_path):
    settings = {"epochs": 3, "train_examples": 48, "batch_size": 16, "validation_examples": 0}
    config = cr.TrainConfig(cr.DataConfig("mnist_5k"), cr.ThreatModel(0.1), "certified", **settings)
    whole, plan = cr.train(config, tmp_path / "whole"), make_plan(config)
    run_plan(plan, plan.build_model(), tmp_path / "stopped", stop_epoch=1)
    support.assert_same_arrays(
        cr.train(config, tmp_path / "stopped").get_weights(), whole.get_weights()
    )
    assert keras_files.holds_only_stock_layers(tmp_path / "whole" / "model.keras")


@pytest.mark.slow
def test_it_trains_a_network_that_can_be_proved_where_natural_training_does_not(
    digits_npz, tmp_path
):
    proved = {}
    for defense in ("natural", "certified"):
        config = support.train_config(
            digits_npz, defense=defense, threat=NOISE, beta=6.0, epochs=25, learning_rate=0.02
        )
        cr.train(config, tmp_path / defense)
        proofs = cr.certify(tmp_path / defense, *support.digits(), threats=["linf"])
        proved[defense] = proofs.proved["linf"].mean()
    assert proved["certified"] >= proved["natural"] + 0.2


def test_interval_cnn_ignores_noise_on_black_and_white_and_trains_through_fit():
    keras.utils.set_random_seed(0)
    network = cr.networks.interval_cnn((14, 16, 3), 10, epsilon=0.2)
    rng = np.random.default_rng(0)
    images = np.float32(rng.random((8, 14, 16, 3)).round())
    noisy = np.clip(images + rng.uniform(-0.2, 0.2, images.shape), 0, 1)
    np.testing.assert_allclose(network(noisy), network(images), atol=1e-5)
    model = cr.Certified(network, cr.ThreatModel(0.2))
    model.compile(keras.optimizers.Adam())
    history = model.fit(images, np.arange(8), batch_size=4, epochs=20, verbose=0).history["loss"]
    assert model.epsilon_ramp_steps == 12
    assert history[-1] < history[6]


def test_a_network_without_rules_and_the_papers_recipe_are_refused(digits_npz, tmp_path):
    with pytest.raises(cr.UserError, match="tanh"):
        cr.Certified(tiny_networks.smooth(support.SHAPE, 10), NOISE)
    with pytest.raises(cr.UserError, match="no recipe"):
        cr.train(support.train_config(digits_npz, defense="certified", recipe="paper"), tmp_path)


@pytest.mark.slow
def test_beta_is_tuned_as_for_the_other_defences(digits_npz, tmp_path):
    mild = {"threat": cr.ThreatModel(0.002, 2, 0), "epochs": 6, "batch_size": 20}
    config = support.train_config(digits_npz, defense="certified", network=None, **mild)
    search = cr.TuneConfig("grid", 1, "rt", 1, 1, num_examples=20, effort=0.01)
    winner = cr.tune(config, search, tmp_path)
    assert winner.results.training["network"] == "interval_cnn"
    assert winner.results.accuracy["clean"] > 0.3
    assert cr.verify(tmp_path / "best" / "results")
