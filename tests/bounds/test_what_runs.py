"""A proof is of the function that really runs: its head, its casts and its precision."""

import keras
import numpy as np
import pytest
from keras import layers

import tf_crobust as cr
from tests import support
from tf_crobust.runtime import compat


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
        assert found.certified_accuracy["linf"] == found.accuracy["pgd"] == holds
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
    threat = cr.ThreatModel(0.1, max_translation=5000)
    with pytest.raises(cr.UserError, match="cells at once"):
        cr.certify(support.digit_network(), *support.digits(), threat, cells=10**8)
