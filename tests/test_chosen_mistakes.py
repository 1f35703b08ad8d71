"""A threshold and chosen errors, against a linear model's closed forms."""

import dataclasses
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize, special

import tf_crobust as cr
from tests import support
from tests.attacks.test_closed_forms import linear
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.loading import load
from tf_crobust.proofs.certification import faults_of_proofs
from tf_crobust.threat import ThreatModel

NOISE = ThreatModel(0.04, 0, 0)
HEADS = {
    "logit": lambda z: z[:, 1:],
    "sigmoid": lambda z: tf.sigmoid(z[:, 1:]),
    "logits": lambda z: z + 3,
    "softmax": tf.nn.softmax,
    "log_softmax": tf.nn.log_softmax,
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def model_of(classes, head=lambda z: z):
    weights, bias = linear(classes)[:2]
    return lambda images: head(tf.reshape(images, [-1, len(weights)]) @ weights + bias)


def evaluate(model, classes=2, attacks=("standard",), threat=NOISE, **options):
    with support.unoptimised():
        options = {"threats": ["linf"], "effort": 0.1, "input_range": 1, **options}
        return cr.evaluate(model, *linear(classes)[2:], threat, attacks, **options)


def stands_at(threshold, epsilon):
    weights, bias, images, labels = linear(2)
    towards_error = np.sign(weights[:, 1]) * (1 - 2 * labels[:, None])
    worst = np.clip(images.reshape(len(labels), -1) / 255 + epsilon * towards_error, 0, 1)
    return (special.expit(worst @ weights[:, 1] + bias[1]) > threshold) == labels


@functools.cache
def best_margins(classes, target, epsilon):
    """For each image of another class, how far the target can be put ahead: a linear program."""
    weights, bias, images, labels = linear(classes)
    others = np.arange(classes) != target
    rows = np.c_[(weights[:, others] - weights[:, [target]]).T, np.ones(classes - 1)]
    margins = []
    for image in images[labels != target].reshape(-1, len(weights)) / 255:
        box = [*np.clip([image - epsilon, image + epsilon], 0, 1).T, (None, None)]
        lead = np.r_[np.zeros(len(weights)), -1]
        margins.append(-optimize.linprog(lead, rows, bias[target] - bias[others], bounds=box).fun)
    return np.array(margins)


@pytest.mark.parametrize(
    ("head", "threshold"),
    [
        ("sigmoid", 0.7),
        slow("logits", 0.7),
        slow("logit", 0.2),
        slow("softmax", 0.2),
        slow("log_softmax", 0.3),
    ],
)
def test_attacks_and_proofs_meet_the_closed_form_at_a_threshold(head, threshold):
    model = model_of(2, HEADS[head])
    found = evaluate(model, attacks=["pgd"], threshold=threshold, certify=True, attack_proved=True)
    expected = stands_at(threshold, NOISE.epsilon)
    assert (expected != stands_at(0.5, NOISE.epsilon)).any()
    np.testing.assert_array_equal(found.verdicts["clean"], stands_at(threshold, 0))
    np.testing.assert_array_equal(found.verdicts["pgd"], expected)
    np.testing.assert_array_equal(found.verdicts["certified_linf"], expected)
    assert cr.verify(found, model, *linear(2)[2:])


@pytest.mark.slow
@pytest.mark.parametrize("library", ["keras", "torch", "onnx"])
def test_every_back_end_follows_the_threshold(library, tmp_path):
    weights, bias = (part[..., 1:] for part in linear(2)[:2])
    if library == "keras":
        layers = keras.layers.Flatten(), keras.layers.Dense(1, "sigmoid")
        model = keras.Sequential([keras.Input(support.SHAPE), *layers])
        model.set_weights([weights, bias])
    else:
        torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnx")
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(196, 1), torch.nn.Sigmoid())
        model.load_state_dict({"1.weight": torch.tensor(weights.T), "1.bias": torch.tensor(bias)})
    if library == "onnx":
        axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}, "dynamo": False}
        torch.onnx.export(model, (torch.zeros(2, 1, 14, 14),), path := tmp_path / "a.onnx", **axes)
        model = path
    verdicts = evaluate(model, threshold=0.2, certify=True, attack_proved=True).verdicts
    for name in ("robust_linf", "certified_linf"):
        np.testing.assert_array_equal(verdicts[name], stands_at(0.2, NOISE.epsilon))


def test_a_threshold_that_a_run_has_built_in_is_not_applied_twice():
    built_in = model_of(2, lambda z: z - np.float32([0, special.logit(0.2)]))
    run = dataclasses.replace(load(built_in), record={"drop_in": {"threshold": 0.2}})
    for given, meant in ((None, 0.2), (0.2, 0.2), (0.8, 0.8)):
        found = evaluate(run, attacks=["none"], threshold=given)
        assert found.settings["threshold"] == meant
        np.testing.assert_array_equal(found.verdicts["clean"], stands_at(meant, 0))


