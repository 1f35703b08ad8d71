"""The brief search saves work where it is right, and its audit notices where it is not."""

import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support

EPSILON, PIXELS = 0.04, 36


def attacked(feature, tones, count, seed):
    """Results for a linear model of a feature of each pixel, and the exact verdicts."""
    rng = np.random.default_rng(seed)
    weights = np.float32(rng.normal(size=(PIXELS, 4)))
    images = np.float32(rng.choice(tones, (count, PIXELS)))
    labels = (np.asarray(feature(images)) @ weights).argmax(axis=1)
    reachable = np.asarray(
        feature(images + np.float32(np.linspace(-1, 1, 81) * EPSILON)[:, None, None])
    )
    against = weights - weights.T[labels][..., None]
    worst = (reachable[..., None] * against).max(axis=0).sum(axis=1)

    def model(batch):
        return feature(tf.reshape(batch, [-1, PIXELS])) @ weights

    threat, options = cr.ThreatModel(EPSILON), {"threats": ["linf"], "input_range": 1}
    with support.unoptimised():
        found = cr.evaluate(model, images.reshape(-1, 6, 6, 1), labels, threat, **options)
    return found, np.sort(worst, axis=1)[:, -1] <= 0


def race_of(found):
    return next(stage for stage in found.stages if stage["name"] == "race")


def test_a_linear_model_gets_its_exact_verdicts_for_few_gradients():
    found, stands = attacked(lambda pixels: pixels - 0.5, [0.2, 0.8], 400, 0)
    np.testing.assert_array_equal(found.verdicts["robust_linf"], stands)
    assert 0.2 < stands.mean() < 0.9
    assert found.passes["gradient"] < 100 * stands.sum()
    assert race_of(found)["missed"] == 0 < race_of(found)["audited"]
    assert "broke none" in next(each.text for each in found.findings if each.kind == "audit")


@pytest.mark.parametrize(("count", "seed"), [(6, 1), (100, 2)])
def test_a_threshold_behind_a_misleading_slope_gets_the_long_search_in_any_job(count, seed):
    def thresholded(pixels):
        return tf.clip_by_value(50 * (pixels - 0.5), -0.6, 0.6) - (pixels - 0.5)

    found, stands = attacked(thresholded, [0.45, 0.55], count, seed)
    np.testing.assert_array_equal(found.verdicts["robust_linf"], stands)
    race = race_of(found)
    assert race["broken"] < (~stands).sum() < count
    assert race["returned"] == count - race["broken"] - race["missed"]
