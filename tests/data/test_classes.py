"""Matching classes by name, reading the tables that hold them, and choosing examples."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tf_crobust as cr
from tf_crobust.data import classes, index_files, selection
from tf_crobust.data.sources import open_split

WORDS = ["pepper, healthy", "pepper, blight", "Große Dogge", "sea lion", "ok"]


def places(own, names, count=None):
    written = classes.match(own, names, lambda: count or len(names)).written
    return [written.index(name) for name in own]


@given(st.permutations(range(5)), st.integers(1, 5), st.sampled_from([str, str.upper, str.title]))
def test_any_subset_in_any_order_and_case_finds_its_places(order, count, spelt):
    assert places([spelt(WORDS[n]) for n in order[:count]], WORDS) == order[:count]


def test_numbers_synonyms_and_wordnet_ids_find_their_places():
    assert places(["1", "3"], WORDS) == [1, 3]
    assert places(["0", "90"], ["0", "180", "90"]) == [0, 2]
    assert places(["sea_lion", "blight"], WORDS) == [3, 1]
    assert places(["n01443537", "n15075141"], [f"class {n}" for n in range(1000)]) == [1, 999]
    assert places(["cat", "dog"], ["LABEL_0", "LABEL_1"]) == [0, 1]
    many = [f"class {n}" for n in range(200)]
    assert places([*many, "crane", "crane2"], [*many, "crane", "crane"])[-2:] == [200, 201]


@pytest.mark.parametrize(
    ("own", "names", "message"),
    [
        (["pepper"], WORDS, "classes 0 and 1 alike"),
        (["crane"], ["crane", "fish", "crane"], "classes 0 and 2 alike"),
        (["OK", "ok"], WORDS, "both 'OK' and 'ok'"),
        (["cat", "dog"], ["Katze", "Hund"], "'cat', which is not among"),
        (["0", "1"], ["0", "90"], "'1', which is not among"),
        (["0", "90"], None, "numbered from 0"),
        (["1", "3"], None, "--first_label=1"),
    ],
)
def test_a_place_in_a_list_is_no_fallback(own, names, message):
    with pytest.raises(cr.UserError, match=message):
        classes.match(own, names, lambda: 3)


def pictures(folder, table, text, below=("", "", "")):
    for number, inner in enumerate(below):
        (folder / inner).mkdir(exist_ok=True)
        Image.new("L", (2, 2), number).save(folder / inner / f"{number}.png")
    (folder / table).write_text(text)
    return cr.DataConfig(folder)


@pytest.mark.parametrize(
    ("table", "text", "below"),
    [
        ("metadata.csv", "file_name,label\n0.png,b\n1.png,a\n2.png,b\n", ("", "", "")),
        ("metadata.csv", "file_name,label\nx/0.png,b\nx/1.png,a\ny/2.png,b\n", "xxy"),
        ("_classes.csv", "filename, a, b\n0.png, 0, 1\n1.png, 1, 0\n2.png, 0, 1\n", ("", "", "")),
    ],
)
def test_the_tables_of_hugging_face_and_roboflow_are_read(table, text, below, tmp_path):
    source = open_split(pictures(tmp_path, table, text, below), "test", 0)
    images, labels = source.first("test", None)
    named = dict(zip(images[:, 0, 0, 0].tolist(), np.take(source.class_names, labels), strict=True))
    assert named == {0: "b", 1: "a", 2: "b"}


@pytest.mark.parametrize("table", ["ground_truth.csv", "metadata.jsonl", "Truth.XLSX"])
def test_pictures_beside_an_unread_table_are_not_unlabelled(table, tmp_path):
    assert not open_split(pictures(tmp_path, "README.txt", "Ours."), "test", 0).has_labels
    with pytest.raises(cr.UserError, match=f"{table} may hold the labels"):
        open_split(pictures(tmp_path, table, "0.png,b\n"), "test", 0)


def test_the_header_that_pandas_writes_is_no_example(tmp_path):
    pd.Series([4, 0, 7]).to_csv(path := tmp_path / "places.csv", index=False)
    assert index_files.given_places(path, 9).tolist() == [0, 4, 7]
    pd.Series([4, 7]).to_csv(path, index=False)
    with pytest.raises(cr.UserError, match="head the column with `index`"):
        index_files.given_places(path, 9)


@given(st.lists(st.integers(8, 30), min_size=2, max_size=5), st.integers(1, 15), st.booleans())
def test_each_class_of_an_ordered_source_gets_its_share(tmp_path_factory, sizes, count, is_sorted):
    names = np.arange(len(sizes))[:: 1 if is_sorted else -1]
    labels, path = np.repeat(names, sizes), tmp_path_factory.getbasetemp() / "ordered.npz"
    np.savez(path, x=np.zeros((len(labels), 2, 2), np.uint8), y=labels)
    source = open_split(cr.DataConfig(path), "test", 0)
    taken = np.bincount(selection.select(source, "test", count=count).labels, minlength=len(sizes))
    assert np.abs(taken[names] - count * np.array(sizes) / sum(sizes)).max() <= 1
    first = selection.select(source, "test", count=count, sample="first")
    np.testing.assert_array_equal(first.labels, labels[:count])


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 40))
def test_a_sample_for_conventions_takes_the_classes_in_turn(labels, count):
    totals = np.bincount(labels := np.array(labels), minlength=4)
    taken = np.bincount(labels[selection.evenly_by_class(labels, count)], minlength=4)
    assert taken.sum() == min(count, len(labels))
    assert all((taken == totals) | (taken >= taken.max() - 1))