def test_missed_defects_match_the_closed_form_and_are_stored_with_both_settings(tmp_path):
    model, (images, labels) = model_of(2, HEADS["sigmoid"]), linear(2)[2:]
    data = tmp_path / "parts.npz"
    np.savez(data, x_test=images, y_test=labels)

    def run(errors="defect:ok", threshold=0.2):
        config = cr.AttackConfig(threats=["linf"], effort=0.1, curves=["epsilon"], errors=errors)
        given = {"dataset": data}, {"epsilon": 0.08}, config, cr.ModelConfig(1, threshold=threshold)
        with support.unoptimised():
            return cr.evaluate_dataset(
                model,
                *given,
                class_names=["ok", "defect"],
                num_examples=20,
                output_dir=tmp_path / "a",
            )

    found, places = run(), np.flatnonzero(labels == 1)[:20]
    np.testing.assert_array_equal(found.to_dataframe().index_in_split, places)
    for budget, accuracy in zip(
        *map(found.curves["epsilon"].get, ("budget", "accuracy")), strict=True
    ):
        assert accuracy == stands_at(0.2, budget)[places].mean()
    assert 0 < found.searched["linf"] == stands_at(0.2, 0.08)[places].mean() < 1
    assert set(found.details["linf_predicted"][~found.verdicts["robust_linf"]]) == {0}
    assert (found.settings["errors"], found.settings["threshold"]) == (("1:0",), 0.2)
    assert "other_classes" in [finding.kind for finding in found.findings]
    assert cr.verify(tmp_path / "a", model)
    assert run("1:0").figures == found.figures
    for changed, name in (({"threshold": 0.3}, "threshold"), ({"errors": "1:*"}, "errors")):
        with pytest.raises(cr.UserError, match=f"its {name} is"):
            run(**changed)
    for edit in ({"threshold": 0.1}, {"errors": None}):
        edited = dataclasses.replace(found, settings=found.settings | edit)
        assert not cr.verify(edited, model)
        assert f"differ in their {[*edit][0]}" in str(cr.check(edited, baseline=found))


def test_a_score_at_the_threshold_or_nan_is_wrong_and_a_proof_needs_more_than_rounding():
    at = np.float32(0.2)
    scores = np.float32([np.nextafter(at, 0), at, np.nextafter(at, 1), np.nan] * 2)
    images, labels = np.linspace(0, 0.7, 8).reshape(8, 1, 1, 1), np.repeat([0, 1], 4)

    def lookup(x):
        return tf.gather(scores, tf.cast(tf.round(10 * x[:, 0, 0]), tf.int32) % 8)

    config = cr.ModelConfig(threshold=0.2)
    judge = Classifier(load(lookup), config, np.float32(images), labels).judge()
    is_right = judge.criterion.margin(judge.decide(np.float32(images)), labels) < 0
    assert np.flatnonzero(is_right).tolist() == [0, 6]
    # Both logits are clearly apart from the threshold's, but their sigmoids round to it.
    for threshold in (1 - 2e-7, 1e-7):
        middle, side = special.logit(threshold), [0, 1, 0, 1]
        images = np.float32([0.49, 0.51, 0, 1]).reshape(4, 1, 1, 1)

        def steep(x, middle=middle):
            return tf.sigmoid(10 * x[:, 0, 0] + np.float32(middle - 5))

        proofs = cr.certify(
            steep, images, side, ThreatModel(0, 0, 0), ["linf"], threshold=threshold, input_range=1
        )
        is_far = [False, False, threshold > 0.5, threshold < 0.5]
        assert proofs.proved["linf"].tolist() == is_far


def test_the_checker_rejects_proofs_that_were_made_for_another_threshold():
    model, (images, labels) = model_of(2), linear(2)[2:]
    proofs = evaluate(model, attacks=["none"], threshold=0.2, certify=True).proofs
    other = Classifier(load(model), cr.ModelConfig(threshold=0.5), images, labels)
    lost = (stands_at(0.2, NOISE.epsilon) & ~stands_at(0.5, NOISE.epsilon)).sum()
    [fault] = faults_of_proofs(proofs, other, images, labels, NOISE)
    assert f"{lost} proof(s) fail" in fault


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (model_of(3), {"threshold": 0.2}, "the model has 3 classes"),
        (model_of(2, tf.sigmoid), {"threshold": 0.2}, "do not add up to 1"),
        (
            model_of(2, HEADS["sigmoid"]),
            {"threshold": 1e-9, "input_range": None},
            "Check --threshold",
        ),
        (model_of(3), {"errors": "2:0"}, "None of the 60 examples"),
        (model_of(2), {"errors": "defect:ok"}, "--class_names"),
        (
            model_of(2, lambda z: tf.sigmoid(z[:, 1:] @ np.float32([[-1, 1]]))),
            {"threshold": 0.2, "certify": True},
            "no softmax makes",
        ),
    ],
)
def test_settings_without_a_meaning_are_refused(model, options, message):
    with pytest.raises(cr.UserError, match=message):
        evaluate(model, **options)


