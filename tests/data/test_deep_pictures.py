"""Twelve bits in files of sixteen, whose white only their owner knows."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support


def saved(root, deep, form):
    encoded = [tf.io.encode_png(picture).numpy() for picture in deep.astype(np.uint16)]
    if form == "parquet":
        pq.write_table(pa.table({"image": encoded, "label": [0, 1, 2]}), root / "test.parquet")
        return cr.DataConfig(str(root / "test.parquet"))
    for number, content in enumerate(encoded):
        (root / str(number)).mkdir()
        (root / str(number) / "scan.png").write_bytes(content)
    return cr.DataConfig(str(root))


def read(config, **changes):
    return cr.data.open_source(dataclasses.replace(config, **changes)).read("test", 0, 3)[0]


@pytest.mark.parametrize(("form", "channels"), [("folder", 1), ("folder", 3), ("parquet", 1)])
def test_twelve_bits_are_named_and_one_white_serves_every_picture(form, channels, tmp_path):
    brightest = np.array([200, 4096, 1000]).reshape(3, 1, 1, 1)
    deep = np.random.default_rng(0).integers(brightest, size=(3, 6, 5, channels))
    config = saved(tmp_path, deep, form)
    with pytest.raises(cr.UserError, match="12 bits.*--white_level=4095"):
        read(config)
    np.testing.assert_array_equal(read(config, white_level=4095), np.round(deep / 4095 * 255))
    np.testing.assert_allclose(read(config, white_level=65535), deep / 257, atol=1)
    with pytest.raises(cr.UserError, match="has pixels from.*--white_level"):
        read(config, white_level=1023)


def test_a_dark_picture_among_bright_ones_stays_dark(tmp_path):
    deep = np.full((3, 4, 4, 1), np.array([2570, 65535, 257]).reshape(3, 1, 1, 1))
    assert read(saved(tmp_path, deep, "folder"))[:, 0, 0, 0].tolist() == [10, 255, 1]


@pytest.mark.parametrize("white", [4095, 65535])
def test_verify_reads_the_same_pictures(white, tmp_path):
    config = saved(tmp_path, support.digits()[0][:3] * 16.0, "folder")
    data, model = {"dataset": config.dataset, "white_level": white}, support.digit_logits
    configs = cr.AttackConfig(["none"]), cr.ModelConfig(input_range=1)
    found = cr.evaluate_dataset(model, data, {"epsilon": 0.1}, *configs)
    if white == 65535:  # As results from before the setting have it.
        del found.settings["data"]["source"]["white_level"]
    assert cr.verify(found, model)
