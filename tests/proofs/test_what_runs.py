"""A proof is of the function that really runs: its head, its casts and its precision."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_crobust as cr
from tests import support
from tests.proofs.bounds import by_each_method
from tf_crobust.proofs.cells import CellBatch, Claim
from tf_crobust.proofs.checker.replay import Checker
from tf_crobust.proofs.codes import INTERVAL_LEAF
from tf_crobust.proofs.prover.attempt import ProofStatus
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.proofs.prover.search import prove
from tf_crobust.proofs.rounding import Slack
from tf_crobust.runtime import compat


@pytest.fixture(autouse=True)
def unoptimised():
    with support.unoptimised():
        yield


@pytest.mark.parametrize("slope", [400, -2000])
@pytest.mark.parametrize("is_separate", [False, True])
def test_sigmoids_that_saturate_and_tie_are_broken_and_never_proved(slope, is_separate):
    """Both logits follow one pixel, 4 apart, and tie far enough from zero on either side."""
    head = [layers.Dense(2), layers.Activation("sigmoid")][: 2 * is_separate]
    network = keras.Sequential(
        [keras.Input((1, 1, 1)), layers.Flatten(), *(head or [layers.Dense(2, "sigmoid")])]
    )
    network.set_weights([np.float32([[slope, slope]]), np.float32([-2, 2]) - slope / 2])
    images = np.float32([0.5] * 4).reshape(-1, 1, 1, 1)
    for epsilon, holds in ((0.002, True), (0.1, False)):
        scores = np.asarray(network(images + epsilon))
        assert (scores[0, 1] > scores[0, 0]) == holds
        options = {"threats": ["linf"], "certify": True, "input_range": 1, "attack_proved": True}
        found = cr.evaluate(network, images, [1] * 4, cr.ThreatModel(epsilon), ["pgd"], **options)
        assert found.certified_accuracy["linf"] == found.robust_accuracy["linf"] == holds
        assert cr.verify(found, network, images, [1] * 4)


def nested(dtype):
    inner = keras.Sequential(
        [
            keras.Input(support.SHAPE, dtype=dtype),
            layers.Rescaling(1 / 255),
            support.digit_network(),
        ]
    )
    return keras.Model(pixels := keras.Input(support.SHAPE), inner(layers.Rescaling(255.0)(pixels)))


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: nested("uint8"), "uint8"),
        (lambda: nested("float16"), "float16"),
        (lambda: compat.with_precision(support.digit_network(), "bfloat16"), "bfloat16"),
    ],
)
def test_a_network_that_leaves_float32_is_refused(make, kind):
    with pytest.raises(cr.UserError, match=f"computes in {kind}"):
        cr.certify(make(), *support.digits(), support.THREAT, ["linf"], input_range=1)


def test_limits_that_no_proof_could_cover_are_refused_at_once():
    with pytest.raises(cr.UserError, match="max_translation must be"):
        cr.ThreatModel(0.1, max_translation=1e39)
    for limits, cause in [
        ({"max_translation": 5000}, "out of sight"),
        ({"max_translation": 15, "max_rotation": 0}, "out of sight"),
        ({"max_zoom": 0.999, "max_translation": 0, "max_rotation": 0}, "out of sight"),
        ({"max_zoom": 0.9}, "cells at once"),
    ]:
        job = support.digit_network(), *support.digits(), cr.ThreatModel(0.1, **limits)
        with pytest.raises(cr.UserError, match=f"{cause}.*--threats=linf"):
            cr.certify(*job)


def depending_on_order(terms):
    """Its second logit sums 1, many terms of half a rounding each, and −1. The first is between."""
    network = keras.Sequential([keras.Input((1, terms + 2, 1)), layers.Flatten(), layers.Dense(2)])
    weights = np.float32([1, *[2.0**-24] * terms, -1]) * 2**10
    bias = np.float32([terms * 2.0**-15, 0])
    network.set_weights([np.stack([0 * weights, weights], axis=1), bias])
    in_turn = np.add.accumulate(weights, dtype=np.float32)[-1]
    assert in_turn < bias[0] < weights.sum(dtype=np.float64), "The order decides the answer."
    return network, np.ones((1, terms + 2, 1), np.float32)


@pytest.mark.parametrize("terms", [200, 5000])
def test_a_network_whose_answer_depends_on_the_order_of_a_sum_is_never_proved(terms):
    network, image = depending_on_order(terms)
    program, cell = support.program_of(network), CellBatch.around(np.zeros((1, 3)))
    claims = [Claim(image, label, cr.ThreatModel(0, 0, 0).space, 0.0, 1.0) for label in (0, 1)]
    prover, leaf = Prover(program), (np.uint8([INTERVAL_LEAF]), np.uint8([]))
    for claim in claims:
        assert by_each_method(prover, Checker(program), claim, cell).min() > 0
        assert prove(prover, claim, 1000).outcome == ProofStatus.FAILS_AT_A_TRANSFORM
        assert Checker(program).fault(claim, *leaf)
    assert not Checker(program, Slack.FIXED).fault(claims[1], *leaf), "A fixed slack was fooled."


class Negated(layers.Dense):
    def call(self, inputs):
        return -super().call(inputs)


def test_a_subclassed_layer_is_proved_as_it_runs_and_not_by_its_settings():
    plain = keras.Sequential([keras.Input((2, 2, 1)), layers.Flatten(), layers.Dense(3)])
    negated = keras.Sequential([keras.Input((2, 2, 1)), layers.Flatten(), Negated(3)])
    negated.set_weights([-weights for weights in plain.get_weights()])
    images = np.random.default_rng(0).random((30, 2, 2, 1), np.float32)
    job = images, np.argmax(plain(images), axis=1), cr.ThreatModel(0.05), ["linf"]
    proved = [cr.certify(network, *job).proved["linf"] for network in (plain, negated)]
    assert proved[0].any()
    np.testing.assert_array_equal(*proved)


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda images: images - tf.reduce_mean(images, 0), "mixes the images"),
        (lambda images: images[::-1], "mixes the images"),
        (lambda images: images * tf.reduce_sum(tf.constant([1e8, 1.0, -1e8])), r"\(Sum\)"),
        (
            lambda images: tf.pad(
                images[:, 1:], [[0, 0], [1, 0], [0, 0], [0, 0]], constant_values=1
            ),
            "PadV2",
        ),
        (
            lambda images: tf.cond(tf.reduce_max(images) > 2, lambda: -images, lambda: images),
            "its op",
        ),
    ],
)
def test_a_graph_that_is_no_fixed_function_of_one_image_is_refused(before, message):
    network = support.digit_network()
    with pytest.raises(cr.UserError, match=message):
        support.program_of(lambda images: network(before(images)), support.SHAPE)
