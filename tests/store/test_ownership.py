"""Whatever else an output folder holds, no job changes or removes it."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_crobust as cr
from tests import support
from tf_crobust.store import files, legacy, saving
from tf_crobust.store.ownership import OwnedFolder
from tf_crobust.training.plan import make_plan
from tf_crobust.training.run import run_plan
from tf_crobust.workflows import demo

BYSTANDERS = [
    *(".git/HEAD", ".env", ".lock", ".chapter1.draft", ".notes.20261228.draft"),
    *("notes.txt", "workers/payroll.csv"),
]
HIDDEN = [name for name in BYSTANDERS if name.startswith(".")]
# Files of the names, or in the folders, that some job writes.
IN_THE_WAY = [
    *("report.html", "figure1.png", "table.csv", "theory.png", "model.keras", "history.csv"),
    *("config.json", "results.json", "report.json", "verdicts.npz", "saved_model.pb"),
    *("progress/mine.txt", "witnesses/pgd.npz", "checkpoints/step-000000001.npz"),
    *("saved_model/notes.txt", "variables/mine.txt", "trials.csv", "best/model.keras"),
]
PGD = cr.AttackConfig(["pgd"], pgd_steps=2)


@pytest.fixture(scope="module")
def verbs(digits_npz, finished_run, tmp_path_factory):
    results = tmp_path_factory.mktemp("results")
    cr.evaluate_dataset(finished_run, config=PGD, output_dir=results)
    brief = support.train_config(digits_npz, defense="linf", epochs=1, train_examples=40)
    search = cr.TuneConfig("grid", 1, "rt", num_examples=2, effort=0.01)
    study = cr.StudyConfig(("natural",), num_examples=1, effort=0.01, stability_examples=0)
    theorem = cr.TheoryConfig(8, swaps=(1,), train_examples=20, test_examples=20)
    natural = support.train_config(brief.data, defense="natural", epochs=1)
    return {
        "train": lambda folder: cr.train(brief, folder),
        "export": lambda folder: cr.export_run(finished_run, folder),
        "evaluate": lambda folder: cr.evaluate_dataset(finished_run, config=PGD, output_dir=folder),
        "report": lambda folder: cr.compare([results], folder),
        "theory": lambda folder: cr.theory.run_theory(theorem, folder),
        "tune": lambda folder: cr.tune(brief, search, folder),
        "study": lambda folder: cr.run_study(natural, study, folder),
    }


@contextlib.contextmanager
def planted(folder, names):
    """Files that must be as they were afterwards. Those that are there already are left out."""
    paths = [Path(folder, name) for name in names if not Path(folder, name).exists()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"mine: {path.name}")
    yield
    assert [path.read_text() for path in paths] == [f"mine: {path.name}" for path in paths]


@pytest.mark.slow
@pytest.mark.parametrize(
    "verb", ["train", "export", "evaluate", "report", "theory", "tune", "study"]
)
def test_foreign_files_outlive_every_verb(verbs, verb, tmp_path):
    with planted(tmp_path, HIDDEN if verb == "export" else BYSTANDERS):
        verbs[verb](tmp_path)

    @settings(max_examples=6)
    @given(st.sets(st.sampled_from(IN_THE_WAY), min_size=2), st.booleans())
    def planted_before_or_between_runs(names, after_a_run):
        with tempfile.TemporaryDirectory() as scratch:
            folder = tmp_path if after_a_run else scratch
            new = [Path(folder, name) for name in names if not Path(folder, name).exists()]
            with planted(folder, names), contextlib.suppress(cr.UserError):
                verbs[verb](folder)
            for path in new:
                path.unlink()

    planted_before_or_between_runs()


def test_the_demo_keeps_a_page_that_it_did_not_write(tmp_path):
    with planted(tmp_path, ["report.html", "natural/notes.txt"]):  # noqa: SIM117
        with pytest.raises(cr.UserError, match="already holds report.html"):
            demo.run_demo(tmp_path, 1, 64, 1)


def test_a_demo_without_a_ledger_is_known_by_the_model_on_its_page(tmp_path):
    record = {"format": 1, "settings": {}, "fingerprints": {"model_fingerprint": "files:12ab"}}
    files.write_json(tmp_path / "natural/results/results.json", record)
    for page, is_ours in (("Model files:12ab; digits", True), ("Model files:99; mine", False)):
        (tmp_path / "report.html").write_text(page)
        assert legacy.has_demo_page(tmp_path) == is_ours


def test_files_put_into_a_stopped_run_stay(digits_npz, tmp_path):
    plan = make_plan(support.train_config(digits_npz, defense="natural", epochs=4))
    run_plan(plan, plan.build_model(), tmp_path, stop_epoch=1)
    with planted(tmp_path, ["saved_model/notes.txt", "checkpoints/step-000000001.npz"]):
        run_plan(plan, plan.build_model(), tmp_path)
    assert (tmp_path / "saved_model" / "saved_model.pb").exists()


def export(path, scale=1):
    network = support.digit_network()
    network.set_weights([scale * array for array in network.get_weights()])
    cr.Natural(network).export(path)


def served(path):
    model = tf.saved_model.load(str(path))
    return model.serve(np.ones((1, *support.SHAPE), np.float32)).numpy()


def test_an_export_replaces_ours_through_a_link_and_never_a_strangers(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with planted(tmp_path / "real", HIDDEN):
        export(tmp_path / "link")
        with planted(tmp_path / "real", ["README.md"]):
            export(tmp_path / "link", scale=0)
    assert (tmp_path / "link").is_symlink()
    assert not served(tmp_path / "real").any()
    tf.saved_model.save(tf.Module(), str(tmp_path / "theirs"))
    with pytest.raises(cr.UserError, match="did not write"):
        export(tmp_path / "theirs")


@pytest.mark.parametrize(("operation", "call"), [("copy", 2), ("rename", 2), ("rename", 8)])
def test_an_export_that_fails_leaves_the_old_one(operation, call, tmp_path, monkeypatch):
    export(tmp_path)
    before, real, calls = served(tmp_path), getattr(files.gfile, operation), []

    def failing(*args, **options):
        calls.append(args)
        if len(calls) == call:
            raise OSError("No space left on device")
        real(*args, **options)

    monkeypatch.setattr(files.gfile, operation, failing)
    with pytest.raises(cr.UserError, match="No space left"):
        export(tmp_path, scale=0)
    np.testing.assert_array_equal(served(tmp_path), before)


def test_only_our_own_drafts_are_swept(tmp_path):
    owned = OwnedFolder(tmp_path)
    owned.claim(saving.KERAS_FILE)
    (tmp_path / ".model.keras.0badf00d.draft").touch()
    with planted(tmp_path, HIDDEN):
        owned.sweep_drafts()
    assert not list(tmp_path.glob(".model*"))
