"""The default RT figure is the exact one, where that is known."""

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
