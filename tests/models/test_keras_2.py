"""Files that Keras 2 wrote give Keras 2's scores, can be trained, and run no code."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tf_crobust.models.loading import load
from tf_crobust.runtime import compat

old = pytest.importorskip("tf_keras") if compat.KERAS_3 else keras
L, SHAPE = old.layers, (8, 8, 3)
IMAGES = np.random.default_rng(0).uniform(0, 255, (4, *SHAPE)).astype(np.float32)
needs_keras_3 = pytest.mark.skipif(not compat.KERAS_3, reason="Keras 2 needs no rebuilding")


def functional(*steps, library=old):
    pixels = hidden = library.Input(SHAPE)
    for step in (*steps, library.layers.Flatten(), library.layers.Dense(3)):
        hidden = step(hidden)
    return library.Model(pixels, hidden)


def base():
    pixels = old.Input(SHAPE)
    hidden = L.BatchNormalization(name="stem/bn")(L.DepthwiseConv2D(3, padding="same")(pixels))
    model = old.Model(pixels, L.Add()([pixels, L.LeakyReLU(0.1)(hidden)]))
    model.set_weights([weight + 0.5 for weight in model.get_weights()])
    return model


def as_teachable_machine():
    features = old.Sequential([base(), L.GlobalAveragePooling2D()])
    head = old.Sequential([L.Dense(4, "relu", input_shape=(3,)), L.Dense(3, use_bias=False)])
    return old.Sequential([old.Input(SHAPE), features, head])


def as_the_transfer_guide():
    frozen, augmentation = base(), old.Sequential([L.RandomFlip(), L.RandomZoom(0.1)])
    frozen.trainable = False
    scaling = old.applications.mobilenet_v2.preprocess_input
    steps = augmentation, scaling, lambda x: frozen(x, training=False), L.SpatialDropout2D(0.1)
    return functional(*steps)


def adapted():
    layer = L.Normalization()
    layer.build((None, *SHAPE))
    layer.set_weights([np.float32([1, 2, 3]), np.float32([4, 5, 6]), np.int64(9)])
    layer.finalize_state()
    return functional(layer)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("nested.h5", as_teachable_machine),
        ("nested.keras", as_teachable_machine),
        ("guide.h5", as_the_transfer_guide),
        ("caffe.h5", lambda: functional(old.applications.resnet.preprocess_input)),
        ("normalised.keras", adapted),
        ("new.h5", lambda: functional(keras.applications.xception.preprocess_input, library=keras)),
        ("bgr.h5", lambda: functional(keras.applications.resnet.preprocess_input, library=keras)),
    ],
)
def test_a_file_gives_its_authors_scores_and_a_network_that_saves(name, build, tmp_path):
    model = build()
    model.save(str(tmp_path / name))
    loaded, expected = load(tmp_path / name), model(IMAGES, training=False)
    assert isinstance(loaded.network, keras.Model)
    assert len(loaded.network.trainable_weights) == len(model.trainable_weights)
    np.testing.assert_allclose(loaded.call(tf.constant(IMAGES)), expected, rtol=1e-4, atol=1e-4)
    if compat.KERAS_3:
        loaded.network.save(tmp_path / "again.keras")
        again = load(tmp_path / "again.keras").call(tf.constant(IMAGES))
        np.testing.assert_allclose(again, expected, rtol=1e-4, atol=1e-4)


@needs_keras_3
@pytest.mark.parametrize("step", [L.Activation("hard_sigmoid", name="odd"), tf.nn.relu6])
def test_what_keras_3_would_compute_otherwise_runs_in_keras_2(step, tmp_path):
    model = functional(L.Rescaling(0.01), step)
    model.save(tmp_path / "old.h5")
    loaded = load(tmp_path / "old.h5")
    assert loaded.network is None
    assert model.layers[2].name in loaded.why_no_network
    labels = np.argmax(model(IMAGES / 255), axis=1)
    found = cr.evaluate(loaded, IMAGES / 255, labels, support.THREAT, ["none"], input_range=1)
    margins = cr.losses.margin(model(IMAGES / 255), labels)
    np.testing.assert_allclose(found.details["clean_margin"], margins, atol=1e-5)


def test_hdf5_under_the_name_of_an_archive(tmp_path):
    (model := functional()).save(tmp_path / "old.h5")
    loaded = load((tmp_path / "old.h5").rename(tmp_path / "old.keras"))
    np.testing.assert_allclose(loaded.network(IMAGES), model(IMAGES), rtol=1e-4, atol=1e-4)


def test_an_old_file_is_fine_tuned(digits_npz, tmp_path):
    pixels = old.Input(support.SHAPE)
    inner = old.Sequential([L.Flatten(), L.Dense(24, "relu"), L.Dense(10)])
    model = old.Model(pixels, inner(pixels * 1.0))
    model.set_weights(support.digit_weights())
    model.save(path := str(tmp_path / "old.h5"))
    settings = {"network": None, "init_from": path, "defense": "natural", "epochs": 1}
    cr.train(
        support.train_config(digits_npz, **settings | {"learning_rate": 1e-4}), tmp_path / "run"
    )
    tuned = load(tmp_path / "run" / "drop_in.keras").network.get_weights()
    assert 0 < abs(tuned[0] - support.digit_weights()[0]).max() < 0.01


@pytest.mark.parametrize(
    "layer",
    [
        {"class_name": "Lambda"},
        {"class_name": "TFOpLambda", "config": {"function": "io.write_file"}},
        {"class_name": "TensorFlowOpLayer", "config": {"node_def": {"op": "WriteFile"}}},
        {"class_name": "function", "module": "builtins", "config": "print"},
        {"class_name": "Dense", "module": "this"},
        {"class_name": "Dense", "module": "keras.layers", "registered_name": "Lambda"},
        {"class_name": "StringLookup"},
    ],
)
@pytest.mark.parametrize("suffix", ["h5", "keras"])
def test_only_stock_layers_and_harmless_ops_are_opened(layer, suffix, tmp_path):
    layout = json.dumps({"class_name": "Sequential", "config": {"layers": [layer]}})
    with h5py.File(tmp_path / "code.h5", "w") as file:
        file.attrs.update(model_config=layout, keras_version="2.13.1")
    with zipfile.ZipFile(tmp_path / "code.keras", "w") as archive:
        archive.writestr("config.json", layout)
        archive.writestr("metadata.json", '{"keras_version": "2.13.1"}')
    with pytest.raises(cr.UserError, match="would run code.*module:function"):
        load(tmp_path / f"code.{suffix}")


def test_a_function_may_give_a_model_with_a_lambda():
    model = functional(L.Lambda(lambda pixels: pixels / 255))
    np.testing.assert_allclose(load(model).network(IMAGES), model(IMAGES), atol=1e-5)


@pytest.mark.parametrize("name", ["keras_model.h5", "model.savedmodel"])
def test_teachable_machines_labels(name, tmp_path):
    path, listing, model = tmp_path / name, tmp_path / "labels.txt", support.digit_network()
    model.save(path) if name.endswith(".h5") else model.export(str(path))
    listing.write_text("0 Ripe, red\r\n1\t2 days old \r\n\r\n2 Äpfel\r\n", encoding="utf-8-sig")
    assert load(path).class_names == ["Ripe, red", "2 days old", "Äpfel"]
    listing.write_text("0 ripe\n2 raw\n")
    with pytest.raises(cr.UserError, match="'2 raw' where 1"):
        load(path)
    listing.write_text("ripe\nraw\n")
    assert not load(path).class_names
