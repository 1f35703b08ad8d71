"""A linear model's worst noise is known exactly, and a grid can be walked with SciPy."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

import tf_crobust as cr
from tests import support
from tests.support import THREAT
from tf_crobust.attacks.engine.pool import Pool
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.evaluation import plan
from tf_crobust.models.protocol import Model


@functools.cache
def linear(classes):
    """Weights and biases, and test images with their labels."""
    (train, train_labels), (test, labels) = (
        support.digits("train", 1000),
        support.digits("test", 60),
    )
    fitted = LogisticRegression(C=0.1).fit(train.reshape(1000, -1) / 255, train_labels % classes)
    weights, bias = fitted.coef_.T, fitted.intercept_
    if classes == 2:
        weights, bias = np.hstack([0 * weights, weights]), np.r_[0, bias]
    return np.float32(weights), np.float32(bias), test, labels % classes


def survives_noise(classes, centre, label, epsilon):
    weights, bias = linear(classes)[:2]
    gain = np.float64(weights - weights[:, [label]])
    worst = np.clip(centre.reshape(-1, 1) + epsilon * np.sign(gain), 0, 1)
    return np.delete((worst * gain).sum(axis=0) + bias - bias[label], label).max() < 0


def exact(classes, threat, transforms):
    return np.array(
        [
            all(
                survives_noise(classes, support.scipy_warp(image / 255, t), label, threat.epsilon)
                for t in transforms
            )
            for image, label in zip(*linear(classes)[2:], strict=True)
        ]
    )


def attacked(classes, threat, attacks, **options):
    weights, bias, images, labels = linear(classes)

    def model(batch):
        return tf.reshape(batch, [-1, len(weights)]) @ weights + bias

    with support.unoptimised():
        return cr.evaluate(model, images, labels, threat, attacks, **options).verdicts


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_linf_matches_the_closed_form(classes):
    threat = cr.ThreatModel(0.07)
    expected = exact(classes, threat, [(0, 0, 0)])
    found = attacked(
        classes, threat, ["standard", "aaa", "apgd", "pgd", "square"], threats=["linf"], effort=0.2
    )
    assert 0 < expected.sum() < found["clean"].sum()
    for name in ("robust_linf", "aaa", "apgd", *(["pgd"] if classes == 2 else [])):
        np.testing.assert_array_equal(found[name], expected, name)
    for name in ("pgd", "square"):
        assert (found[name] >= expected).all()
        assert found[name].sum() - expected.sum() <= (found["clean"].sum() - expected.sum()) / 3


def test_a_search_on_a_rounded_copy_ends_at_the_closed_form():
    weights, bias, images, labels = linear(2)
    threat, rounded = cr.ThreatModel(0.07), np.round(2 * weights) / 2

    def logits_by(kernel):
        return lambda batch: tf.reshape(batch, [-1, len(kernel)]) @ kernel + bias

    rough = {"quick_logits": logits_by(rounded), "quick_error": abs(rounded - weights).sum()}
    pool = Pool(Model(logits_by(weights), logits_by(weights), 2, **rough)).variant(quick=True)
    stage = Stage(pool, images, np.int32(labels), threat, cr.AttackConfig())
    with support.unoptimised():
        cr.attacks.Restarts().search(stage, np.arange(len(labels)))
    np.testing.assert_array_equal(~stage.broken, exact(2, threat, [(0, 0, 0)]))


def test_joint_is_no_higher_than_the_closed_form_on_the_grid():
    expected = exact(10, THREAT, [(0, 0, 0), *THREAT.grid()])
    assert expected.any()
    assert (attacked(10, THREAT, ["joint"])["joint"] <= expected).all()


@pytest.mark.parametrize(
    "threat", [cr.ThreatModel(0, 14, 0.6), cr.ThreatModel(0, 15, 0.3, fill=0.5)]
)
def test_rt_agrees_with_a_scipy_loop(threat):
    images, labels = support.digits()
    expected = []
    for image, label in zip(images / 255, labels, strict=True):
        points = np.array(
            [image, *(support.scipy_warp(image, t, threat.fill) for t in threat.grid())]
        )
        expected.append((support.digit_logits(points).argmax(axis=1) == label).all())
    found = support.evaluate(attacks=["rt", "rt_refined"], threat=threat).verdicts
    assert 0 < sum(expected) < found["clean"].sum()
    np.testing.assert_array_equal(found["rt"], expected)
    assert (found["rt_refined"] <= found["rt"]).all()


def test_rt_refined_finds_a_break_between_the_grids_points():
    images, labels = support.digits("test", 1)
    trap = np.float32(support.scipy_warp(images[0] / 255, (11.0, 0.7, -2.2)))

    def model(batch):
        distance = tf.norm(tf.reshape(batch - trap, [-1, trap.size]), axis=1)
        return tf.stack([distance, tf.ones_like(distance) / 2], axis=1)

    found = cr.evaluate(model, images, labels, cr.ThreatModel(0), ["rt", "rt_refined"])
    assert found.accuracy == {"clean": 1, "rt": 1, "rt_refined": 0}


def test_standard_finds_a_break_that_only_a_grey_start_leads_to():
    images, labels = np.full((1, 14, 14, 1), 0.3, np.float32), [0]

    def model(batch):
        """Right with a misleading slope, except where all the pixels are near 0.5."""
        pixels = tf.reshape(batch, [-1, 196])
        decoy = tf.reduce_mean(tf.abs(pixels - 0.3), axis=1)
        trap = tf.nn.relu(0.01 - tf.reduce_max(tf.abs(pixels - 0.5), axis=1))
        return tf.stack([tf.ones_like(trap), decoy + 200 * trap], axis=1)

    threat = cr.ThreatModel(0.3, 5, 1, fill=0.3)
    with support.unoptimised():
        found = cr.evaluate(model, images, labels, threat, threats=["composition"], effort=0.05)
    assert found.robust_accuracy["composition"] == 0
    assert found.details["composition_stage"] != ["joint_race"]


def test_pgd_takes_the_papers_steps():
    weights, bias, images, labels = linear(10)
    clean = points = images.reshape(len(images), -1) / 255
    standing = np.ones(len(labels), bool)
    for _ in range(6):
        logits = points @ weights + bias
        standing &= logits.argmax(axis=1) == labels
        slope = (
            np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True) - np.eye(10)[labels]
        ) @ weights.T
        points = (points + 0.01 * np.sign(slope)).clip(clean - 0.3, clean + 0.3).clip(0, 1)
    found = attacked(10, cr.ThreatModel(0.3), ["pgd"], pgd_steps=5, pgd_step_size=0.01)
    np.testing.assert_array_equal(found["pgd"], standing)


@pytest.mark.parametrize("steps", [1, 20])
def test_pgd_reaches_the_limit_in_few_steps(steps):
    threat = cr.ThreatModel(0.07)
    found = attacked(2, threat, ["pgd"], pgd_steps=steps)
    np.testing.assert_array_equal(found["pgd"], exact(2, threat, [(0, 0, 0)]))


@pytest.mark.parametrize("part_pixels", [1 << 25, 20 * 36])
def test_standard_matches_the_closed_form_under_the_composition(part_pixels, monkeypatch):
    """Between whole shifts a linear margin is bilinear, so it peaks at those or at the limits."""
    monkeypatch.setattr(plan, "_PART_PIXELS", part_pixels)
    rng, threat = np.random.default_rng(0), cr.ThreatModel(0.01, 0, 1.4, fill=0.5)
    weights = ndimage.gaussian_filter(rng.normal(size=(6, 6, 4)), (2, 2, 0)).reshape(36, 4)
    weights, tones = np.float32(weights), rng.normal(size=(60, 6, 6, 1))
    images = np.float32(0.5 + 0.4 * np.tanh(ndimage.gaussian_filter(tones, (0, 2, 2, 0)) * 4))
    labels = ((images.reshape(60, 36) - 0.5) @ weights).argmax(axis=1)
    shifts = list(itertools.product([0], *[(-1.4, -1, 0, 1, 1.4)] * 2))
    due = []
    for image, label in zip(images, labels, strict=True):
        against = np.delete(weights - weights[:, [label]], label, axis=1)
        moved = np.array([support.scipy_warp(image, shift, 0.5).ravel() for shift in shifts])
        due.append(((moved - 0.5) @ against + 0.01 * abs(against).sum(axis=0) < 0).all())

    def model(images):
        return (tf.reshape(images, [-1, 36]) - 0.5) @ weights

    with support.unoptimised():
        found = cr.evaluate(model, images, labels, threat, effort=0.3, input_range=1)
    assert 0.1 < np.mean(due) < found.searched["union"]
    np.testing.assert_array_equal(found.verdicts["robust_composition"], due)


@pytest.mark.parametrize("classes", [2, 10])
def test_the_least_epsilon_is_the_closed_form_to_a_fiftieth_of_the_limit(classes):
    weights, bias, images, labels = linear(classes)
    threat, options = cr.ThreatModel(0.15, 0, 0), {"threats": ["linf"], "curves": ["epsilon"]}

    def model(batch):
        return tf.reshape(batch, [-1, len(weights)]) @ weights + bias

    def least(image, label):
        budgets = np.linspace(0, threat.epsilon, 51)
        broken = (e for e in budgets if not survives_noise(classes, image / 255, label, e))
        return next(broken, np.nan)

    with support.unoptimised():
        found = cr.evaluate(model, images, labels, threat, **options)
    expected = np.array(list(map(least, images, labels)))
    np.testing.assert_allclose(found.to_dataframe().smallest_epsilon, expected)
    assert len(np.unique(expected)) > 15
    ranked = np.sort(expected[expected != 0])
    np.testing.assert_allclose(
        found.curves["epsilon"]["median"] or np.nan, ranked[(len(ranked) - 1) // 2]
    )
    assert cr.verify(found, model, images, labels)


def test_the_least_turn_is_that_of_a_fine_sweep():
    weights, bias, images, labels = linear(10)
    threat = cr.ThreatModel(0, 50, 0)

    def model(batch):
        return tf.reshape(batch, [-1, len(weights)]) @ weights + bias

    def least(image, label):
        for turn in np.linspace(0, 50, 101):
            for way in (turn, -turn):
                if not survives_noise(10, support.scipy_warp(image / 255, (way, 0, 0)), label, 0):
                    return np.ceil(turn)
        return np.nan

    with support.unoptimised():
        found = cr.evaluate(
            model, images[:30], labels[:30], threat, threats=["rt"], curves=["rotation"]
        )
    np.testing.assert_allclose(
        found.details["smallest_rotation"], list(map(least, images[:30], labels))
    )
