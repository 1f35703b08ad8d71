"""Data sets and lists of examples as they are downloaded or saved."""

import numpy as np
import pytest
from PIL import Image

import tf_crobust as cr
from tests import support
from tests.data.test_folder import save
from tf_crobust.data import index_files, label_table


def pictures(folder, names):
    """Each picture's level is its place in the list."""
    for level, name in enumerate(names):
        save(Image.new("L", (2, 2), level), folder / name)


def labels_by_level(folder):
    source = cr.data.open_source(cr.DataConfig(folder), "test")
    images, labels = source.first("test", None)
    return source.class_names, labels[np.argsort(images[:, 0, 0, 0])].tolist()


def test_tiny_imagenet_is_measured_on_its_labelled_validation_images(tmp_path):
    pictures(tmp_path, ["train/n01/images/a.png", "train/n02/images/b.png", "test/images/c.png"])
    pictures(tmp_path, ["val/images/val_0.png", "val/images/val_1.png"])
    rows = "val_0.png\tn02\t0\t1\t6\t7\nval_1.png\tn01\t3\t1\t6\t7\n"
    (tmp_path / "val" / "val_annotations.txt").write_text(rows)
    for folder in (tmp_path, tmp_path / "val"):
        assert labels_by_level(folder) == (["n01", "n02"], [1, 0])


@pytest.mark.parametrize(
    ("table", "classes", "labels"),
    [
        ("my a.png 7\nb.png  3\n", ["3", "7"], [1, 0]),
        ("my a.png sea lion\nb.png cat\n", ["cat", "sea lion"], [1, 0]),
        ("ImageId,PredictionString\nmy a,n02 1 2 3 4 n02 5 6 7 8\nb,n01 1 2 3 4\n", None, [1, 0]),
        ("image,MEL,NV,BCC\nmy a,0.0,0.0,1.0\nb,1.0,0.0,0.0\n", ["MEL", "NV", "BCC"], [2, 0]),
    ],
)
def test_tables_of_labels(table, classes, labels, tmp_path):
    pictures(tmp_path, ["my a.png", "b.png"])
    (tmp_path / "labels.csv").write_text(table)
    assert labels_by_level(tmp_path) == (classes or ["n01", "n02"], labels)


def test_a_line_that_marks_two_classes_is_refused(tmp_path):
    pictures(tmp_path, ["a.png"])
    (tmp_path / "labels.csv").write_text("image,cat,dog\na,1,1\n")
    with pytest.raises(cr.UserError, match="Line 2 .* marks 2"):
        labels_by_level(tmp_path)


@pytest.mark.parametrize("kind", ["arrays", "table"])
@pytest.mark.parametrize("digits", [9, 10])
def test_labels_from_one_are_noticed_and_the_flag_mends_them(kind, digits, tmp_path):
    images, labels = (part[support.digits()[1] < digits] for part in support.digits())
    path = tmp_path / "med.npz" if kind == "arrays" else tmp_path
    if kind == "arrays":
        np.savez(path, test_images=images[..., 0], test_labels=labels[:, None] + 1)
    else:
        for place, image in enumerate(images):
            save(Image.fromarray(image[..., 0]), tmp_path / f"{place}.png")
        lines = [f"{place}.png,{label + 1}" for place, label in enumerate(labels)]
        (tmp_path / "labels.csv").write_text("\n".join(lines))

    def clean(**data):
        job = {"dataset": str(path), **data}, {"epsilon": 0}, cr.AttackConfig(["none"])
        return cr.evaluate_dataset(support.digit_logits, *job).accuracy["clean"]

    if (kind, digits) != ("table", 10):  # Ten names in order are the model's ten classes.
        with pytest.raises(cr.UserError, match="--first_label=1"):
            clean()
    assert clean(first_label=1) == np.mean(support.digit_logits(images / 255).argmax(1) == labels)


@pytest.mark.parametrize(
    "text",
    [
        'index\n3\n17\n"1,204"\n',
        '3\n17\n"1,204"\n',
        ",0\n0,3\n1,17\n2,1204\n",
        "3, 17, 1204",
        "name;index\na;3\nb;17\nc;1,204\n",
    ],
)
def test_lists_of_places(text, tmp_path):
    (tmp_path / "places.csv").write_text(text)
    assert index_files.given_places(tmp_path / "places.csv", 10_000).tolist() == [3, 17, 1204]


@pytest.mark.parametrize("last", ["1,204", "1.000", "1 204"])
def test_a_place_that_can_be_read_in_two_ways_is_refused(last, tmp_path):
    (tmp_path / "places.csv").write_text(f"index\n3\n17\n{last}\n")
    with pytest.raises(cr.UserError, match="two ways"):
        index_files.given_places(tmp_path / "places.csv", 10_000)


@pytest.mark.parametrize(
    "text", ["cat\r\nsea lion\r\n\r\n", "cat, sea lion", '["cat", "sea lion"]']
)
def test_files_of_class_names(text, tmp_path):
    (tmp_path / "names.txt").write_bytes(text.encode("utf-8-sig"))
    assert label_table.read_class_names(tmp_path / "names.txt") == ["cat", "sea lion"]


def test_a_header_over_the_class_names_does_not_shift_the_labels(tmp_path):
    (tmp_path / "names.txt").write_text("Class\ncat\ndog\n")
    with pytest.raises(cr.UserError, match="looks like a header"):
        label_table.read_class_names(tmp_path / "names.txt")
