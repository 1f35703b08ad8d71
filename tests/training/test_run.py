import csv
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tests.processes import Verb
from tests.support import train_config
from tf_crobust.errors import DivergedError
from tf_crobust.runtime import compat
from tf_crobust.store import files, jobs
from tf_crobust.training import checkpoints, recipes
from tf_crobust.training.plan import make_plan
from tf_crobust.training.run import run_plan


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_leaves_its_history_in_csv_and_tensorboard(finished_run):
    rows = list(csv.DictReader((finished_run / "history.csv").read_text().splitlines()))
    assert [row["step"] for row in rows] == ["10", "20", "30", "40"]
    assert float(rows[-1]["val_accuracy"]) > 0.6
    [log] = (finished_run / "tensorboard").iterdir()
    events = map(
        tf.compat.v1.Event.FromString, tf.data.TFRecordDataset(str(log)).as_numpy_iterator()
    )
    logged = [
        value.simple_value for e in events for value in e.summary.value if value.tag == "loss"
    ]
    assert logged == pytest.approx([float(row["loss"]) for row in rows])


def test_another_runs_folder_is_refused_and_untouched(finished_run, digits_npz, tmp_path):
    before = snapshot(finished_run)
    with pytest.raises(cr.UserError, match="its beta is 1.0, not 6.0"):
        cr.train(train_config(digits_npz, epochs=4, beta=6.0), finished_run)
    assert snapshot(finished_run) == before
    (tmp_path / "model.keras").write_text("mine")
    with pytest.raises(cr.UserError, match="already holds model.keras"):
        cr.train(train_config(digits_npz), tmp_path)


def test_a_folder_in_use_is_refused(digits_npz, tmp_path):
    with jobs.locked(tmp_path):
        code, output = Verb("train", *support.train_flags(digits_npz, tmp_path)).finish()
    assert code == 1
    assert "Another process" in output


def test_a_truncated_checkpoint_is_passed_over(finished_run, digits_npz, tmp_path, caplog):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    (folder / "model.keras").unlink()
    latest = max((folder / "checkpoints").iterdir())
    latest.write_bytes(latest.read_bytes()[:5000])
    with caplog.at_level("INFO", "tf_crobust"):
        cr.train(train_config(digits_npz, epochs=4), folder)
    assert "Resuming from step 30" in caplog.text
    support.assert_same_arrays(support.weights_of(folder), support.weights_of(finished_run))


def test_an_unfinished_run_exports_and_a_nan_keeps_its_checkpoint(digits_npz, tmp_path):
    plan = make_plan(train_config(digits_npz, defense="natural"))
    paused = run_plan(plan, plan.build_model(), tmp_path / "run", stop_epoch=1)
    poisoned = plan.build_model()
    poisoned.weight_decay = float("nan")
    with pytest.raises(DivergedError, match="step 10 is kept"):
        run_plan(plan, poisoned, tmp_path / "run")
    support.assert_same_arrays(
        checkpoints.load_latest(tmp_path / "run").weights, paused.get_weights()
    )
    with pytest.raises(cr.UserError, match=f"give --network={support.NETWORK}"):
        cr.export_run(tmp_path / "run", tmp_path / "export")
    assert cr.export_run(tmp_path / "run", tmp_path / "export", support.NETWORK) == 10
    images = np.float32(support.digits()[0] / 255)
    served = tf.saved_model.load(str(tmp_path / "export"))
    np.testing.assert_allclose(served.serve(images), paused(images), atol=1e-5)


def test_fine_tuning_starts_from_the_given_weights(finished_run, digits_npz):
    plan = make_plan(train_config(digits_npz, network=None, init_from=str(finished_run)))
    support.assert_same_arrays(
        plan.build_model().network.get_weights(), support.weights_of(finished_run)
    )


def test_warps_in_the_pipeline_train_as_those_on_the_device(digits_npz, tmp_path):
    trained = [
        cr.train(
            train_config(digits_npz, defense="rt", epochs=1, rt_candidates=place), tmp_path / place
        )
        for place in ("device", "pipeline")
    ]
    support.assert_same_arrays(*(network.get_weights() for network in trained), atol=2e-3)


def test_a_run_and_its_results_can_live_in_another_file_system(digits_npz):
    cr.train(train_config(digits_npz, defense="natural"), "ram://bucket/run")
    config = cr.AttackConfig(["pgd"])
    cr.evaluate_dataset("ram://bucket/run", config=config, output_dir="ram://bucket/results")
    assert "report.html" in files.names_in("ram://bucket/results")
    assert cr.verify("ram://bucket/results")


def test_a_run_of_another_keras_is_refused_and_untouched(finished_run, digits_npz, tmp_path):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    (folder / "model.keras").unlink()
    record = json.loads((folder / "config.json").read_text())
    record["started_with"]["keras"] = "2.15.0" if compat.KERAS_3 else "3.16.0"
    (folder / "config.json").write_text(json.dumps(record))
    before = snapshot(folder)
    with pytest.raises(cr.UserError, match="begun under Keras"):
        cr.train(train_config(digits_npz, epochs=4), folder)
    assert snapshot(folder) == before


def test_a_later_format_is_refused(finished_run, tmp_path):
    record = json.loads((finished_run / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**record, "format": 2}))
    with pytest.raises(cr.UserError, match="later release"):
        cr.export_run(tmp_path, tmp_path / "export")


@pytest.mark.parametrize(
    ("shape", "epsilon", "expected", "rates"),
    [
        (
            (28, 28, 1),
            0.3,
            ("small_cnn", 100, 40, 0.01, 0),
            {54: 1e-2, 55: 1e-3, 75: 1e-4, 90: 1e-5},
        ),
        ((32, 32, 3), 0.031, ("wrn-34-10", 76, 10, 0.007, 2e-4), {1: 0.1, 74: 0.1, 75: 0.01}),
    ],
)
def test_the_paper_recipe_is_the_papers(shape, epsilon, expected, rates):
    bare = cr.TrainConfig(cr.DataConfig("any"), cr.ThreatModel(epsilon), recipe="paper")
    full = recipes.fill_in(bare, shape, 50_000)
    assert (
        full.network,
        full.epochs,
        full.pgd_steps,
        full.pgd_step_size,
        full.weight_decay,
    ) == expected
    schedule = recipes.recipe_of(full).schedule(full.learning_rate, shape[2] > 1, 10 * full.epochs)
    for epoch, rate in rates.items():
        first_and_last = [float(schedule(10 * epoch - back)) for back in (10, 1)]
        assert first_and_last == pytest.approx([rate] * 2)


def test_tensorboard_gets_points_within_an_epoch(finished_run):
    [log] = (finished_run / "tensorboard").iterdir()
    events = list(tf.compat.v1.train.summary_iterator(str(log)))
    steps = [e.step for e in events for value in e.summary.value if value.tag == "batch_loss"]
    assert steps == list(range(5, 41, 5))
    assert "robust" not in (finished_run / "history.csv").read_text()
