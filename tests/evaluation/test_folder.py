import json
import shutil

import numpy as np
import pytest

import tf_crobust as cr
from tests import support
from tf_crobust.attacks.engine.pool import Pool

CONFIG = cr.AttackConfig(["pgd", "rt", "standard"], effort=0.05, curves=["epsilon"])


@pytest.fixture(scope="module")
def results_dir(finished_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    cr.evaluate_dataset(finished_run, config=CONFIG, output_dir=folder)
    return folder


@pytest.fixture
def copy(results_dir, tmp_path):
    return shutil.copytree(results_dir, tmp_path / "copy")


def test_the_files_are_as_documented(results_dir):
    record = json.loads((results_dir / "results.json").read_text())
    assert (record["format"], record["num_examples"]) == (1, 40)
    assert list(record["accuracy"]) == ["clean", "pgd", "rt"]
    assert list(record["robust_accuracy"]) == ["linf", "rt", "union", "composition"]
    assert record["settings"]["threat"] == {
        "epsilon": 0.04,
        "max_rotation": 12,
        "max_translation": 0.5,
        "fill": 0,
        "norm": "linf",
    }
    found = np.load(results_dir / "witnesses" / "pgd.npz")
    count = round(40 * (record["accuracy"]["clean"] - record["accuracy"]["pgd"]))
    shapes = {"index": (count,), "transform": (count, 3), "image": (count, 14, 14, 1)}
    assert {name: array.shape for name, array in found.items()} == shapes
    assert found["image"].dtype == np.float32
    assert not (results_dir / "progress").exists()
    assert cr.verify(results_dir).problems == []


@pytest.mark.slow
def test_an_interrupted_evaluation_resumes_to_the_same_results(
    finished_run, results_dir, tmp_path, monkeypatch
):
    calls, count = [], Pool._count
    limit = [None]

    def counted(*args):
        calls.append(1)
        if len(calls) == limit[0]:
            raise KeyboardInterrupt
        return count(*args)

    monkeypatch.setattr(Pool, "_count", counted)
    limit[0] = 60
    with pytest.raises(KeyboardInterrupt):
        cr.evaluate_dataset(finished_run, config=CONFIG, output_dir=tmp_path)
    with pytest.raises(cr.UserError, match="its epsilon is 0.04, not 0.1"):
        cr.evaluate_dataset(finished_run, None, {"epsilon": 0.1}, CONFIG, output_dir=tmp_path)
    resumed, whole = (
        cr.evaluate_dataset(finished_run, config=CONFIG, output_dir=tmp_path),
        cr.Results.load(results_dir),
    )
    with_resuming, limit[0] = len(calls), None
    calls.clear()
    cr.evaluate_dataset(finished_run, config=CONFIG)
    assert with_resuming < len(calls) + 30
    assert resumed.passes == whole.passes
    np.testing.assert_equal(resumed.verdicts, whole.verdicts)
    np.testing.assert_equal(resumed.witnesses, whole.witnesses)


def test_finished_results_are_reread_and_never_replaced(finished_run, copy):
    before = (copy / "results.json").read_bytes()
    cr.evaluate_dataset(finished_run, config=CONFIG, output_dir=copy)
    with pytest.raises(cr.UserError, match="its num_examples is 40, not 9"):
        cr.evaluate_dataset(finished_run, config=CONFIG, num_examples=9, output_dir=copy)
    with pytest.raises(cr.UserError, match="another model"):
        support.evaluate(support.digit_network(), output_dir=copy, **vars(CONFIG))
    assert (copy / "results.json").read_bytes() == before


@pytest.mark.parametrize(
    ("attack", "array", "change", "message"),
    [
        ("pgd", "image", lambda found: found["image"] * 0.9, "outside the linf threat"),
        (
            "pgd",
            "image",
            lambda found: support.digits()[0][found["index"]] / 255,
            "classified correctly",
        ),
        ("rt", "transform", lambda found: -found["transform"], "outside the rt threat"),
        ("rt", "image", lambda found: found["image"] * np.nan, "outside the rt threat"),
        ("standard", "index", lambda found: found["index"] + 40, "do not fit"),
    ],
)
def test_verify_catches_a_false_witness(copy, attack, array, change, message):
    path = copy / "witnesses" / f"{attack}.npz"
    found = dict(np.load(path))
    np.savez(path, **{**found, array: change(found)})
    checked = cr.verify(copy)
    assert not checked
    assert message in checked.problems[0]


def test_verify_catches_a_raised_figure_and_other_inputs(copy):
    with pytest.raises(cr.UserError, match="not the examples"):
        cr.verify(copy, None, *support.digits("train", 40))
    assert not cr.verify(copy, support.digit_logits)
    record = json.loads((copy / "results.json").read_text())
    record["robust_accuracy"]["composition"] += 0.025
    (copy / "results.json").write_text(json.dumps(record))
    assert [problem.split(":")[0] for problem in cr.verify(copy).problems] == ["composition"]


def widen_epsilon(record):
    record["settings"]["threat"]["epsilon"] *= 2


def widen_epsilon_throughout(record):
    widen_epsilon(record)
    for terms in record["witness_sets"].values():
        terms["budgets"]["epsilon"] *= 2
    record["curves"]["epsilon"]["budget"] = [2 * x for x in record["curves"]["epsilon"]["budget"]]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record: record["curves"]["epsilon"]["accuracy"].__setitem__(2, 1), "epsilon curve"),
        (lambda record: record["curves"]["epsilon"]["budget"].__setitem__(2, 1), "epsilon curve"),
        (lambda record: record["curves"]["epsilon"].update(median=0.001), "its median"),
        (lambda record: record["intervals"].update(clean=[0.99, 1]), "intervals"),
        (widen_epsilon, "other budgets"),
        (widen_epsilon_throughout, "not those that were run"),
        (lambda record: record["settings"].update(effort=10), "not those that were run"),
        (lambda record: record["accuracy"].update(apgd=0.9), "nothing measured it"),
        (lambda record: record["witness_sets"].pop("pgd"), "pgd is missing"),
        (lambda record: record["settings"].update(num_examples=9), "num_examples"),
    ],
)
def test_verify_catches_an_edited_record(copy, edit, message):
    record = json.loads((copy / "results.json").read_text())
    edit(record)
    (copy / "results.json").write_text(json.dumps(record))
    assert message in " ".join(cr.verify(copy).problems)


def test_verify_catches_edited_labels_and_names_what_it_cannot_check(copy):
    assert "seconds" in cr.verify(copy).unchecked[0]
    verdicts = dict(np.load(copy / "verdicts.npz"))
    np.savez(copy / "verdicts.npz", **{**verdicts, "label": verdicts["label"][::-1]})
    assert cr.verify(copy).problems[0].startswith("labels")


@pytest.mark.parametrize(
    "edit",
    [
        lambda record: record["accuracy"].update(pgd=float("nan")),
        lambda record: record["robust_accuracy"].update(rt="high"),
        lambda record: record.update(settings=None),
        lambda record: record["fingerprints"].pop("examples_fingerprint"),
        lambda record: record["curves"].update(epsilon=[]),
        lambda record: record.pop("accuracy"),
    ],
)
def test_a_damaged_record_gets_a_sentence(copy, edit):
    record = json.loads((copy / "results.json").read_text())
    edit(record)
    (copy / "results.json").write_text(json.dumps(record))
    with pytest.raises(cr.UserError, match="results.json is damaged"):
        cr.verify(copy)