def test_a_cautious_threshold_is_no_wrong_scale_and_hides_none():
    sigmoid = model_of(2, lambda z: tf.sigmoid(z[:, 1:]))
    found = evaluate(sigmoid, attacks=["none"], threshold=0.05, input_range=None)
    assert found.accuracy["clean"] == stands_at(0.05, 0).mean() < 0.75
    with pytest.raises(cr.UserError, match="--input_range"):
        evaluate(lambda x: sigmoid(x * 0.004), attacks=["none"], threshold=0.3, input_range=None)


def test_a_model_that_always_raises_the_alarm_passes_no_gate():
    found = evaluate(model_of(2, lambda z: z[:, 1:] + 50), attacks=["none"], errors="1:0")
    assert found.accuracy["clean"] == 1
    assert not cr.check(found, {"clean": 0.5})


class Ascent(cr.Attack):
    """It knows nothing of chosen errors."""

    threat = "linf"

    def run(self, model, images, labels, threat):
        points = images
        for size in (1, 0.5, 0.3, 0.2, 0.1):
            with tf.GradientTape() as tape:
                tape.watch(points)
                loss = keras.losses.sparse_categorical_crossentropy(labels, model(points), True)
            points += size * threat.epsilon * tf.sign(tape.gradient(loss, points))
            points = tf.clip_by_value(points, images - threat.epsilon, images + threat.epsilon)
            points = tf.clip_by_value(points, 0, 1)
        return tf.zeros([len(images), 3]), points


@pytest.mark.parametrize(("classes", "target", "epsilon"), [slow(3, 2, 0.08), (10, 8, 0.18)])
def test_attacks_aimed_at_one_class_match_the_linear_program(classes, target, epsilon):
    threat, (images, labels) = ThreatModel(epsilon, 0, 0), linear(classes)[2:]
    attacks, model = ["standard", "apgd", "aaa", "pgd", Ascent()], model_of(classes)
    options = {"errors": f"*:{target}", "certify": True, "attack_proved": True, "effort": 0.3}
    found = evaluate(model, classes, attacks, threat, **options)
    expected, verdicts = best_margins(classes, target, epsilon) < 0, found.verdicts
    np.testing.assert_array_equal(found.details["given_index"], np.flatnonzero(labels != target))
    np.testing.assert_array_equal(verdicts["clean"], best_margins(classes, target, 0) < 0)
    np.testing.assert_array_equal(verdicts["robust_linf"], expected)
    broken = verdicts["clean"].sum() - expected.sum()
    assert 10 < broken < verdicts["clean"].sum()
    for name in ("apgd", "aaa", "pgd", "ascent"):
        assert 0 <= verdicts[name].sum() - expected.sum() <= broken / 5, name
    assert set(found.details["linf_predicted"][~expected]) == {target}
    assert expected.sum() / 2 < verdicts["certified_linf"].sum() <= expected.sum()
    assert cr.verify(found, model, images, labels)


@pytest.mark.slow
def test_attack_returns_every_image_and_turns_only_those_that_count_even_without_labels():
    model, images = model_of(3), linear(3)[2]
    answers, threat = model(np.float32(images / 255)).numpy().argmax(1), ThreatModel(0.03, 20, 2)
    with support.unoptimised():
        found = cr.attack(model, images, None, threat, errors=["0:1", "1:*"], effort=0.05)
    after = model(found.images).numpy().argmax(1)
    is_mistake = ((answers == 0) & (after == 1)) | ((answers == 1) & (after != 1))
    np.testing.assert_array_equal(found.broken, is_mistake)
    assert found.broken[answers == 0].any() and found.broken[answers == 1].any()
    np.testing.assert_allclose(found.images[answers == 2], images[answers == 2] / 255, atol=1e-7)
    assert cr.verify(found.results, model, images)


@pytest.mark.slow
def test_proofs_over_warps_follow_chosen_errors_behind_a_background_class():
    model = model_of(10, lambda z: tf.pad(z, [[0, 0], [1, 0]]))
    options = {"threats": ["composition"], "certify": True, "cells": 3000, "background_class": True}
    threat, (images, labels) = ThreatModel(0.03, 6, 0.4), linear(10)[2:]
    aimed, plain = (
        evaluate(model, 10, threat=threat, errors=errors, attack_proved=True, **options)
        for errors in (["*:8", "*:3"], None)
    )
    proved, standing = (aimed.verdicts[f"{kind}_composition"] for kind in ("certified", "robust"))
    assert proved.sum() > plain.verdicts["certified_composition"].sum()
    assert (proved & ~plain.verdicts["clean"]).any()
    assert set(aimed.details["composition_predicted"][~standing]) == {3, 8}
    assert cr.verify(aimed, model, images, labels)
