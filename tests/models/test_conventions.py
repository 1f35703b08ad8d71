"""Models that were trained on other conventions than ours: stop, name the flag, then be right."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tf_crobust as cr
from tests import support
from tests.support import THREAT, digit_logits, digit_network, evaluate
from tf_crobust.defenses.inputs import with_arrays_as_datasets
from tf_crobust.runtime import compat

PGD = cr.AttackConfig(["pgd"], pgd_steps=1)


def trained_cnn(mean, std):
    keras.utils.set_random_seed(0)
    images, labels = support.digits("train", 4000)
    layers = [keras.layers.Conv2D(8, 3, 2, activation="relu"), keras.layers.Flatten()]
    layers += [keras.layers.Dense(48, "relu"), keras.layers.Dense(10)]
    network = keras.Sequential([keras.Input(support.SHAPE), *layers])
    network.compile(keras.optimizers.Adam(3e-3), keras.losses.SparseCategoricalCrossentropy(True))
    examples = {"x": (images / 255 - mean) / std, "y": labels, "batch_size": 50}
    network.fit(**with_arrays_as_datasets(examples), epochs=12, verbose=0)
    return network


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mean", "std", "flags", "options"),
    [
        (0, 1 / 255, "--input_range=255 ", {"input_range": 255}),
        (
            0.1307,
            0.3081,
            r"--input_mean=0.13\d* --input_std=0.(3081|2\d+) ",
            {"input_mean": 0.1307, "input_std": 0.3081},
        ),
        (0.5, 0.5, "--input_mean=0.5 --input_std=0.5 ", {"input_mean": 0.5, "input_std": 0.5}),
        (0, 1, None, {}),
    ],
)
def test_a_cnn_trained_on_another_scale(mean, std, flags, options):
    network, examples = trained_cnn(mean, std), support.digits("test", 200)
    run = functools.partial(cr.evaluate, network, *examples, THREAT, ["pgd"], pgd_steps=1)
    if flags:
        with pytest.raises(cr.UserError, match=f"better with {flags}"):
            run()
        assert run(input_range=1).settings["input_range"] == 1
    right = np.argmax(network((examples[0] / 255 - mean) / std), axis=1) == examples[1]
    assert run(**options).accuracy["clean"] == right.mean()


def test_a_model_of_modest_confidence_is_not_told_to_enlarge_its_pixels():
    images, labels = support.digits("test", 200)
    images, labels = images[labels < 2], labels[labels < 2]
    flat = images.reshape(len(images), -1) / 255
    kernel = np.float32(flat[labels == 1].mean(0) - flat[labels == 0].mean(0))[:, None] / 8
    bias = -np.median(flat @ kernel).astype(np.float32)

    def linear(batch):
        return tf.reshape(batch, [-1, 196]) @ kernel + bias

    found = cr.evaluate(linear, images, labels, THREAT, ["none"])
    assert found.accuracy["clean"] == np.mean(((flat @ kernel)[:, 0] + bias > 0) == labels) > 0.9


def test_a_flat_input_that_takes_one_channel_after_another():
    grey, labels = support.digits()
    images = np.concatenate([grey, grey // 2, np.roll(grey, 1, axis=0)], axis=3)
    first = keras.Sequential([keras.Input([588]), keras.layers.Reshape([3, 196])])
    network = keras.Model(first.inputs[0], digit_network(shape=[196])(first.outputs[0][:, 0]))
    run = functools.partial(cr.evaluate, network, images, labels, THREAT, ["none"])
    with pytest.raises(cr.UserError, match="better with --channels_first"):
        run()
    assert run(channels_first=True).accuracy == evaluate(attacks=["none"]).accuracy


def test_a_model_that_takes_bgr():
    grey, labels = support.digits()
    images = np.concatenate([np.roll(grey, 1, axis=0), grey // 2, grey], axis=3)
    run = functools.partial(
        cr.evaluate, lambda bgr: digit_logits(bgr[..., 0]), images, labels, THREAT, ["pgd"]
    )
    with pytest.raises(cr.UserError, match=r"with --channel_order=bgr \("):
        run()
    np.testing.assert_array_equal(
        run(channel_order="bgr").verdicts["pgd"], evaluate().verdicts["pgd"]
    )


def test_a_background_class_at_zero():
    def with_background(images):
        return tf.nn.softmax(tf.pad(digit_logits(images), [[0, 0], [1, 0]], constant_values=-99))

    with pytest.raises(cr.UserError, match="--background_class"):
        evaluate(with_background)
    found = evaluate(with_background, background_class=True)
    np.testing.assert_array_equal(found.verdicts["pgd"], evaluate().verdicts["pgd"])


def test_numbered_folders_that_keras_sorted_as_text(tmp_path):
    images, labels = support.digits()
    for place, (image, label) in enumerate(
        zip([*images, 0 * images[0]], [*labels, 10], strict=True)
    ):
        (tmp_path / "data" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(tmp_path / "data" / str(label) / f"{place}.png")
    keras_order = keras.utils.image_dataset_from_directory(tmp_path / "data").class_names

    def model(batch):
        logits = tf.pad(digit_logits(batch), [[0, 0], [0, 1]], constant_values=-99)
        return tf.gather(logits, [int(name) for name in keras_order], axis=1)

    data = {"dataset": str(tmp_path / "data")}
    run = functools.partial(cr.evaluate_dataset, model, data, {"epsilon": 0.1}, PGD)
    with pytest.raises(cr.UserError, match="--class_order=text"):
        run()
    right = np.sum(digit_logits(images / 255).argmax(axis=1) == labels) / 41
    assert run(class_order="text", output_dir=tmp_path / "out").accuracy["clean"] == right
    assert cr.verify(tmp_path / "out", model)
    (tmp_path / "names.txt").write_bytes("\r\n".join([*keras_order, ""]).encode("utf-8-sig"))
    assert run(class_names=[str(tmp_path / "names.txt")]).accuracy["clean"] == right
    assert run(class_order="numeric").accuracy["clean"] < 0.3


def normalised(images):
    return digit_logits(images * 0.05 + 0.5)


@pytest.mark.parametrize("surrogate", [normalised, digit_logits])
def test_a_surrogate_takes_the_input_flags_if_they_suit_it_and_its_warnings_are_kept(surrogate):
    found = evaluate(
        lambda images: tf.stop_gradient(normalised(images)),
        surrogate=lambda images: tf.nn.softmax(surrogate(images)),
        input_mean=0.5,
        input_std=0.05,
    )
    np.testing.assert_array_equal(found.verdicts["pgd"], evaluate().verdicts["pgd"])
    assert any("surrogate: The model returns probabilities" in line for line in found.warnings)


def test_logit_stability_takes_the_input_flags_and_keeps_its_warnings(tmp_path):
    examples, threat = support.digits("test", 4), cr.ThreatModel(0.04, 5, 0)
    plain = cr.measure_stability(digit_logits, *examples, threat)
    scaled = cr.measure_stability(
        lambda images: tf.nn.softmax(normalised(images)),
        *examples,
        threat,
        input_mean=0.5,
        input_std=0.05,
    )
    np.testing.assert_allclose(scaled.by_transform, plain.by_transform, rtol=1e-2)
    scaled.save(tmp_path)
    assert "probabilities" in type(scaled).load(tmp_path).warnings[0]


@pytest.mark.skipif(not compat.KERAS_3, reason="Keras 2 exports in inference mode")
def test_an_export_that_still_rotates_at_random_is_named(tmp_path):
    digit_network([keras.layers.RandomRotation(0.02)]).export(str(tmp_path), verbose=False)
    found = evaluate(tmp_path, ["rt"], cr.ThreatModel(0, 0, 0), eot_samples=1)
    assert "RandomRotation is still switched on" in found.warnings[0]


def test_hdf5_files_and_served_versions(tmp_path):
    expected = evaluate().verdicts["pgd"]
    digit_network().save(tmp_path / "old.h5")
    np.testing.assert_array_equal(evaluate(tmp_path / "old.h5").verdicts["pgd"], expected)
    cr.Natural(digit_network()).export(tmp_path / "served" / "10")
    cr.Natural(digit_network([keras.layers.Rescaling(0.0)])).export(tmp_path / "served" / "9")
    np.testing.assert_array_equal(evaluate(tmp_path / "served").verdicts["pgd"], expected)


def test_files_that_hold_code_or_no_gradients_are_refused_by_name(tmp_path):
    digit_network([keras.layers.Lambda(lambda images: images)]).save(tmp_path / "code.h5")
    digit_network().save_weights(tmp_path / "bare.weights.h5")
    (tmp_path / "phone.tflite").write_bytes(b"\x1c\0\0\0TFL3")
    for name, message in [
        ("code.h5", "would run code"),
        ("bare.weights.h5", "weights alone"),
        ("phone.tflite", "TFLite.*converted from"),
    ]:
        with pytest.raises(cr.UserError, match=message):
            evaluate(tmp_path / name)
