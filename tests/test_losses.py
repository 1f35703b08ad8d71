import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from tf_crobust import losses
from tf_crobust.runtime import steps


@given(st.integers(0, 999), st.integers(2, 12), st.sampled_from([0.1, 3, 20]))
def test_losses_agree_with_scipy(seed, classes, scale):
    random = np.random.default_rng(seed)
    first, second = scale * random.normal(size=(2, 5, classes)).astype(np.float32)
    labels, rows = random.integers(classes, size=5), np.arange(5)
    p, q = (special.softmax(np.float64(logits), axis=1) for logits in (first, second))
    wrong = np.where(np.eye(classes, dtype=bool)[labels], -np.inf, first)
    for ours, expected in [
        (losses.kl_divergence(first, second), stats.entropy(p, q, axis=1)),
        (losses.cross_entropy(first, labels), -np.log(p[rows, labels])),
        (losses.generalised_cross_entropy(first, labels, 0), -np.log(p[rows, labels])),
        (
            losses.generalised_cross_entropy(first, labels, 0.4),
            -special.boxcox(p[rows, labels], 0.4),
        ),
        (tf.nn.softplus(losses.log_odds_against(first, labels)), -np.log(p[rows, labels])),
        (losses.margin(first, labels), wrong.max(axis=1) - first[rows, labels]),
    ]:
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("logits", [[1, 1], [np.nan, 0], [1, np.nan], [np.inf, 0], [1, -np.inf]])
def test_a_tie_or_a_non_finite_logit_is_wrong(logits):
    assert losses.margin(tf.constant([logits], tf.float32), [0])[0] >= 0


def test_targeted_dlr_by_hand():
    logits = tf.constant([[5.0, 3, 2, 0, -1]])
    assert losses.targeted_dlr(logits, [0], [4]).numpy()[0] == pytest.approx(-6 / (5 - 1))
    assert losses.targeted_dlr(logits[:, :3], [0], [2])[0] == -3


def test_a_confident_model_still_gives_the_sign_of_cross_entropy():
    weights = tf.constant([[500.0, -500], [-100, 100]])
    _, [signs] = steps.scaled_gradients(
        lambda x: x @ weights, lambda z: losses.log_odds_against(z, [0]), [tf.ones([1, 2])]
    )
    assert np.sign(signs).tolist() == [[-1, 1]]
