"""A folder's figures are never handed back for another model."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tests.support import digit_logits, digit_network, evaluate
from tf_crobust.store import saving


def test_the_same_weights_in_another_architecture_are_another_model(tmp_path, caplog):
    first = evaluate(digit_network(), output_dir=tmp_path)
    with caplog.at_level("INFO", "tf_crobust"):
        assert evaluate(digit_network(), output_dir=tmp_path).seconds == first.seconds
    assert "already finished" in caplog.text
    other = digit_network([keras.layers.ReLU(max_value=0.9)])
    with pytest.raises(cr.UserError, match="another model"):
        evaluate(other, output_dir=tmp_path)
    with pytest.raises(cr.UserError, match="not the model that was evaluated"):
        cr.verify(tmp_path, other, *support.digits())


@pytest.mark.parametrize(
    "noise",
    [
        lambda images, size: tf.random.normal(tf.shape(images), stddev=size),
        lambda images, size: np.random.normal(0, size, images.shape).astype(np.float32),
    ],
)
def test_randomised_functions_are_not_taken_for_one_another(noise, tmp_path):
    def run(size):
        options = {"pgd_steps": 1, "eot_samples": 1, "output_dir": tmp_path}
        return evaluate(lambda images: digit_logits(images + noise(images, size)), **options)

    run(0.01)
    with pytest.raises(cr.UserError, match="holds the evaluation of"):
        run(0.3)


def test_functions_that_agree_on_clean_images_alone_are_told_apart(tmp_path):
    def plain(images):
        return digit_logits(np.asarray(images))

    def purified(images):
        clean = np.float32(support.digits()[0] / 255)
        distances = np.abs(np.asarray(images)[:, None] - clean).sum(axis=(2, 3, 4))
        return digit_logits(clean[distances.argmin(axis=1)])

    options = {"threat": cr.ThreatModel(0.3), "attacks": ["square"], "output_dir": tmp_path}
    first = evaluate(purified, **options)
    assert evaluate(purified, **options).accuracy == first.accuracy
    with pytest.raises(cr.UserError, match="other verdicts"):
        evaluate(plain, **options)


def as_a_run(network, folder):
    saving.export_saved_model(
        network, folder / "saved_model", support.SHAPE, {"format": 1, "settings": {}}
    )
    network.save(folder / "model.keras")
    return folder


@pytest.mark.parametrize("named", ["", "saved_model"])
def test_verify_knows_a_run_until_its_keras_file_is_replaced(named, tmp_path):
    run = as_a_run(digit_network(), tmp_path)
    found = evaluate(run / named)
    checked = cr.verify(found, None, *support.digits())
    assert checked
    assert "very model" not in " ".join(checked.unchecked)
    other = digit_network()
    other.set_weights([2 * weight for weight in other.get_weights()])
    other.save(run / "model.keras")
    with pytest.raises(cr.UserError, match="was replaced"):
        cr.verify(found, None, *support.digits())
    np.testing.assert_allclose(
        evaluate(run).details["clean_margin"], found.details["clean_margin"], atol=1e-5
    )


@pytest.mark.parametrize("opened", ["saved_model", "model.keras"])
def test_work_that_knows_a_run_by_either_file_is_kept(opened, tmp_path, caplog):
    run = as_a_run(digit_network(), tmp_path)
    evaluate(run / opened, output_dir=tmp_path / "results")
    with caplog.at_level("INFO", "tf_crobust"):
        evaluate(run, output_dir=tmp_path / "results")
    assert "already finished" in caplog.text
    with (
        mock.patch.object(cr.Results, "save", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        evaluate(run / opened, output_dir=tmp_path / "stopped")
    with caplog.at_level("INFO", "tf_crobust"):
        evaluate(run, output_dir=tmp_path / "stopped")
    assert "afresh" not in caplog.text
    assert cr.verify(tmp_path / "stopped", None, *support.digits())


def test_a_run_with_a_lambda_is_proved_through_its_saved_model(tmp_path):
    run = as_a_run(digit_network([keras.layers.Lambda(lambda images: images * 1.0)]), tmp_path)
    proved = [
        cr.certify(model, *support.digits(count=8), cr.ThreatModel(0.02), ["linf"]).proved["linf"]
        for model in (run, digit_network())
    ]
    assert proved[0].any()
    np.testing.assert_array_equal(*proved)
