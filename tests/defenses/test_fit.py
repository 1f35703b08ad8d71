import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support, tiny_networks
from tests.support import SHAPE, THREAT
from tf_crobust import defenses
from tf_crobust.defenses.search import Batch
from tf_crobust.runtime import compat


def compiled(kind=cr.TradesAll, network=None, **options):
    keras.utils.set_random_seed(0)
    network = network or tiny_networks.with_dropout_and_batch_norm(SHAPE, 10)
    model = kind(network, THREAT, beta=1.0, pgd_steps=2)
    model.compile(keras.optimizers.Adam(0.02), **options)
    return model


@pytest.mark.parametrize("kind", defenses.BY_NAME.values())
def test_fit_learns_with_a_last_batch_of_one(kind):
    history = compiled(kind).fit(
        *support.digits("train", 401),
        batch_size=40,
        epochs=15 if kind is cr.Certified else 3,  # Its bounds must tighten slowly.
        validation_data=support.digits(),
        verbose=0,
    )
    clean, robust = (history.history[f"val_{n}accuracy"][-1] for n in ("", "weak_attack_"))
    assert clean > 0.6
    assert 0 < robust <= clean


def test_data_sets_one_hot_labels_and_callbacks(tmp_path):
    images, labels = support.digits("train", 100)
    batches = tf.data.Dataset.from_tensor_slices((images / 255, np.eye(10)[labels])).batch(32)
    model = compiled()
    callbacks = [
        keras.callbacks.EarlyStopping("val_weak_attack_accuracy", min_delta=1),
        keras.callbacks.ModelCheckpoint(str(tmp_path / "whole.keras")),
        best := keras.callbacks.ModelCheckpoint(
            str(tmp_path / "best.keras"), "val_accuracy", save_best_only=True
        ),
    ]
    history = model.fit(batches, epochs=9, validation_data=batches, callbacks=callbacks, verbose=0)
    assert len(history.epoch) == 2
    restored = keras.models.load_model(tmp_path / "whole.keras")
    assert restored.threat == THREAT
    np.testing.assert_allclose(restored(images), model(images), atol=1e-6)
    assert best.best == max(history.history["val_accuracy"])
    assert not any("robust" in name for name in history.history)
    for each in (model, restored):
        each.fit(batches, verbose=0)
    support.assert_same_arrays(restored.network.get_weights(), model.network.get_weights(), 1e-5)


def test_metrics_see_the_scores_that_the_network_gives():
    network, (images, labels) = (
        support.digit_network(after=[keras.layers.Softmax()]),
        support.digits(),
    )
    metrics = ["accuracy", keras.metrics.SparseCategoricalCrossentropy("entropy")]
    logs = compiled(network=network, metrics=metrics).evaluate(images, labels, return_dict=True)
    expected = -np.log(network(images / 255).numpy()[range(40), labels]).mean()
    assert logs["entropy"] == pytest.approx(expected, rel=1e-3)


def test_wrong_pixels_in_a_later_batch_or_in_validation_get_a_sentence():
    images, labels = support.digits("train", 300)
    good, bad = (
        tf.data.Dataset.from_tensor_slices((np.float32(images / white), labels)).batch(100)
        for white in (255, 1)
    )
    for data in ({"x": good.concatenate(bad)}, {"x": good, "validation_data": bad}):
        with pytest.raises(cr.UserError, match=r"^Pixels must be[^\n]*$"):
            compiled(cr.Natural).fit(**data, verbose=0)


@pytest.mark.slow
def test_fit_compiles_under_xla():
    history = compiled(jit_compile=True).fit(
        *support.digits("train", 80), batch_size=40, epochs=3, verbose=0
    )
    assert history.history["loss"][-1] < history.history["loss"][0]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_trains_and_finds_noise(precision):
    network = compat.with_precision(support.digit_network(), precision)
    model, (images, labels) = compiled(cr.TradesLinf, network), support.digits()
    batch = Batch(tf.constant(images / 255, tf.float32), tf.constant(labels))
    noise = np.abs(model.adversarial(batch, 0) - batch.images).max(axis=(1, 2, 3))
    np.testing.assert_allclose(noise, THREAT.epsilon, atol=1e-6)
    assert hasattr(model.optimizer, "inner_optimizer") == (precision == "float16")
    losses = model.fit(images, labels, batch_size=40, epochs=12, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_the_search_leaves_batch_norm_alone():
    model, (images, labels) = compiled(), support.digits()
    before = model.network.get_weights()
    model.adversarial(Batch(tf.constant(images / 255, tf.float32), tf.constant(labels)), 0)
    support.assert_same_arrays(model.network.get_weights(), before)


def test_mistakes_are_named():
    with pytest.raises(cr.UserError, match="own loss"):
        compiled(loss="mse")
    images, labels = support.digits()
    with pytest.raises(cr.UserError, match="Pixels must be"):
        compiled(cr.Natural).fit(np.float32(images), labels, verbose=0)
    with pytest.raises(cr.UserError, match="labels go up to 10"):
        compiled(cr.Natural).fit(images, labels + 1, verbose=0)


_STRANGER = """
import sys, keras, numpy as np, tensorflow as tf
served = tf.saved_model.load(sys.argv[1] + "/saved_model")
network = keras.models.load_model(sys.argv[1] + "/model.keras")
for count in (1, 5):
    images = tf.random.uniform([count, 14, 14, 1])
    with tf.GradientTape() as tape:
        tape.watch(images)
        [logits] = served.signatures["serving_default"](images).values()
    assert logits.dtype == tf.float32 and np.any(tape.gradient(logits, images))
    np.testing.assert_allclose(logits, network(images, training=False), atol=1e-4)
assert "tf_crobust" not in sys.modules
"""


@pytest.mark.slow
def test_a_bfloat16_run_exports_float32_models_that_need_no_package(digits_npz, tmp_path):
    cr.train(support.train_config(digits_npz, precision="bfloat16", epochs=1), tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", _STRANGER, tmp_path], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def test_export_remembers_the_threat_and_spares_other_files(tmp_path):
    model = compiled(network=support.digit_network())
    model.export(tmp_path / "model")
    assert cr.evaluate(tmp_path / "model", *support.digits(), attacks=["rt"]).threat == THREAT
    with pytest.raises(cr.UserError, match="other than a SavedModel"):
        model.export(tmp_path)


@pytest.mark.skipif(not compat.KERAS_3, reason="Keras 2 keeps one iterator for all epochs")
def test_fit_on_arrays_runs_without_the_autotuner_and_leaves_keras_as_it_was(monkeypatch):
    tuned, iterate = [], tf.data.Dataset.__iter__

    def noted(dataset):
        tuned.append(dataset.options().autotune.enabled)
        return iterate(dataset)

    monkeypatch.setattr(tf.data.Dataset, "__iter__", noted)
    model = compiled(cr.Natural)
    model.fit(*support.digits(), verbose=0)
    model.evaluate(*support.digits(), verbose=0)
    assert list(dict.fromkeys(tuned)) == [False, None]
