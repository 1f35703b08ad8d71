"""Noise in the ℓ2 norm, against the closed form of a linear model."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize

import tf_crobust as cr
from tests import support, tiny_networks
from tests.attacks.test_closed_forms import attacked, linear
from tf_crobust.defenses import BY_NAME, Batch
from tf_crobust.threat import resolve_threat

THREAT = cr.ThreatModel(0.7, 8, 0.5, norm="l2")


def most_gain(image, slope, epsilon):
    """The best noise is the slope, scaled and clipped to [0, 1], until its length is ε."""

    def noise(scale):
        return (image + scale * slope).clip(0, 1) - image

    return slope @ noise(optimize.brentq(lambda s: np.linalg.norm(noise(s)) - epsilon, 0, 1e6))


@pytest.mark.slow
def test_a_linear_model_matches_its_closed_form():
    weights, bias, images, labels = linear(10)
    expected = []
    for image, label in zip(images.reshape(len(images), -1) / 255, labels, strict=True):
        slopes, offsets = np.float64(weights.T - weights[:, label]), bias - bias[label]
        rivals = np.delete(np.arange(10), label)
        margins = [
            slopes[c] @ image + offsets[c] + most_gain(image, slopes[c], 0.7) for c in rivals
        ]
        expected.append(max(margins) < 0)
    found = attacked(
        10, THREAT, ["standard", "apgd", "aaa", "pgd", "square"], threats=["l2"], effort=0.5
    )
    assert 0 < sum(expected) < found["clean"].sum()
    for name in ("robust_l2", "apgd", "aaa"):
        np.testing.assert_array_equal(found[name], expected, name)
    for name in ("pgd", "square"):
        assert (found[name] >= expected).all()
        assert found[name].sum() - sum(expected) <= (found["clean"].sum() - sum(expected)) / 2


def test_results_go_by_l2_verify_and_are_never_ranked_with_linf(tmp_path):
    threat, images = cr.ThreatModel(0.3, 8, 0.5, norm="l2"), support.digits()[0] / 255
    found = support.evaluate(attacks=["standard"], threat=threat, output_dir=tmp_path)
    assert list(found.robust_accuracy) == ["l2", "rt", "union", "composition"]
    assert found.robust_accuracy["composition"] < found.robust_accuracy["union"]
    for example, transform, image in zip(*found.witnesses["standard"], strict=True):
        assert np.linalg.norm(image - support.scipy_warp(images[example], transform)) <= 0.3001
    assert cr.verify(tmp_path, support.digit_logits, *support.digits())
    other = support.evaluate(threat=cr.ThreatModel(0.3, 8, 0.5))
    assert "ranked apart" in " ".join(cr.compare([found, other], tmp_path / "page").split())


@pytest.mark.parametrize("name", ["linf", "composition", "all", "joint"])
def test_a_defences_noise_fills_the_ball_and_no_more(name):
    images, labels = support.digits("test", 6)
    threat = cr.ThreatModel(1.5, 0, 0, norm="l2")
    model = BY_NAME[name](tiny_networks.smooth(support.SHAPE, 10), threat, pgd_steps=6)
    batch = Batch(tf.constant(images / 255, tf.float32), tf.constant(labels))
    lengths = np.linalg.norm(
        (model.adversarial(batch, 0) - batch.images).numpy().reshape(6, -1), axis=1
    )
    assert 1.2 < lengths.max() <= 1.5 + 1e-5


def test_a_budget_in_one_norm_is_never_taken_for_another():
    with pytest.raises(cr.UserError, match="give --epsilon"):
        resolve_threat({"norm": "l2"}, "mnist")
    with pytest.raises(cr.UserError, match="--norm=l2"):
        support.evaluate(attacks=["standard"], threats=["l2"])
