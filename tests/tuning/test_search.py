import csv
import dataclasses
import gc

import keras_tuner
import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tf_crobust.store.ownership import OwnedFolder
from tf_crobust.tuning.hypermodel import BetaHyperModel
from tf_crobust.tuning.search import _choose
from tf_crobust.tuning.trials import Candidate

SEARCH = cr.TuneConfig("grid", 2, "rt", min_beta=1, max_beta=4, effort=0.05)


def config(dataset, **changes):
    return support.train_config(dataset, **{"defense": "linf", "epochs": 1, **changes})


def search(**changes):
    return dataclasses.replace(SEARCH, **changes)


def test_a_grid_is_scored_on_validation_and_the_winner_on_test(digits_npz, tmp_path):
    winner = cr.tune(config(digits_npz), SEARCH, tmp_path)
    rows = list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))
    assert [float(row["beta"]) for row in rows] == [1, 4]
    assert winner.trial.score == max(float(row["robust_accuracy"]) for row in rows)
    attacks = cr.AttackConfig(threats=["rt"], effort=0.05)
    again = cr.evaluate_dataset(tmp_path / "best", config=attacks, split="validation")
    assert again.robust_accuracy["rt"] == winner.trial.score
    np.testing.assert_array_equal(winner.results.verdicts["label"], support.digits()[1])
    assert cr.verify(tmp_path / "best" / "results")
    assert (tmp_path / "trials.png").read_bytes().startswith(b"\x89PNG")
    assert cr.tune(config(digits_npz), SEARCH, tmp_path).trial == winner.trial
    with pytest.raises(cr.UserError, match="its objective is rt, not linf"):
        cr.tune(config(digits_npz), search(objective="linf"), tmp_path)


@pytest.mark.slow
def test_hyperband_continues_its_best_run(digits_npz, tmp_path):
    winner = cr.tune(
        config(digits_npz, epochs=2), search(tuner="hyperband", max_trials=3), tmp_path
    )
    short = [trial for trial in winner.trials if trial.epochs == 1]
    assert (len(short), len(winner.trials), winner.trial.epochs) == (2, 3, 2)
    assert next(t for t in short if t.beta == winner.trial.beta).score == max(
        t.score for t in short
    )


@pytest.mark.slow
def test_a_stopped_bayesian_search_resumes_and_frees_each_trials_graphs(
    digits_npz, tmp_path, monkeypatch
):
    built, graphs, build = [], [], BetaHyperModel.build

    def counted(self, hp):
        built.append(self.candidate(hp))
        if len(built) == 2:
            raise KeyboardInterrupt
        graphs.append(sum(isinstance(thing, tf.Graph) for thing in gc.get_objects()))
        return build(self, hp)

    monkeypatch.setattr(BetaHyperModel, "build", counted)
    bayesian = search(tuner="bayesian", max_trials=4, min_beta=0.1, max_beta=30)
    with pytest.raises(KeyboardInterrupt):
        cr.tune(config(digits_npz), bayesian, tmp_path)
    winner = cr.tune(config(digits_npz), bayesian, tmp_path)
    assert built[1] == built[2]
    assert len(set(built)) == len(built) - 1 == len(winner.trials) == 4
    assert graphs[-1] <= graphs[-2]


@pytest.mark.slow
def test_a_diverged_trial_is_survived_without_a_test_split(tmp_path):
    images, labels = support.digits("train", 200)
    np.savez(tmp_path / "data.npz", x_train=images, y_train=labels)
    winner = cr.tune(config(tmp_path / "data.npz"), search(max_beta=1e39), tmp_path / "search")
    assert [trial.status for trial in winner.trials] == ["scored", "diverged"]
    held_out = cr.data.open_source(cr.DataConfig(tmp_path / "data.npz")).first(
        "validation", None, 40
    )
    np.testing.assert_array_equal(winner.results.verdicts["label"], held_out[1][20:])


def test_no_trial_below_the_floor_wins(digits_npz, tmp_path):
    floored = search(tuner="random", max_trials=1, min_clean_accuracy=1, tune_learning_rate=True)
    with pytest.raises(cr.UserError, match="No trial reached --min_clean_accuracy"):
        cr.tune(config(digits_npz), floored, tmp_path)
    [row] = csv.DictReader((tmp_path / "trials.csv").read_text().splitlines())
    assert row["status"] == "below_floor"
    assert 0.005 / 4 <= float(row["learning_rate"]) != 0.005
    assert not (tmp_path / "best").exists()


def test_the_hypermodel_works_in_a_stock_tuner(digits_npz, tmp_path):
    hypermodel = cr.BetaHyperModel(config(digits_npz), tmp_path / "runs", search(tuner="random"))
    tuner = keras_tuner.RandomSearch(
        hypermodel, hypermodel.objective, 1, seed=1, directory=tmp_path
    )
    tuner.search(verbose=0)
    [run] = (tmp_path / "runs").glob("trials/*/run")
    assert 1 <= tuner.get_best_hyperparameters()[0]["beta"] <= 4
    support.assert_same_arrays(
        tuner.get_best_models()[0].network.get_weights(), support.weights_of(run)
    )


def test_a_network_that_gives_one_answer_scores_below_any_other(digits_npz, tmp_path):
    search = cr.TuneConfig(objective="linf", num_examples=40, effort=0.01)
    hypermodel = cr.BetaHyperModel(support.train_config(digits_npz), tmp_path, search)
    (network := support.digit_network()).layers[-1].kernel.assign(np.zeros((24, 10), "f"))
    trial = hypermodel._scored(Candidate(1.0, 0.1, 1), network)
    assert (trial.status, trial.score < 0 < trial.clean_accuracy) == ("collapsed", True)
    dataclasses.replace(trial, epochs=hypermodel.plan.config.epochs).save(tmp_path)
    with pytest.raises(cr.UserError, match="Every full trial gives one answer"):
        _choose(hypermodel, OwnedFolder(tmp_path))


def test_with_chosen_errors_a_trial_pays_for_its_false_alarms(digits_npz, tmp_path):
    search = cr.TuneConfig(objective="linf", num_examples=40, effort=0.01)
    config = support.train_config(digits_npz, errors=["3:*", "5:*"])
    hypermodel = cr.BetaHyperModel(config, tmp_path, search)
    (network := support.digit_network()).layers[-1].bias.assign_add(
        np.float32(np.arange(10) == 3) * 6
    )
    trial, (images, labels) = (
        hypermodel._scored(Candidate(1.0, 0.1, 1), network),
        hypermodel.validation[:2],
    )
    is_right = network(images / 255).numpy().argmax(1) == labels
    assert trial.clean_accuracy == is_right.mean()
    assert 0 < trial.score == trial.robust_accuracy * is_right[~np.isin(labels, (3, 5))].mean()
