"""Any Keras classifier can be hardened, and comes back with its own inputs and outputs."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import special

import tf_crobust as cr
from tests import support
from tests.processes import Verb
from tests.support import SHAPE, THREAT, digit_logits, digit_network
from tf_crobust.defenses.search import Batch
from tf_crobust.runtime import compat


def team_model():
    """It takes 0 to 255, augments its images, has a frozen backbone, and ends in a softmax."""
    body = [layers.Flatten(), layers.Dense(24, "relu"), layers.BatchNormalization(epsilon=1e-9)]
    backbone = keras.Sequential([keras.Input(SHAPE), *body])
    pixels = keras.Input(SHAPE)
    values = layers.Rescaling(1 / 255)(layers.RandomFlip()(pixels))
    model = keras.Model(pixels, layers.Dense(10, "softmax")(backbone(values)))
    backbone.layers[1].set_weights(support.digit_weights()[:2])
    model.layers[-1].set_weights(support.digit_weights()[2:])
    backbone.trainable = False
    return model


def rebuilt(*before, shape=SHAPE, outputs=lambda logits: logits):
    pixels = values = keras.Input(shape)
    for layer in before:
        values = layer(values)
    return keras.Model(pixels, outputs(digit_network()(values)))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (team_model, {}),
        (lambda: digit_network(after=[keras.Sequential([layers.Softmax()])]), {}),
        (
            lambda: digit_network([layers.Rescaling(0.3, 0.1)]),
            {"input_mean": 0.1, "input_std": 0.3},
        ),
        (lambda: rebuilt(layers.Reshape(SHAPE), shape=(196,)), {}),
        (lambda: rebuilt(layers.Permute((2, 3, 1)), shape=(1, 14, 14)), {}),
        (lambda: rebuilt(outputs=lambda z: {"logits": z, "other": layers.ReLU()(z)}), {}),
    ],
)
def test_a_defence_sees_the_logits_in_training_too(make, options):
    network, images = make(), np.float32(support.digits()[0] / 255)
    model = cr.TradesAll(network, THREAT, **options)
    np.testing.assert_allclose(model(images, training=True), digit_logits(images), atol=1e-3)
    assert model.drop_in() is network


@pytest.mark.parametrize("kind", [cr.TradesLinf, cr.Certified])
def test_a_saturated_sigmoid_still_learns(kind):
    network = keras.Sequential([keras.Input(SHAPE), layers.Flatten(), layers.Dense(1, "sigmoid")])
    network.set_weights([np.zeros((196, 1)), np.array([40.0])])
    model = kind(network, THREAT)
    model.compile("sgd")
    batch = Batch(tf.zeros([4, *SHAPE]), tf.zeros([4], tf.int32))
    gradients, figures = model.gradients(batch, tf.constant(0), tf.constant(4.0))
    np.testing.assert_allclose([gradients[1][0], figures["loss"][0]], [1, 40], rtol=1e-4)


def test_a_keras_application_is_trained_in_place_and_reloads(tmp_path):
    backbone = keras.applications.MobileNet((32, 32, 3), 0.25, include_top=False, weights=None)
    backbone = keras.Model(backbone.inputs[0], backbone.get_layer("conv_pw_1_relu").output)
    backbone.trainable = False
    head = [layers.GlobalAveragePooling2D(), layers.Dense(1, "sigmoid")]
    network = keras.Sequential([keras.Input((32, 32, 3)), backbone, *head])
    options = {"input_range": 255, "input_mean": 127.5, "input_std": 127.5, "channel_order": "bgr"}
    model, before = cr.TradesLinf(network, THREAT, pgd_steps=1, **options), network.get_weights()
    model.compile()
    images = np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8)
    model.fit(images, np.arange(8) % 4 // 3, verbose=0)
    support.assert_same_arrays(network.get_weights()[:-2], before[:-2])
    assert network.get_weights()[-1] != before[-1]
    model.save(tmp_path / "whole.keras")
    restored = keras.models.load_model(tmp_path / "whole.keras")
    expected = special.softmax(model(images), axis=1)[:, 1:]
    np.testing.assert_allclose(
        restored.drop_in()(images[..., ::-1] / 127.5 - 1), expected, atol=1e-5
    )


_STRANGER = """
import sys, keras, numpy as np
model = keras.models.load_model(sys.argv[1])
scores = model.predict(np.load(sys.argv[2])["x_test"].astype("float32"))
np.save(sys.argv[3], scores)
assert "tf_crobust" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.skipif(not compat.KERAS_3, reason="It takes as long again, and shows nothing new")
def test_a_run_ends_with_a_drop_in_and_with_before_and_after(digits_npz, tmp_path):
    team_model().save(original := tmp_path / "team.keras")
    flags = [f"--init_from={original}", f"--dataset={digits_npz}", f"--output_dir={tmp_path}/run"]
    flags += ["--epsilon=0.04", "--max_rotation=0", "--max_translation=0", "--epochs=2"]
    code, printed = Verb("train", *flags, "--dry_run").finish()
    assert (code, "GB" in printed, (tmp_path / "run").exists()) == (0, True, False), printed
    idle = "--learning_rate=1e-9", f"--output_dir={tmp_path}/idle"
    code, printed = Verb("train", *flags, *idle).finish()
    assert (code, "no better model" in printed) == (3, True), printed
    code, printed = Verb("train", *flags, "--compare_examples=8", "--max_clean_drop=1").finish()
    assert code == 0, printed
    assert all(
        words in printed for words in ("Defence joint", "From before to after", "drop_in.keras")
    )
    arguments = [tmp_path / "run/drop_in.keras", digits_npz, tmp_path / "scores.npy"]
    subprocess.run([sys.executable, "-c", _STRANGER, *arguments], cwd=tmp_path, check=True)
    served = tf.saved_model.load(str(tmp_path / "run/saved_model"))
    logits = served.serve(np.float32(support.digits()[0] / 255))
    np.testing.assert_allclose(np.load(arguments[2]), special.softmax(logits, axis=1), atol=1e-4)
    assert not np.allclose(logits, digit_logits(support.digits()[0] / 255), atol=1e-3)
    assert cr.verify(tmp_path / "run/comparison/after")
