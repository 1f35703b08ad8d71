import io
import json

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import tf_crobust as cr
from tests import support
from tf_crobust.data.sources import open_split

IMAGES, LABELS = support.digits()
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def save(path, labels=LABELS, names=NAMES, column="label"):
    def cell(image):
        Image.fromarray(image[..., 0]).save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue(), "path": None}

    features = {column: {"names": names, "_type": "ClassLabel"}} if names else {}
    table = pa.table({"img": list(map(cell, IMAGES)), column: list(labels)})
    table = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(table, path, row_group_size=7)
    return cr.DataConfig(path)


def test_a_file_gives_its_images_labels_and_names_in_order(tmp_path):
    source = cr.data.open_source(save(tmp_path / "digits.parquet"), "test")
    np.testing.assert_equal(source.first("test", None), (IMAGES, LABELS))
    assert source.class_names == NAMES
    images, labels = source.read("train", 0, 40)
    assert {(i.tobytes(), n) for i, n in zip(images, labels, strict=True)} == {
        (i.tobytes(), n) for i, n in zip(IMAGES, LABELS, strict=True)
    }


@pytest.mark.parametrize("stored", [{}, {"labels": np.take(NAMES, LABELS), "names": None}])
def test_the_models_class_names_decide_the_labels(stored, tmp_path):
    source = cr.data.open_source(save(tmp_path / "d.parquet", **stored), "test", NAMES[::-1])
    np.testing.assert_array_equal(source.first("test", None)[1], 9 - LABELS)


def test_a_folder_is_split_by_its_files_names_and_prefers_labels(tmp_path):
    save(tmp_path / "data/train-00000-of-00001.parquet")
    save(tmp_path / "data/validation-00000-of-00001.parquet", LABELS[::-1])
    unlabelled = save(tmp_path / "data/test-00000-of-00001.parquet", [-1] * 40)
    source = cr.data.open_source(cr.DataConfig(tmp_path))
    np.testing.assert_array_equal(source.first("test", None)[1], LABELS[::-1])
    assert not open_split(unlabelled, "test", 0).has_labels


def test_faulty_files_are_refused_by_name(tmp_path):
    with pytest.raises(cr.UserError, match="Some rows .* have no label"):
        cr.data.open_source(save(tmp_path / "d.parquet", [-1, *LABELS[1:]]))
    parquet.write_table(pa.table({"path": ["1.png"], "label": [0]}), tmp_path / "paths.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "d.parquet").read_bytes()[:-9])
    for name, message in [("paths", "columns path, label"), ("cut", "not a whole Parquet")]:
        with pytest.raises(cr.UserError, match=message):
            cr.data.open_source(cr.DataConfig(tmp_path / f"{name}.parquet"))


def labels_of(path):
    return cr.data.open_source(cr.DataConfig(path), "test").first("test", None)[1]


def test_an_absent_class_shifts_no_other(tmp_path):
    labels = np.where(LABELS == 8, 0, LABELS)
    config = save(tmp_path / "d.parquet", map(str, labels), None)
    job = vars(config), vars(support.THREAT), cr.AttackConfig(["none"])
    found = cr.evaluate_dataset(support.digit_logits, *job, output_dir=tmp_path / "out")
    np.testing.assert_array_equal(found.verdicts["label"], labels)
    assert cr.verify(tmp_path / "out", support.digit_logits)


def test_each_shard_has_its_own_numbers_and_only_its_own_split(tmp_path):
    save(tmp_path / "plain_text/test-00000-of-00002.parquet")
    save(tmp_path / "plain_text/test-00001-of-00002.parquet", 9 - LABELS, NAMES[::-1])
    save(tmp_path / "plain_text/test_corrupted-00000-of-00001.parquet")
    np.testing.assert_array_equal(labels_of(tmp_path), [*LABELS, *LABELS])
    save(tmp_path / "rotated/test-00000-of-00001.parquet")
    with pytest.raises(cr.UserError, match="several test splits, plain_text/test and rotated/test"):
        labels_of(tmp_path)


def test_a_column_that_may_hold_labels_is_read_or_refused(tmp_path):
    save(path := tmp_path / "d.parquet", names=None, column="target")
    np.testing.assert_array_equal(labels_of(path), LABELS)
    with pytest.raises(cr.UserError, match="columns img, diagnosis"):
        open_split(save(path, names=None, column="diagnosis"), "test", 0)
    assert not open_split(save(path, names=None, column="image_id"), "test", 0).has_labels
    with pytest.raises(cr.UserError, match="a list of labels"):
        open_split(save(path, [[0, 1]] * 40, None), "test", 0)
    cells = pa.array([{"path": "a.png"}], pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    parquet.write_table(pa.table({"image": cells, "label": [0]}), path)
    with pytest.raises(cr.UserError, match="does not embed"):
        labels_of(path)
