"""Hardening hands back a better model or none, and any run notices a collapse."""

import dataclasses
import json
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from scipy import special

import tf_crobust as cr
from tests import support
from tf_crobust.defenses.base import FEW_STEPS, PGD_ALONE, WEAK_ATTACK
from tf_crobust.errors import DivergedError
from tf_crobust.runtime import compat
from tf_crobust.training import checkpoints, class_balance
from tf_crobust.training.guard import Guard, Verdicts
from tf_crobust.training.plan import make_plan
from tf_crobust.training.run import run_plan
from tf_crobust.training.supervisor import Supervisor

needs_keras_3 = pytest.mark.skipif(not compat.KERAS_3, reason="It shows nothing new under Keras 2")
LABELS = np.repeat([0, 1], [105, 15])


def guard_of(clean=None):
    clean, even = np.ones(120, bool) if clean is None else clean, np.full(120, 1 / 120)
    return Guard(Verdicts(clean, ~np.ones(120, bool)), LABELS, even, even, 0.05, ["ok", "defect"])


def wrong_on(rows):
    clean = ~np.isin(np.arange(120), rows)
    return Verdicts(clean, clean)


def test_a_rare_class_that_fell_is_a_loss_though_the_total_is_within_the_limit():
    guard, fallen = guard_of(), wrong_on([117, 118, 119])
    assert guard.loss(wrong_on([0, 1, 2, 3, 119])) is None
    assert guard.loss(fallen) == "the class defect fell from 15 to 12 of 15 clean images"
    assert "100.0% to 94.2%" in guard.loss(wrong_on(range(7)))
    assert guard.next_offsets(fallen, np.zeros(2)) @ [1, -1] > 0
    assert guard.next_clean_share(wrong_on([0]), 0) == 0 < guard.next_clean_share(fallen, 0)


def test_an_original_that_saw_the_validation_images_is_held_to_its_figure_on_others():
    guard, unseen = guard_of(), guard_of(wrong_on(range(12)).clean)
    assert guard.was_trained_on(unseen)
    assert not guard.was_trained_on(guard_of(wrong_on([0]).clean))
    assert guard.knowing(unseen).loss(wrong_on(range(17))) is None
    assert "90.0% to 84.2%" in guard.knowing(unseen).loss(wrong_on(range(19)))
    assert "defect" in guard.knowing(unseen).loss(wrong_on([117, 118, 119]))


def test_false_alarms_under_random_changes_are_a_loss_that_clean_images_cannot_mend():
    right = np.ones(120, bool)
    guard = dataclasses.replace(guard_of(), original=Verdicts(right, ~right, right))
    alarmed = Verdicts(right, LABELS == 1, LABELS == 1)
    assert "randomly changed images fell from 100.0% to 12.5%" in guard.loss(alarmed)
    assert guard.next_clean_share(alarmed, 0) == 0
    assert guard.next_offsets(alarmed, np.zeros(2)) @ [1, -1] < 0


def test_one_image_more_is_no_gain():
    assert not guard_of().has_gained(wrong_on(range(119)))
    assert guard_of().has_gained(wrong_on(range(117)))


@given(st.lists(st.integers(20, 1000), min_size=2, max_size=6))
def test_balanced_classes_weigh_alike_and_leave_the_size_of_the_loss(counts):
    counts = np.array([*counts, 2 * max(counts)])
    weights = class_balance.class_weights(["balanced"], counts, len(counts))
    np.testing.assert_allclose(weights * counts, counts.mean())


@pytest.mark.parametrize("given_weights", [{"defect": 3}, [1, 3], ["ok:2", "1:6"]])
def test_class_weights_by_name_or_in_order(given_weights):
    config = support.train_config("unread.npz", class_weights=given_weights)
    found = class_balance.class_weights(config.class_weights, np.array([1, 1]), ["ok", "defect"])
    np.testing.assert_allclose(found, [0.5, 1.5])


