import numpy as np
import pytest

import tf_crobust as cr
from tests import support
from tf_crobust.data import arrays, npz, open_source


def read(path, **contents):
    np.savez(path, **contents)
    images, labels = open_source(cr.DataConfig(path), "test").first("test", None)
    return arrays.as_unit(images), labels


@pytest.mark.parametrize(
    ("as_images", "as_labels"),
    [
        (lambda x: x[..., 0], lambda y: y[:, None]),
        (lambda x: x / 255, lambda y: np.eye(10)[y]),
        (lambda x: x.transpose(0, 3, 1, 2), np.int32),
        (np.float32, np.float64),
        (np.int64, np.uint8),
    ],
)
def test_every_usual_form_reads_the_same(as_images, as_labels, tmp_path):
    images, labels = support.digits()
    found = read(tmp_path / "data.npz", x_test=as_images(images), y_test=as_labels(labels))
    support.assert_same_arrays(found, [images / 255, labels], 1e-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"x_test": x / 100 - 1, "y_test": y}, "--input_mean"),
        (lambda x, y: {"x_test": x / 16, "y_test": y}, "the value of white"),
        (lambda x, y: {"x_test": x * np.nan, "y_test": y}, "NaN"),
        (lambda x, y: {"x_test": x, "y_test": y[1:]}, "40 images"),
        (lambda x, y: {"x_test": x, "y_test": y - 0.5}, "whole numbers"),
        (lambda x, y: {"x_test": x, "y_test": y.astype(object)}, "plain arrays"),
        (lambda x, y: {"pictures": x, "classes": y}, "x_test and y_test"),
        (lambda x, y: {"x_test": np.zeros((1, 2000, 5)), "y_test": [0]}, "1024 pixels"),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(change, message, tmp_path):
    with pytest.raises(cr.UserError, match=message):
        read(tmp_path / "data.npz", **change(*support.digits()))


def test_an_array_past_the_limit_is_refused(digits_npz, monkeypatch):
    monkeypatch.setattr(npz, "MAX_ARRAY_BYTES", 1000)
    with pytest.raises(cr.UserError, match="past the limit"):
        open_source(cr.DataConfig(digits_npz))


def test_training_validation_and_test_images_are_apart():
    source = open_source(cr.DataConfig("mnist_5k"))
    held_out = source.validation_size(None)
    parts = [
        source.read("train", 0, source.training(None, held_out).size)[0],
        source.first("validation", None)[0],
        source.first("test", None)[0],
    ]
    assert [len(part) for part in parts] == [3600, 400, 1000]
    assert len({image.tobytes() for part in parts for image in part}) == 5000
