"""What hardening hands back is what it measured, and is of the model that was given."""

import dataclasses
import sys

import keras
import numpy as np
import pytest
from keras import layers

import tf_crobust as cr
from tests import support
from tests.support import SHAPE, digit_network
from tf_crobust.runtime import compat
from tf_crobust.training.plan import make_plan
from tf_crobust.workflows.before_and_after import before_and_after

pytestmark = pytest.mark.skipif(not compat.KERAS_3, reason="They show nothing new under Keras 2")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with support.unoptimised():
        yield


def hardening(dataset, start="team.keras", **changes):
    settings = {"defense": "linf", "network": None, "init_from": start, "epochs": 1}
    settings |= {"threat": cr.ThreatModel(0.04, 0, 0), "learning_rate": 1e-6, "max_clean_drop": 1}
    return support.train_config(dataset, **settings | changes)


def accuracy_of(network, scale=1 / 255, offset=0):
    images, labels = support.digits()
    scores = np.asarray(network(np.float32(images * scale + offset)))
    is_top = scores == scores.max(axis=1, keepdims=True)
    return np.mean(is_top[np.arange(len(labels)), labels] & (is_top.sum(axis=1) == 1))


def test_after_is_measured_on_the_drop_in_whose_sigmoids_tie(digits_npz):
    digit_network(after=[layers.Rescaling(4.0, 8.0), layers.Activation("sigmoid")]).save(
        "team.keras"
    )
    cr.train(config := hardening(digits_npz, input_range=1, threat=cr.ThreatModel(0, 0, 0)), "run")
    before_and_after(config, "run", 40)
    truth = accuracy_of(keras.models.load_model("run/drop_in.keras"))
    assert cr.Results.load("run/comparison/after").accuracy["clean"] == truth < 0.7


def test_repeated_input_flags_scale_once_and_other_ones_are_refused(digits_npz):
    digit_network([layers.Rescaling(0.3, 0.1)]).save("team.keras")
    flags, truth = {"input_mean": 0.1, "input_std": 0.3}, accuracy_of(digit_network())
    cr.train(hardening(digits_npz, **flags | {"input_mean": np.float32(0.1)}), "first")
    assert accuracy_of(cr.train(hardening(digits_npz, "first", **flags), "second")) == truth
    drop_in = keras.models.load_model("second/drop_in.keras")
    assert accuracy_of(drop_in, 1 / 255 / 0.3, -1 / 3) == truth
    assert support.evaluate("second", ["none"], **flags).accuracy["clean"] == truth
    with pytest.raises(cr.UserError, match="scales them itself"):
        cr.train(hardening(digits_npz, "second", input_range=255), "third")


def test_a_replaced_file_is_another_run_and_a_run_without_checkpoints_exports(digits_npz, tmp_path):
    (network := digit_network()).save("team.keras")
    cr.train(hardening(digits_npz), "run")
    network.set_weights([2 * weights for weights in network.get_weights()])
    network.save("team.keras")
    with pytest.raises(cr.UserError, match="another run: its starting_weights"):
        cr.train(hardening(digits_npz), "run")
    (tmp_path / "run/checkpoints").rename(tmp_path / "elsewhere")
    assert cr.export_run("run", "exported") == 10
    assert support.evaluate("exported", ["none"]).accuracy["clean"] == accuracy_of(digit_network())


def with_lambda():
    return digit_network([layers.Lambda(lambda pixels: pixels / 255, SHAPE)])


def test_a_model_with_a_lambda_is_hardened_as_a_function(digits_npz):
    with_lambda().save("team.keras")
    with pytest.raises(cr.UserError, match="module:function"):
        cr.train(hardening(digits_npz), "refused")
    name = f"{sys.modules[__name__].__name__}:with_lambda"
    cr.train(config := hardening(digits_npz, name, threat=cr.ThreatModel(0, 0, 0)), "run")
    before_and_after(config, "run", 40)
    truth = accuracy_of(keras.models.load_model("run/drop_in.keras", safe_mode=False), 1)
    assert cr.Results.load("run/comparison/after").accuracy["clean"] == truth > 0.8


def test_other_outputs_stay_as_they_were_or_there_is_no_drop_in(digits_npz, tmp_path, monkeypatch):
    keras.utils.set_random_seed(0)
    network = digit_network()
    logits, hidden = network.layers[-1].output, network.layers[-2].output
    outputs = {"logits": logits, "sure": layers.Softmax()(logits), "box": layers.Dense(4)(hidden)}
    (original := keras.Model(network.inputs[0], outputs)).save("team.keras")
    config = hardening(digits_npz, epochs=8, learning_rate=0.01, beta=6.0, input_range=1)
    cr.train(config, "run")
    images = np.float32(support.digits()[0] / 255)
    old, new = original(images), keras.models.load_model("run/drop_in.keras")(images)
    assert np.std(new["box"] - old["box"]) < 0.1 * np.std(old["box"], axis=0).mean()
    assert np.std(new["logits"] - old["logits"]) > 0.1 * np.std(old["logits"])
    monkeypatch.setattr("tf_crobust.defenses.other_outputs._WEIGHT", 0.0)
    with pytest.raises(cr.NoGainError, match="box has moved"):
        cr.train(config, "unheld")
    assert not (tmp_path / "unheld/drop_in.keras").exists()
    with pytest.raises(cr.NoGainError, match="box has moved"):
        cr.export_run("unheld", "exported")
    assert not (tmp_path / "exported").exists()


@pytest.mark.parametrize("absent", [3, 9])
def test_data_that_lacks_a_class_of_the_model_is_refused(absent, caplog):
    digit_network().save("team.keras")
    images, labels = support.digits("train", 200)
    np.savez("some.npz", x_train=images[labels != absent], y_train=labels[labels != absent])
    config = hardening("some.npz", max_clean_drop=None, input_range=1)
    with pytest.raises(cr.UserError, match=rf"lack 1 of the model's 10 classes \({absent}\)"):
        cr.train(config, "run")
    make_plan(dataclasses.replace(config, forget_absent_classes=True)).refuse_unfit()
    assert "forget" not in caplog.text
    make_plan(dataclasses.replace(config, max_clean_drop=1)).refuse_unfit()
    assert "which it would forget" in caplog.text
