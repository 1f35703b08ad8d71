"""What earlier releases stored still opens, resumes and verifies, also once our settings grow."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tf_crobust as cr
from tests import support
from tests.store import released
from tf_crobust import config
from tf_crobust.runtime import compat
from tf_crobust.store import jobs, records
from tf_crobust.training.run import RUN

needs_keras_3 = pytest.mark.skipif(not compat.KERAS_3, reason="They were written under Keras 3")


ATTACK_VERSIONS = {"0.1.0": 2, "0.2.0": 4, "0.4.0": 6}


def only(release):
    return pytest.mark.parametrize("release", [release], indirect=True)


@pytest.fixture(autouse=True, params=ATTACK_VERSIONS)
def release(request, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(f"released-{request.param}.tar.xz"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


def edit(path, change):
    record = json.loads(Path(path).read_text())
    change(record)
    Path(path).write_text(json.dumps(record))


def open_and_verify(folder):
    stored, found = json.loads(Path(folder, "results.json").read_text()), cr.Results.load(folder)
    for name in stored.keys() - {"format", "settings", "fingerprints"}:
        if name == "warnings":
            assert set(stored[name]) <= set(found.warnings)
        elif name in found.derived():
            assert json.loads(json.dumps(found.derived()[name])) == stored[name]
        else:
            assert getattr(found, name) == stored[name]
    stored["settings"]["threat"]["norm"] = "linf"
    assert stored["settings"].items() <= found.settings.items()
    verification = cr.verify(folder, None if compat.KERAS_3 else found.settings["model"])
    assert verification.problems == []
    return found, verification


@pytest.mark.parametrize("folder", ["results", "search/best/results", "study/linf-beta1-seed0"])
def test_results_open_whole_and_verify(folder):
    open_and_verify(folder)


@only("0.2.0")
@pytest.mark.parametrize("folder", ["v3_results", "retired_results"])
def test_results_of_attacks_that_are_gone_open_verify_and_are_shown(folder):
    found, verification = open_and_verify(folder)
    assert verification.witnesses
    assert f"{found.robust_accuracy['composition']:.2%}" in found.summary()
    cr.compare([folder], "page")


@only("0.2.0")
def test_a_retired_setting_matters_only_where_it_was_set():
    found = released.evaluate("run", "object_results", released.OBJECTS)
    assert found.settings["own_attacks"]["aaa"]["settings"]["set_size"] is None
    stored = records.read("retired_results/results.json")["settings"]["own_attacks"]["aaa"]
    today = stored | {"settings": {"schedule": "auto"}}
    assert list(records.differences("aaa", stored, today, ())) == ["its set_size is 6, not None"]


@only("0.2.0")
@needs_keras_3
def test_proofs_verify_and_an_altered_tree_does_not():
    found, verification = open_and_verify("proved_results")
    assert 0 < found.certified["composition"] < found.certified["rt"]
    assert verification.proofs >= 12 * found.certified["rt"]
    arrays = dict(np.load("proved_results/proofs.npz"))
    for threat in ("rt", "composition"):
        assert {0, 1, 2} <= set(arrays[f"{threat}_nodes"]), "The trees split every axis."
    arrays["rt_nodes"][0] = arrays["rt_nodes"][-1]
    np.savez("proved_results/proofs.npz", **arrays)
    assert not cr.verify("proved_results")


def test_finished_results_are_reread_and_say_that_the_attacks_have_changed(release):
    before = Path("results/results.json").read_bytes()
    found = released.evaluate("run", "results")
    assert Path("results/results.json").read_bytes() == before
    assert found.attack_version == ATTACK_VERSIONS[release]
    page = Path("results/report.html").read_text(encoding="utf-8")
    assert f"version {ATTACK_VERSIONS[release]} of the attacks" in page


@only("0.1.0")
def test_results_without_the_run_from_grey_are_of_the_first_version():
    def weaken(record):
        record["robust_accuracy"]["composition"] = 0.25
        record["stages"] = [s for s in record["stages"] if s["name"] != "joint_from_grey"]

    edit("results/results.json", weaken)
    assert cr.Results.load("results").attack_version == 1


def test_a_stopped_evaluation_finishes_and_is_not_ranked_with_an_older_one(release):
    found = released.evaluate("run", "stopped_results")
    assert found.accuracy == cr.Results.load("results").accuracy
    assert cr.verify("stopped_results", "run")
    assert not Path("stopped_results/progress").exists()
    assert "different versions" in " ".join(
        cr.compare(["results", "stopped_results"], "page").split()
    )
    rows = list(csv.DictReader(Path("page/table.csv").read_text().splitlines()))
    assert sorted((row["attack_version"], row["best_in"]) for row in rows) == [
        (str(ATTACK_VERSIONS[release]), ""),
        (str(config.ATTACK_VERSION), ""),
    ]


@only("0.1.0")
@needs_keras_3
def test_results_that_know_a_model_by_its_weights_alone_are_measured_again(caplog):
    with caplog.at_level("INFO", "tf_crobust"):
        found = released.evaluate("run/model.keras", "keras_results")
    assert "measured again" in caplog.text
    assert found.seconds == cr.Results.load("keras_results").seconds
    assert cr.verify("keras_results")


@needs_keras_3
def test_a_finished_run_is_kept_and_a_stopped_one_ends_as_it_did():
    finished = cr.train(released.RUN, "run").get_weights()
    support.assert_same_arrays(finished, support.weights_of("run"))
    assert cr.export_run("stopped_run", "exported", released.RUN.network) == 10
    resumed = cr.train(released.RUN, "stopped_run")
    images = np.float32(support.digits()[0] / 255)
    ours = resumed(images).numpy()
    resumed.set_weights(finished)
    np.testing.assert_allclose(ours, resumed(images), atol=0.05)


@only("0.4.0")
@needs_keras_3
def test_a_hardening_resumes_and_its_results_and_proofs_verify():
    for folder in ("folder_results", "parquet_results", "proved_results"):
        open_and_verify(folder)
    edit("stopped_hardening/config.json", with_whole_paths)
    resumed = cr.train(released.HARDENING, "stopped_hardening").get_weights()
    support.assert_same_arrays(resumed, support.weights_of("hardened"), atol=1e-3)
    edit("hardened/saved_model/assets.extra/config.json", with_whole_paths)
    job = {"dataset": "photos"}, {"epsilon": 0.1}, cr.AttackConfig(["none"])
    assert cr.evaluate_dataset("hardened/drop_in.keras", *job).num_examples == 20


def with_whole_paths(record):
    """As the run wrote them, before the archive was made."""
    record["settings"]["data"]["dataset"] = str(Path("photos").absolute())
    record["settings"] |= dict.fromkeys(
        ("network", "init_from"), str(Path("team.keras").absolute())
    )


@pytest.mark.slow
@needs_keras_3
def test_a_finished_search_keeps_its_winner_and_a_stopped_one_scores_its_trials_again(
    release, caplog
):
    stored = json.loads(Path("search/winner.json").read_text())["trial"]
    winner = cr.tune(released.RUN, released.SEARCH, "search")
    assert stored.items() <= dataclasses.asdict(winner.trial).items()
    version = "an earlier version" if release == "0.1.0" else f"version {ATTACK_VERSIONS[release]}"
    assert f"{version} of the attacks" in caplog.text
    resumed = cr.tune(released.RUN, released.SEARCH, "stopped_search")
    assert [trial.attack_version for trial in resumed.trials] == [config.ATTACK_VERSION] * 2


@pytest.mark.slow
def test_a_study_grows_by_a_row():
    before = Path("study/linf-beta1-seed0/results.json").read_bytes()
    grid = dataclasses.replace(released.STUDY, defenses=("linf", "natural"))
    table = cr.run_study(released.RUN, grid, "study")
    assert "Natural" in table
    assert "TRADES ℓ∞" in table
    assert Path("study/linf-beta1-seed0/results.json").read_bytes() == before


@only("0.1.0")
def test_a_new_setting_takes_its_default_in_old_records(monkeypatch):
    for name in ("TrainConfig", "ModelConfig"):
        fields, base = [("novelty", int, 7)], getattr(config, name)
        grown = dataclasses.make_dataclass(name, fields, bases=(base,), frozen=True)
        monkeypatch.setattr(config, name, grown)
    monkeypatch.setattr("tf_crobust.evaluation.verification.verify.ModelConfig", config.ModelConfig)
    assert cr.Results.load("results").settings["novelty"] == 7
    assert cr.verify("results", "run")

    def is_same_run(novelty):
        settings = dataclasses.asdict(
            config.TrainConfig(**vars(released.RUN) | {"novelty": novelty})
        )
        stored = json.loads(Path("run/config.json").read_text())
        settings |= stored["settings"] | {"class_weights": ["none"], "keep_frozen": True}
        settings |= {"data": vars(released.RUN.data), "threat": vars(released.RUN.threat)}
        return jobs.JobFolder(RUN, "run", stored | {"settings": settings}).stored

    assert is_same_run(7)
    with pytest.raises(cr.UserError, match="its novelty is 7, not 8"):
        is_same_run(8)


@only("0.2.0")
def test_a_setting_of_a_later_release_is_refused_and_a_new_entry_is_passed_over():
    edit("stopped_run/config.json", lambda record: record["settings"].update(mixup=0.2))
    with pytest.raises(cr.UserError, match="mixup is from a later release"):
        cr.train(released.RUN, "stopped_run")
    with pytest.raises(cr.UserError, match="mixup is from a later release"):
        cr.export_run("stopped_run", "exported")
    edit("results/results.json", lambda record: record.update(remarks="none"))
    assert cr.verify("results", "run")
