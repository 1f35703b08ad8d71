"""The default RT figure is the exact one, where that is known."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tests.support import digit_logits
from tf_crobust.runtime import compat


@pytest.mark.parametrize(("turn", "shift"), [(180, 0.3), (2, 8)])
def test_a_narrow_weakness_within_wide_limits_is_found(turn, shift):
    """The model errs only near one transform of each image, between the paper's grid points."""
    images, threat = np.float32(support.digits("test", 6)[0] / 255), cr.ThreatModel(0, turn, shift)
    weak = np.random.default_rng(0).uniform(-0.35, 0.35, (6, 3)) * threat.space.high
    weak += np.sign(weak) * 0.1 * threat.space.high
    traps = np.float32([support.scipy_warp(*pair) for pair in zip(images, weak, strict=True)])

    def model(batch):
        distance = tf.norm(tf.reshape(batch, [-1, 1, 196]) - traps.reshape(6, -1), axis=2)
        return tf.pad(0.3 - tf.reduce_min(distance, 1, True), [[0, 0], [1, 0]])

    attacks = ["standard", "rt"]
    found = [
        cr.evaluate(model, images, [0] * 6, threat, [attack], threats=["rt"], input_range=1)
        for attack in attacks
    ]
    standard, paper = (each.robust_accuracy["rt"] for each in found)
    assert standard == 0
    assert paper > 0.5


class Speck(cr.Transform):
    """Whitens the two by two pixels before a whole place. At 0 they lie outside the image."""

    limits = {"speck_x": (0.0, 14.5), "speck_y": (0.0, 14.5)}

    def apply(self, images, parameters):
        before = tf.floor(parameters)[:, :, None] - tf.range(14.0)
        covered = (before > 0) & (before <= 2)
        return tf.where((covered[:, 1, :, None] & covered[:, 0, None, :])[..., None], 1.0, images)


def test_a_transform_with_steps_is_searched_among_many_parameters():
    images, labels = np.float32(support.digits()[0] / 255), support.digits()[1]
    stands = np.ones(len(labels), bool)
    for x, y, c, b in itertools.product(range(15), range(15), (-0.05, 0.05), (-0.01, 0.01)):
        points = ((1 + c) * images + b).clip(0, 1)
        points[:, max(0, y - 2) : y, max(0, x - 2) : x] = 1
        stands &= digit_logits(points).argmax(axis=1) == labels
    threat = cr.ThreatModel(0, 0, 0, max_contrast=0.05, max_brightness=0.01, transforms=[Speck()])
    found = support.evaluate(attacks=["standard"], threat=threat, threats=["rt"], effort=1)
    assert 0 < stands.sum() < found.verdicts["clean"].sum()
    np.testing.assert_array_equal(found.verdicts["robust_rt"], stands)


def test_effort_and_limits_bound_the_work():
    threat = cr.ThreatModel(0, 180, 10_000)
    found = cr.evaluate(digit_logits, *support.digits("test", 2), threat, threats=["rt"])
    assert found.robust_accuracy["rt"] == 0
    assert found.passes["forward"] < 2 * 4096 * 25


@pytest.mark.slow
@pytest.mark.skipif(not compat.KERAS_3, reason="Keras 2 cannot open the shipped models")
def test_an_opaque_certified_model_gets_the_verdicts_that_its_proofs_give():
    network = cr.models.load("mnist_certified")
    examples = cr.data.open_source(cr.DataConfig("mnist_5k")).first("test", 6)
    threat = cr.ThreatModel(0, 30, 1)
    found = cr.evaluate(lambda x: network(x), *examples, threat, threats=["rt"], input_range=1)
    proved = cr.certify(network, *examples, threat, ["rt"], input_range=1).proved["rt"]
    np.testing.assert_array_equal(found.verdicts["robust_rt"], proved)
    assert proved.any()


@pytest.mark.parametrize("seed", [0, 1])
def test_noise_that_pulls_a_window_is_found_without_a_gradient(seed):
    """The model errs once the centre of mass has moved nearly as far as noise can move it."""
    way = np.random.default_rng(seed).normal(size=2)
    lever = np.float32(np.tensordot(way, np.indices((8, 8)) - 3.5, 1)).reshape(64, 1)
    images, most = np.full((2, 8, 8, 1), 0.5, np.float32), 0.03 * abs(lever).sum()

    def model(batch):
        pixels = tf.reshape(batch, [-1, 64]) - 0.5
        window = tf.numpy_function(
            lambda x: np.float32(x @ lever > 0.9 * most), [pixels], "float32"
        )
        wrong = 2 * tf.reshape(window, [-1, 1]) - 1 + tf.reduce_mean(pixels, 1, True)
        return tf.pad(wrong, [[0, 0], [1, 0]])

    threat = cr.ThreatModel(0.03, 0, 0)
    with support.unoptimised():
        found = cr.evaluate(model, images, [0, 0], threat, ["joint"], effort=0.3, input_range=1)
    assert found.accuracy == {"clean": 1, "joint": 0}
