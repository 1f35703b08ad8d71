"""Examples that do not fit in memory together, and the choice of which to evaluate."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tf_crobust as cr
from tests import support
from tests.support import THREAT, digit_logits, evaluate
from tf_crobust.data import index_files
from tf_crobust.evaluation import plan
from tf_crobust.store import files, spool


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(spool, "BLOCK_BYTES", 2500)
    monkeypatch.setattr(plan, "_PART_PIXELS", 14 * 196)


@pytest.mark.slow
def test_chunks_and_spooled_arrays_give_the_results_of_one_piece(digits_npz, tmp_path, request):
    def measured(**options):
        config = cr.AttackConfig(["pgd", "pgd_comp_rt"], ["linf"], certify=True)
        network = support.digit_network()
        return cr.evaluate_dataset(
            network, {"dataset": digits_npz}, vars(THREAT), config, **options
        )

    whole = measured()
    request.getfixturevalue("little_memory")
    for found in (measured(output_dir=tmp_path), cr.Results.load(tmp_path)):
        assert not found.witnesses["pgd_comp_rt"].image.flags.writeable
        np.testing.assert_equal(found.verdicts, whole.verdicts)
        np.testing.assert_equal(found.witnesses["pgd"].example, whole.witnesses["pgd"].example)
        assert found.fingerprints == whole.fingerprints
        assert [s["broken"] for s in found.stages] == [s["broken"] for s in whole.stages]
    assert cr.verify(tmp_path, support.digit_network())
    assert np.load(tmp_path / "witnesses" / "pgd.npz")["image"].shape[1:] == support.SHAPE


def test_a_users_own_mapped_array_keeps_its_changes(tmp_path):
    np.save(tmp_path / "images.npy", np.zeros((4, 4096), np.float32))
    mapped = np.load(tmp_path / "images.npy", mmap_mode="c")
    mapped += 1
    assert files.fingerprint(mapped) == files.fingerprint(np.ones((4, 4096), np.float32))
    assert mapped.all()


@given(st.integers(1, 60_000), st.integers(1, 300))
def test_chunks_cover_the_examples_and_are_bounded(count, side):
    sizes = [len(range(count)[part]) for part in plan.slices((count, side, side, 3))]
    assert sum(sizes) == count
    assert 0 < min(sizes) <= max(sizes) <= max(8, min(500, 2**22 // (3 * side**2)))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda data: data,
        lambda data: data.batch(7),
        lambda data: data.map(lambda x, y: {"image": x[..., 0], "label": y}).batch(7),
        lambda data: data.map(lambda x, y: (tf.cast(x, tf.float32) / 255, tf.one_hot(y, 10))),
    ],
)
def test_a_tf_dataset_is_read_like_its_arrays(arrange):
    dataset = arrange(tf.data.Dataset.from_tensor_slices(support.digits()))
    found = cr.evaluate(digit_logits, dataset, THREAT, attacks=["none"], effort=0.05)
    np.testing.assert_equal(found.verdicts, evaluate(attacks=["none"]).verdicts)
    with pytest.raises(cr.UserError, match="repeats for ever"):
        cr.evaluate(digit_logits, dataset.repeat(), THREAT)


def test_a_random_sample_and_given_indices_are_recorded_and_verify(digits_npz, tmp_path):
    def measured(seed=0, **options):
        config = cr.AttackConfig(["none"], seed=seed)
        return cr.evaluate_dataset(
            digit_logits, {"dataset": digits_npz}, vars(THREAT), config, **options
        )

    drawn, other = (measured(seed, sample="random", num_examples=9) for seed in (0, 1))
    places = drawn.settings["data"]["indices"]
    assert places != other.settings["data"]["indices"]
    np.testing.assert_array_equal(drawn.verdicts["label"], support.digits()[1][places])
    np.savetxt(tmp_path / "indices.txt", places[::-1])
    given = measured(indices=tmp_path / "indices.txt")
    assert given.fingerprints == drawn.fingerprints
    assert given.to_dataframe().index_in_split.tolist() == places
    assert cr.verify(given, digit_logits)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n1", "twice"),
        ("1,7\n2,3", "several columns"),
        ("40", "0 to 39"),
        ("-1", "0 to 39"),
        ("1.5", "1.5"),
        ("", "no example"),
    ],
)
def test_a_faulty_file_of_indices_is_refused(text, message, tmp_path):
    (tmp_path / "indices").write_text(text)
    with pytest.raises(cr.UserError, match=message):
        index_files.given_places(tmp_path / "indices", 40)


def test_folders_named_by_wordnet_id_take_imagenets_numbers(tmp_path):
    for name, size in {"n01440764": (40, 30), "n02123045": (31, 57), "n15075141": (9, 9)}.items():
        (tmp_path / name).mkdir()
        Image.new("RGB", size, "red").save(tmp_path / name / "1.jpg")
    data, config = {"dataset": tmp_path, "resize": 16, "crop": 12}, cr.AttackConfig(["none"])
    found = cr.evaluate_dataset(
        lambda x: x[:, 0, 0, :1] * tf.range(1000.0), data, {"epsilon": 0.1}, config
    )
    assert found.verdicts["label"].tolist() == [0, 281, 999]  # Tench, tabby cat, toilet tissue.


def test_a_pickle_is_never_opened(tmp_path):
    (tmp_path / "model.pth").write_bytes(b"cos\nabort\n(tR.")
    with pytest.raises(cr.UserError, match=r"(?s)def build\(\).*--model=my_model:build"):
        evaluate(tmp_path / "model.pth")
