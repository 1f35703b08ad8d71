"""One classifier in many wrappings must get one verdict."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tests.support import SHAPE, digit_logits, digit_network, evaluate
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.loading import load


@functools.cache
def expected():
    return evaluate().verdicts["pgd"]


def saved(path, function, shape=(None, *SHAPE), dtype=tf.float32, names=("serving_default",)):
    module = tf.Module()
    module.one = tf.Variable(1.0)
    traced = tf.function(lambda x: function(module.one * tf.cast(x, tf.float32)), autograph=False)
    concrete = traced.get_concrete_function(tf.TensorSpec(shape, dtype))
    tf.saved_model.save(module, str(path), dict.fromkeys(names, concrete))
    return path


def two_heads(images):
    return {"scores": digit_logits(images), "features": tf.reshape(images, [-1, 196])}


def assert_same_verdicts(found):
    np.testing.assert_array_equal(found.verdicts["pgd"], expected())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "export", "options"),
    [
        (digit_logits, {"shape": (7, *SHAPE)}, {}),
        (digit_logits, {"shape": (None, 196)}, {}),
        (digit_logits, {"shape": (None, 14, 14)}, {}),
        (digit_logits, {"shape": (None, 1, 14, 14)}, {}),
        (digit_logits, {"names": ("a", "b")}, {"signature": "b"}),
        (two_heads, {}, {"output_key": "scores"}),
        (
            lambda x: {"p": tf.nn.softmax(digit_logits(x)), "id": tf.argmax(digit_logits(x), 1)},
            {},
            {},
        ),
        (lambda x: tf.math.log(tf.nn.softmax(digit_logits(x))), {}, {}),
        (lambda x: digit_logits(x / 255), {}, {"input_range": 255}),
        (lambda x: digit_logits(x * 0.3 + 0.1), {}, {"input_mean": [0.1], "input_std": 0.3}),
    ],
)
def test_other_peoples_saved_models(function, export, options, tmp_path):
    assert_same_verdicts(evaluate(saved(tmp_path, function, **export), **options))


def test_a_model_of_uint8_is_attacked_through_its_rounding(tmp_path):
    found = evaluate(saved(tmp_path, lambda x: digit_logits(x / 255), dtype=tf.uint8))
    assert found.settings["input_range"] == 255
    assert abs(found.accuracy["pgd"] - expected().mean()) <= 0.025


def test_keras_files_with_a_softmax_and_their_own_rescaling(tmp_path):
    network = digit_network([keras.layers.Rescaling(1 / 255)], [keras.layers.Softmax()])
    network.save(tmp_path / "theirs.keras")
    found = evaluate(tmp_path / "theirs.keras")
    assert_same_verdicts(found)
    assert any("probabilities" in sentence for sentence in found.warnings)


def test_a_mixed_precision_network_is_judged_in_float32():
    from tf_crobust.runtime.compat import with_precision

    network = with_precision(digit_network(), "bfloat16")
    found = evaluate(network)
    assert_same_verdicts(found)
    assert not found.noticed
    assert network.layers[1].compute_dtype == "bfloat16"


def test_a_function_that_cannot_be_traced_still_gives_gradients():
    def eager_only(images):
        assert images.numpy().max() <= 1
        return digit_logits(images)

    assert_same_verdicts(evaluate(eager_only))


@pytest.mark.parametrize("head", [tf.identity, tf.sigmoid, lambda z: tf.sigmoid(z[:, 0])])
def test_one_output_is_two_classes(head):
    images, labels = support.digits()

    def is_seven(batch):
        return 30 * (digit_logits(batch)[:, 7:8] - 2)

    verdicts = [
        cr.evaluate(model, images, labels == 7, cr.ThreatModel(0.1), ["pgd"]).verdicts["pgd"]
        for model in (lambda x: head(is_seven(x)), lambda x: tf.pad(is_seven(x), [[0, 0], [1, 0]]))
    ]
    assert 0 < verdicts[0].sum() < 40
    np.testing.assert_array_equal(*verdicts)


def batch_normalised(images):
    return digit_logits(images - tf.reduce_mean(images, axis=0))


@pytest.mark.parametrize(
    ("function", "export", "message"),
    [
        (two_heads, {}, "features, scores: name the class scores with --output_key"),
        (digit_logits, {"names": ("a", "b")}, "--signature; it has a, b"),
        (lambda x: digit_logits(x / 255), {}, "--input_range=255"),
        (lambda x: tf.zeros([1, 10]) + x[:, 0, 0], {"shape": (None, 9, 9, 1)}, "--image_size"),
        (lambda x: digit_logits(x)[:, :5], {}, "labels go up to 9"),
        (lambda x: tf.argmax(digit_logits(x), 1), {}, "float score per class"),
        (batch_normalised, {}, "training=False"),
    ],
)
def test_what_is_ambiguous_names_the_flag(function, export, message, tmp_path):
    with pytest.raises(cr.UserError, match=message):
        evaluate(saved(tmp_path, function, **export))


def test_what_is_no_model_is_refused(tmp_path):
    (tmp_path / "fake.keras").write_text("text")
    for name, message in [
        ("gone", "no model at"),
        ("", "not a SavedModel"),
        ("fake.keras", "not a .keras"),
    ]:
        with pytest.raises(cr.UserError, match=message):
            evaluate(tmp_path / name)


@pytest.mark.parametrize("seed", range(4))
def test_a_model_that_draws_a_branch_in_python_is_known_to_be_randomised(seed):
    rng = np.random.default_rng(seed)

    def model(images):
        return support.digit_logits(np.asarray(images)) * (1 + (rng.random() < 0.3))

    assert Classifier(load(model), cr.ModelConfig(), *support.digits()).randomised


def test_an_hdf5_file_under_the_name_of_an_archive_is_evaluated(tmp_path):
    support.digit_network().save(tmp_path / "old.h5")
    path = (tmp_path / "old.h5").rename(tmp_path / "old.keras")
    assert support.evaluate(path, ["none"]).accuracy == support.evaluate(attacks=["none"]).accuracy
