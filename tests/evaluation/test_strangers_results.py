"""Results that someone else stored are checked whole, run no code, and harm no file."""

import csv
import dataclasses
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tests.support import digit_logits, digit_network

EXAMPLES = support.digits()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    digit_network().save(root / "digits.keras")
    options = {"threats": ["linf"], "certify": True, "output_dir": root / "results"}
    support.evaluate(root / "digits.keras", ["pgd", "square"], **options)
    return root / "results"


@pytest.fixture
def folder(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "results")


def edit(folder, change):
    record = json.loads((folder / "results.json").read_text(encoding="utf-8"))
    change(record)
    (folder / "results.json").write_text(json.dumps(record))


def test_every_array_that_is_cut_short_or_of_another_type_fails(folder):
    assert cr.verify(folder, None, *EXAMPLES)
    for path in [*folder.glob("[dpv]*.npz"), folder / "witnesses" / "pgd.npz"]:
        whole = dict(np.load(path))
        for name, array in whole.items():
            for changed in (np.atleast_1d(array)[:1], array[None], array.astype("S8")):
                np.savez(path, **whole | {name: changed})
                assert not cr.verify(folder, None, *EXAMPLES), (path.name, name)
        np.savez(path, **whole)


def test_one_proof_does_not_serve_for_all_in_memory_either(stored):
    found = cr.Results.load(stored)
    one = type(found.proofs)({"linf": found.proofs.attempts["linf"][:1]})
    assert not cr.verify(dataclasses.replace(found, proofs=one), None, *EXAMPLES)


@pytest.mark.parametrize(
    "other",
    [
        lambda images: 1.1 * digit_logits(images),
        lambda images: (1 + 9 * tf.reduce_max(images[:, :2, 0], 1)) * digit_logits(images),
    ],
)
def test_another_model_with_the_same_verdicts_fails(stored, other):
    found = dataclasses.replace(cr.Results.load(stored), proofs=None, certified_accuracy={})
    found.verdicts.pop("certified_linf")
    same = cr.verify(found, digit_logits, *EXAMPLES)
    assert same
    assert "very model" in same.unchecked[1]
    assert "another model" in cr.verify(found, other, *EXAMPLES).problems[0]


def test_a_program_that_a_record_names_is_not_run(folder, tmp_path):
    victim, program = tmp_path / "victim.txt", tmp_path / "program"

    def serve(images):
        with tf.control_dependencies([tf.io.write_file(str(victim), "overwritten")]):
            return digit_logits(tf.identity(images))

    signature = tf.function(serve, input_signature=[tf.TensorSpec([None, 14, 14, 1])])
    tf.saved_model.save(tf.Module(), str(program), signature)
    digit_network([keras.layers.Lambda(lambda x: x)]).save(tmp_path / "code.keras")
    for path in (program, program / "saved_model.pb", tmp_path / "code.keras", "os:getcwd"):
        edit(folder, lambda record, path=path: record["settings"].update(model=str(path)))
        with pytest.raises(cr.UserError, match="name it again with --model"):
            cr.verify(folder, None, *EXAMPLES)
    assert not victim.exists()


def test_a_data_set_that_would_import_code_must_be_named_again(folder, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "features.json").write_text('{"pythonClassName": "theirs.Feature"}')
    for dataset in (str(tmp_path / "set"), "community:digits"):
        data = {"source": {"dataset": dataset}, "split": "test", "held_out": None}
        edit(folder, lambda record, data=data: record["settings"].update(data=data))
        with pytest.raises(cr.UserError, match="name it again with --dataset"):
            cr.verify(folder)


def test_a_set_of_witnesses_cannot_lead_out_of_the_folder(folder, tmp_path):
    found, name = cr.Results.load(folder), "../../outside"
    escaping = dataclasses.replace(found, witnesses={name: found.witnesses["pgd"]})
    with pytest.raises(cr.UserError, match="cannot name a set"):
        escaping.save(tmp_path / "copy")
    assert not (tmp_path / "outside.npz").exists()
    edit(folder, lambda record: record["witness_sets"].update({name: {}}))
    with pytest.raises(cr.UserError, match="cannot name a set"):
        cr.Results.load(folder)


def test_saving_replaces_no_other_evaluation(folder):
    before = (folder / "results.json").read_bytes()
    with pytest.raises(cr.UserError, match="already holds other results"):
        support.evaluate(attacks=["none"]).save(folder)
    cr.Results.load(folder).save(folder)
    assert (folder / "results.json").read_bytes() == before


def test_no_cell_of_the_table_is_a_formula_and_the_page_has_the_budgets_and_the_effort(
    folder, tmp_path
):
    def plant(record):
        record["training"] = {"defense": "=defense()"}
        record["fingerprints"]["examples_fingerprint"] = "@fingerprint"
        record["settings"]["own_attacks"] = {"+attack": {"threat": "linf"}}
        record["accuracy"]["+attack"] = 0.5

    assert "5% of their usual effort" in cr.Results.load(folder).warnings[-1]
    edit(folder, plant)
    cr.compare([folder], tmp_path / "page")
    with open(tmp_path / "page" / "table.csv", encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert {"'=defense()", "'@fingerprint", "'+attack"} <= set(cells)
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
    for page in (tmp_path / "page", folder):
        text = (page / "report.html").read_text(encoding="utf-8")
        assert text.index("ε = 0.04") < text.index("5% of their usual effort")
