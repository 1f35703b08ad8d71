import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image

import tf_crobust as cr
from tests import support
from tf_crobust.data import Pipeline, examples, open_source

PIXELS = (np.arange(48, dtype=np.uint8) * 5).reshape(6, 8)


def save(picture, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


def read(folder, names=None, background=0.0, **options):
    source = open_source(cr.DataConfig(folder, **options), "test", names, background)
    return source, *source.first("test", None)


def digit_folder(root, split, count, names):
    for place, (image, label) in enumerate(zip(*support.digits(split, count), strict=True)):
        if label in names:
            save(Image.fromarray(image[..., 0]), root / names[label] / f"{place}.png")


def test_files_as_people_have_them_read_the_same(tmp_path):
    grey, folder = Image.fromarray(PIXELS), tmp_path / "crème brûlée"
    for name, mode in {
        "a b.PNG": "L",
        "é.png": "RGB",
        "c.Png": "RGBA",
        "d.png": "P",
        "e.png": "LA",
    }.items():
        save(grey.convert(mode), folder / name)
    save(Image.fromarray(PIXELS.astype(np.uint16) * 257), folder / "deep.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(grey.rotate(90, expand=True), folder / "phone.JPG", exif=exif, quality=100)
    for stray in (".DS_Store", "._a b.png", "Thumbs.db", "notes.txt"):
        (folder / stray).write_bytes(b"\0\5junk")
    source, images, _ = read(tmp_path)
    assert (source.class_names, images.shape) == (["crème brûlée"], (7, 6, 8, 1))
    assert np.abs(images[..., 0].astype(int) - PIXELS).max() <= 2


def test_transparency_shows_the_fill(tmp_path):
    save(Image.new("RGBA", (4, 4), (255, 0, 0, 0)), tmp_path / "a" / "clear.png")
    assert (read(tmp_path, background=1.0)[1] == 255).all()


def test_mixed_sizes_need_image_size(tmp_path):
    for side in (8, 12):
        save(Image.new("RGB", (side, side), "red"), tmp_path / "a" / f"{side}.png")
    with pytest.raises(cr.UserError, match="--image_size"):
        read(tmp_path)
    assert read(tmp_path, image_size=(5, 7))[1].shape == (2, 5, 7, 3)


def test_a_corrupt_image_is_named(tmp_path):
    digit_folder(tmp_path, "test", 20, {0: "zero"})
    path = tmp_path / "zero" / "10.png"
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(cr.UserError, match="10.png is corrupt"):
        read(tmp_path)


def test_class_names_travel_with_the_run(tmp_path):
    names = {0: "anneau", 1: "bâton", 7: "équerre"}
    digit_folder(tmp_path / "data" / "train", "train", 500, names)
    digit_folder(tmp_path / "mac", "test", 40, {7: unicodedata.normalize("NFD", "équerre")})
    config = support.train_config(
        tmp_path / "data", defense="natural", epochs=6, validation_examples=9
    )
    cr.train(config, tmp_path / "run")
    attacks = cr.AttackConfig(["rt"])
    found = cr.evaluate_dataset(
        tmp_path / "run", {"dataset": str(tmp_path / "mac")}, config=attacks
    )
    assert found.verdicts["label"].tolist() == [2] * 4
    assert found.accuracy["clean"] >= 0.75
    assert any("1 of the 3 classes" in sentence for sentence in found.warnings)


def test_a_strangers_model_and_a_folder_that_lacks_classes(tmp_path):
    digit_folder(tmp_path / "numbered", "test", 20, {3: "3", 7: "7"})
    digit_folder(tmp_path / "named", "test", 20, {3: "three", 7: "seven"})

    def labels(folder, **options):
        data, attacks = {"dataset": str(tmp_path / folder)}, cr.AttackConfig(["pgd"])
        found = cr.evaluate_dataset(
            support.digit_logits, data, {"epsilon": 0.1}, attacks, **options
        )
        return found.verdicts["label"].tolist()

    assert labels("numbered") == [3, 3, 7, 7]
    with pytest.raises(cr.UserError, match="--class_names"):
        labels("named")
    assert labels("named", class_names=[*"abc", "three", *"def", "seven", *"gh"]) == [3, 3, 7, 7]


def test_a_streamed_folder_gives_every_example_once_an_epoch(tmp_path, monkeypatch):
    digit_folder(tmp_path, "test", 40, {0: "a", 1: "b", 2: "c"})
    monkeypatch.setattr(examples, "STREAM_ABOVE_BYTES", 0)
    source = open_source(cr.DataConfig(tmp_path))
    streamed = source.training(None, 0)
    assert isinstance(streamed, examples.Streamed)
    batches = Pipeline(streamed, support.THREAT, 4).rest_of_epoch(0).unbatch().as_numpy_iterator()
    seen = [(np.uint8(np.round(255 * row["images"])).tobytes(), row["labels"]) for row in batches]
    images, labels = source.read("train", 0, 12)
    assert sorted(seen) == sorted(zip(map(np.ndarray.tobytes, images), labels, strict=True))
