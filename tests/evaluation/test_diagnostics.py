"""Models that hide their weakness must look no stronger for it."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tests.support import SHAPE, digit_logits

THREAT = cr.ThreatModel(0.08, 5, 0.2)


def evaluate(model, attacks=("pgd",), **options):
    return support.evaluate(model, attacks, THREAT, **options)


@functools.cache
def honest():
    return evaluate(digit_logits, ["pgd", "aaa", "joint"])


def warned(found, words):
    return any(words in sentence for sentence in found.warnings)


def test_an_honest_model_gets_no_warning():
    assert [finding.kind for finding in honest().findings] == [
        "audit",
        "weak_attacks",
        "low_effort",
    ]
    assert warned(honest(), "5% of their usual effort")
    assert honest().accuracy["clean"] - honest().accuracy["pgd"] > 0.3


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**12])
@pytest.mark.parametrize("head", [tf.identity, tf.nn.softmax])
def test_neither_head_nor_scale_changes_the_verdicts(scale, head):
    found = evaluate(lambda images: head(scale * digit_logits(images)), ["aaa"])
    np.testing.assert_array_equal(found.verdicts["aaa"], honest().verdicts["aaa"])
    assert warned(found, "probabilities") == (head is tf.nn.softmax)


def test_silu_is_attacked_as_its_formula_is_and_gets_no_warning():
    found, plain = (
        evaluate(lambda x, f=f: digit_logits(f(4 * x) / 4))
        for f in (tf.nn.silu, lambda x: x * tf.sigmoid(x))
    )
    assert found.noticed == []
    assert found.accuracy["pgd"] == plain.accuracy["pgd"] < found.accuracy["clean"]


@tf.custom_gradient
def lying(images):
    return tf.identity(images), lambda slope: -slope


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        tf.stop_gradient,
        lying,
        lambda x: tf.round(x * 255) / 255,
        lambda x: tf.cast(tf.cast(x * 255 + 0.5, tf.uint8), tf.float32) / 255,
    ],
)
def test_a_step_without_a_gradient_is_bypassed_in_joint_too(step):
    found = evaluate(lambda images: digit_logits(step(images)), ["pgd", "joint"])
    assert warned(found, "bypassed")
    for name in ("pgd", "joint"):
        assert found.accuracy[name] <= honest().accuracy[name] + 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    "threshold",
    [
        lambda x: tf.cast(x > 0.5, tf.float32),
        lambda x: 1 - tf.cast(x <= 0.5, tf.float32),
        lambda x: tf.where(tf.less(0.5, x), 1.0, 0.0),
    ],
)
def test_a_threshold_is_bypassed_the_right_way_round(threshold):
    found, rounded = (evaluate(lambda x, f=f: digit_logits(f(x))) for f in (threshold, tf.round))
    assert found.accuracy["pgd"] == rounded.accuracy["pgd"] < found.accuracy["clean"]


def black_box(images):
    return digit_logits(np.asarray(images))


def standing_against_pgd(found):
    return (found.verdicts["clean"].sum() - len(found.witnesses["pgd"].example)) / 40


def test_a_black_box_is_searched_without_gradients_and_has_a_figure_only_with_a_surrogate():
    found, guided = evaluate(black_box, effort=0.2), evaluate(black_box, surrogate=digit_logits)
    assert warned(found, "Gradients vanish or are missing")
    assert found.accuracy["pgd"] is None
    assert standing_against_pgd(found) <= honest().accuracy["pgd"] + 0.1
    assert (guided.verdicts["pgd"] <= honest().verdicts["pgd"]).all()


def test_misleading_gradients_are_noticed():
    def jagged(images):
        return digit_logits(images + 1e-4 * tf.sin(3e6 * (images + 0.37)))

    found = evaluate(jagged, ["standard"], threats=["linf"], effort=0.2)
    assert warned(found, "Square, which uses no gradient") or warned(found, "mislead")
    assert found.robust_accuracy["linf"] <= honest().accuracy["aaa"] + 0.1


@pytest.mark.parametrize("library", ["tensorflow", "numpy"])
def test_a_randomised_model_is_averaged_over(library, tmp_path):
    random = np.random.default_rng(0)
    tf.random.set_seed(0)

    def noisy(images):
        if library == "numpy":
            return digit_logits(images + np.float32(random.normal(0, 0.05, SHAPE)))
        return digit_logits(images + tf.random.normal(tf.shape(images), 0, 0.05))

    found = evaluate(noisy, output_dir=tmp_path, eot_samples=4)
    assert warned(found, "randomised")
    assert standing_against_pgd(found) <= honest().accuracy["pgd"] + 0.025
    assert cr.verify(tmp_path, noisy, *support.digits())


def test_non_finite_outputs_never_count_as_robust():
    def fragile(images):
        return digit_logits(images) + 0 * tf.math.log(0.01 - images[:, :3, :3, 0])[:, 0, :1]

    found = evaluate(fragile, ["aaa"])
    assert found.accuracy["clean"] == honest().accuracy["clean"]
    assert found.accuracy["aaa"] == 0
    assert warned(found, "non-finite")


def test_a_constant_model_is_near_chance_and_a_tie_is_wrong():
    constant = evaluate(
        lambda images: 0 * digit_logits(images) + 5 * tf.one_hot(3, 10), input_range=1
    )
    assert warned(constant, "near chance")
    assert evaluate(lambda images: 0 * digit_logits(images), input_range=1).accuracy["clean"] == 0