@pytest.mark.parametrize(
    "texts", [["1"], ["1", "x"], ["1", "-1"], ["ok:nan"], ["dent:2"], ["even"]]
)
def test_other_class_weights_are_refused(texts):
    with pytest.raises(cr.UserError, match="--class_weights takes|no class 'dent'"):
        class_balance.class_weights(texts, np.array([1, 1]), ["ok", "defect"])


def test_the_offsets_of_a_calibrated_model_undo_its_prior():
    draws = np.random.default_rng(0)
    logit = draws.normal(-2, 1, 100_000)
    labels = (draws.random(len(logit)) < special.expit(logit)).astype(int)
    weights = 0.5 / np.bincount(labels)[labels]
    offsets = class_balance.neutral_offsets(np.stack([0 * logit, logit], 1), labels, weights)
    np.testing.assert_allclose(np.diff(offsets), -special.logit(labels.mean()), rtol=0.05)


@pytest.fixture
def parts(tmp_path, monkeypatch):
    """One image in eight has a red spot. A frozen base sees it, and also reads pure noise."""
    monkeypatch.chdir(tmp_path)
    draws, labels = np.random.default_rng(0), (np.arange(800) % 8 == 0).astype(int)
    images = draws.normal(0.5, 0.005, (800, 4, 4, 3)).astype(np.float32)
    images[labels == 1, 1, 1, 0] += 0.2
    np.savez("parts.npz", x_train=images, y_train=labels, x_test=images[:8], y_test=labels[:8])
    kernel = draws.choice([-2.0, 2.0], (48, 1))
    kernel[15] = 30
    base = keras.Sequential(
        [keras.Input((4, 4, 3)), layers.Rescaling(1, -0.5), layers.Flatten(), layers.Dense(1)]
    )
    base.set_weights([kernel, np.array([-3.0])])
    base.trainable = False
    keras.Sequential([keras.Input((4, 4, 3)), base, layers.Activation("sigmoid")]).save(
        "team.keras"
    )
    with support.unoptimised():
        yield images, labels


def hardening(**changes):
    settings = {"init_from": "team.keras", "epochs": 4, "learning_rate": 0.02, "input_range": 1}
    return cr.TrainConfig(
        cr.DataConfig("parts.npz"), cr.ThreatModel(0.03, 0, 0), **settings | changes
    )


def robust_by_class(path, images, labels, threshold=0.5):
    """In closed form, as the model is linear."""
    kernel, bias = keras.models.load_model(path).get_weights()
    logits = (
        (images.reshape(len(images), -1) - 0.5) @ kernel[:, 0] + bias - special.logit(threshold)
    )
    stands = (2 * labels - 1) * logits > 0.03 * abs(kernel).sum()
    return np.bincount(labels, stands) / np.bincount(labels)


@needs_keras_3
def test_a_frozen_base_is_hardened_and_given_back_frozen_and_resuming_changes_nothing(parts):
    cr.train(config := hardening(threshold=0.2), "run")
    before, after = (robust_by_class(f, *parts, 0.2) for f in ("team.keras", "run/drop_in.keras"))
    assert before.min() < 0.1 < 0.9 < after.min()
    assert not keras.models.load_model("run/drop_in.keras").trainable_weights
    record = json.loads(Path("run/config.json").read_text())
    assert record["settings"]["defense"] == "joint"
    plan = make_plan(config)
    run_plan(plan, plan.build_model(), "paused", stop_epoch=2)
    assert (
        cr.export_run("paused", "best") == checkpoints.load_latest("paused").supervision.kept_step
    )
    cr.train(config, "paused")
    support.assert_same_arrays(
        *(
            keras.models.load_model(f"{run}/drop_in.keras").get_weights()
            for run in ("run", "paused")
        )
    )
    with pytest.raises(cr.UserError, match="Every layer of the network is frozen"):
        cr.train(hardening(keep_frozen=True), "frozen")


@needs_keras_3
def test_a_run_that_gains_nothing_gives_no_model(parts, tmp_path):
    config = hardening(learning_rate=1e-9, epochs=1)
    for _ in range(2):
        with pytest.raises(cr.NoGainError, match="No checkpoint was clearly more robust"):
            cr.train(config, "run")
    assert not [*tmp_path.glob("run/*.keras"), *tmp_path.glob("run/saved_model")]
    with pytest.raises(cr.NoGainError):
        cr.export_run("run", "exported")
    with pytest.raises(cr.UserError, match="needs validation images"):
        cr.train(hardening(validation_examples=0), "unchecked")


