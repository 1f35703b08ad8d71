import numpy as np
import pytest
import tensorflow_datasets as tfds

import tf_crobust as cr
from tests import support
from tf_crobust.data import examples, open_source


class HalfSizeDigits(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "picture": tfds.features.Image(shape=support.SHAPE),
            "digit": tfds.features.ClassLabel(names=list("abcdefghij")),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {name: self._generate_examples(name) for name in ("train", "test")}

    def _generate_examples(self, split):
        for key, (image, label) in enumerate(zip(*support.digits(split, 120), strict=True)):
            yield key, {"picture": image, "digit": label}


class UnreachableDigits(HalfSizeDigits):
    def _split_generators(self, dl_manager):
        dl_manager.download(f"http://127.0.0.1:{support.free_port()}/digits.zip")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return cr.DataConfig("half_size_digits", str(tmp_path_factory.mktemp("tfds")))


def test_a_local_set_is_built_and_read_by_name_or_by_folder(config):
    source = open_source(config)
    images, labels = source.first("test", None)
    expected = dict(
        zip(
            map(np.ndarray.tobytes, support.digits("test", 120)[0]),
            support.digits("test", 120)[1],
            strict=True,
        )
    )
    assert dict(zip(map(np.ndarray.tobytes, images), labels, strict=True)) == expected
    assert source.class_names == list("abcdefghij")
    built = cr.DataConfig(f"{config.data_dir}/half_size_digits/1.0.0")
    support.assert_same_arrays(open_source(built).first("test", 7), [images[:7], labels[:7]])
    converted = cr.DataConfig(built.dataset, image_size=(7, 9), channels=3)
    assert open_source(converted).first("test", 2)[0].shape == (2, 7, 9, 3)


@pytest.mark.slow
def test_a_streamed_set_trains_and_evaluates(config, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "STREAM_ABOVE_BYTES", 0)
    cr.train(support.train_config(config, defense="natural", epochs=8, batch_size=10), tmp_path)
    assert cr.evaluate_dataset(tmp_path, config=cr.AttackConfig(["pgd"])).accuracy["clean"] > 0.5


def test_a_failed_download_and_an_unknown_name_say_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(cr.UserError, match="could not download(.|\n)*--manual_dir"):
        open_source(cr.DataConfig("unreachable_digits", str(tmp_path)))
    with pytest.raises(cr.UserError, match="no file, folder or TFDS data set"):
        open_source(cr.DataConfig("no_such_digits", str(tmp_path)))


class WithheldDigits(HalfSizeDigits):
    def _split_generators(self, dl_manager):
        unlabelled = ((key, {**row, "digit": -1}) for key, row in self._generate_examples("test"))
        return {"validation": self._generate_examples("test"), "test": unlabelled}


def test_a_test_split_without_labels_gives_way_to_the_validation_split(tmp_path):
    data = {"dataset": "withheld_digits", "data_dir": str(tmp_path)}
    found = cr.evaluate_dataset(support.digit_logits, data, {"epsilon": 0}, cr.AttackConfig("pgd"))
    images, labels = support.digits("test", 120)
    assert found.accuracy["clean"] == np.mean(
        support.digit_logits(images / 255).argmax(1) == labels
    )
    assert "validation split was used" in found.warnings[0]
