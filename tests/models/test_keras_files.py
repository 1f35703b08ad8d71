"""Keras files as older versions, callbacks and other back ends leave them."""

import json

import h5py
import keras
import numpy as np
import pytest

import tf_crobust as cr
from tests import support
from tests.support import digit_logits, digit_network, evaluate


def assert_is_the_digit_network(found):
    images, labels = support.digits()
    margins = cr.losses.margin(digit_logits(np.float32(images / 255)), labels)
    np.testing.assert_allclose(found.details["clean_margin"], margins, atol=1e-4)


@pytest.mark.parametrize("is_bare_list", [True, False])
def test_a_sequential_file_as_keras_2_2_wrote_it(is_bare_list, tmp_path):
    network = digit_network()
    network.save(tmp_path / "old.h5")
    scaling = {"scale": 1.0, "mode": "fan_avg", "distribution": "uniform", "dtype": "float32"}
    start = {"kernel_initializer": {"class_name": "VarianceScaling", "config": scaling}}
    settings = [
        {"batch_input_shape": [None, 14, 14, 1], "dtype": "float32"},
        {"units": 24, "activation": "relu", **start},
        {"units": 10, "activation": "linear", **start},
    ]
    layers = [
        {"class_name": type(layer).__name__, "config": {"name": layer.name, **own}}
        for layer, own in zip(network.layers, settings, strict=True)
    ]
    layout = layers if is_bare_list else {"name": "sequential_1", "layers": layers}
    with h5py.File(tmp_path / "old.h5", "r+") as file:
        file.attrs["keras_version"] = "2.2.4"
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": layout})
    before = (tmp_path / "old.h5").read_bytes()
    assert_is_the_digit_network(evaluate(tmp_path / "old.h5", ["none"]))
    assert (tmp_path / "old.h5").read_bytes() == before


class Unregistered(cr.TradesRT):
    pass


@pytest.mark.parametrize("kind", [cr.Natural, Unregistered])
def test_a_defence_that_model_checkpoint_saved(kind, tmp_path):
    model, path = kind(digit_network(), support.THREAT), str(tmp_path / "best.keras")
    model.compile(keras.optimizers.SGD(0.0))
    saving = keras.callbacks.ModelCheckpoint(path)
    model.fit(*support.digits("train", 32), callbacks=[saving], verbose=0)
    found = cr.evaluate(path, *support.digits(), attacks=["none"])
    assert found.threat == support.THREAT
    assert_is_the_digit_network(found)


def test_another_back_end_is_named(monkeypatch):
    network = digit_network()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(cr.UserError, match="KERAS_BACKEND=tensorflow"):
        evaluate(network)


def test_a_full_tmpdir_gets_a_sentence(tmp_path, monkeypatch):
    digit_network().save(tmp_path / "digits.keras")

    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tempfile.mkdtemp", full)
    with pytest.raises(cr.UserError, match="set TMPDIR"):
        evaluate(tmp_path / "digits.keras")