@needs_keras_3
def test_a_model_that_fails_on_the_test_images_is_never_exported(parts, tmp_path):
    """The test images differ where hardening stops looking, and some are wrong from the start."""
    images, labels = parts
    kernel = keras.models.load_model("team.keras").get_weights()[0].reshape(4, 4, 3)
    unseen, answers = images[:200].copy(), labels[:200].copy()
    unseen[40:160] += 0.06 * np.sign(kernel) * (abs(kernel) < 3)
    answers[:20], answers[40:160] = 1 - answers[:20], 1
    np.savez("parts.npz", x_train=images, y_train=labels, x_test=unseen, y_test=answers)
    plan = make_plan(config := hardening())
    run_plan(plan, plan.build_model(), "run", stop_epoch=3)
    with pytest.raises(cr.NoGainError, match=r"by step \d+ of .* On test images"):
        cr.export_run("run", "exported")
    for ending in (lambda: cr.train(config, "run"), lambda: cr.export_run("run", "exported")):
        with pytest.raises(cr.NoGainError, match="model, so none was written. On test images"):
            ending()
    assert not [*tmp_path.glob("run/*.keras"), *tmp_path.glob("exported")]


def figures_of(plan, answers, few_steps=0.5, pgd=0.45):
    right, order = answers == plan.validation.labels, np.linspace(0, 1, len(answers))
    known = {
        "accuracy": right,
        WEAK_ATTACK: right,
        FEW_STEPS: order < few_steps,
        PGD_ALONE: order < pgd,
    }
    return known | {"logits": np.eye(10)[answers]}


def test_a_run_goes_back_when_it_collapses_and_stops_if_that_does_not_help(digits_npz):
    plan = make_plan(support.train_config(digits_npz, epochs=100))
    supervisor, labels = Supervisor(plan, None), plan.validation.labels
    assert supervisor.review(10, figures_of(plan, 0 * labels), ["untrained"]) is None
    assert supervisor.review(200, figures_of(plan, labels), ["sound"]) is None
    assert supervisor.review(210, figures_of(plan, labels, 0.6, 0.1), ["overfitted"]) == ["sound"]
    assert supervisor.state.takes_more_steps
    for step in (220, 230, 240):
        assert supervisor.review(step, figures_of(plan, 0 * labels), ["constant"]) == ["sound"]
    with pytest.raises(DivergedError, match="one answer to every image"):
        supervisor.review(250, figures_of(plan, 0 * labels), ["constant"])


def test_hardening_goes_back_only_from_one_answer_twice_in_a_row_or_at_its_end(parts):
    plan = make_plan(hardening(epochs=100))
    supervisor = Supervisor(plan, None, checkpoints.Supervision(has_learnt=True), ["original"])
    constant = figures_of(plan, 0 * plan.validation.labels)
    steps = (10, 20, 30, 40, 50)
    assert [supervisor.review(step, constant, ["constant"]) for step in steps] == [
        None,
        ["original"],
        None,
        ["original"],
        None,
    ]
    supervisor.state.was_constant = False
    assert supervisor.review(plan.total_steps, constant, ["constant"]) == ["original"]


def test_a_run_whose_weights_are_wrecked_recovers(digits_npz, tmp_path):
    config = support.train_config(
        digits_npz, defense="natural", network="tests.tiny_networks:smooth", epochs=13
    )
    plan = make_plan(config)
    run_plan(plan, plan.build_model(), tmp_path, stop_epoch=11)
    wrecked = checkpoints.load_latest(tmp_path)
    wrecked.weights[-1][0] = 1e3
    checkpoints.save(tmp_path, wrecked)
    images, labels = support.digits()
    assert np.mean(np.argmax(cr.train(config, tmp_path)(images / 255), 1) == labels) > 0.5
    assert checkpoints.load_latest(tmp_path).supervision.collapses == 1
