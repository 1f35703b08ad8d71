import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tf_crobust.results.stability import Stability

THREAT = cr.ThreatModel(0.02, 20, 0)


@pytest.fixture(scope="module")
def case():
    images, labels = support.digits(count=200)
    pixels = images.reshape(200, -1) / 255
    labels = (labels < 5).astype(int)
    slope = np.linalg.solve(pixels.T @ pixels + 3 * np.eye(196), pixels.T @ (2 * labels - 1))
    weights = np.float32(np.stack([-slope, slope], axis=1))

    def linear(batch):
        return tf.reshape(batch, [-1, 196]) @ weights

    images, labels = images[:21], labels[:21]
    return cr.measure_stability(linear, images, labels, THREAT), images / 255, labels, weights


def test_a_linear_model_matches_its_closed_form(case):
    found, images, labels, weights = case
    warped = np.array([[support.scipy_warp(x, t).ravel() for t in THREAT.grid()] for x in images])
    away = np.sign(weights[:, 1]) * (1 - 2 * labels)[:, None, None]
    logits = np.array([warped, np.clip(warped + THREAT.epsilon * away, 0, 1)]) @ weights
    clean = images.reshape(21, 1, -1) @ weights
    distance = np.linalg.norm(logits - clean, axis=-1)
    both = np.stack([distance, distance / np.linalg.norm(clean, axis=-1)], axis=1)
    np.testing.assert_allclose(found.by_transform, np.median(both, axis=2), rtol=1e-3)
    np.testing.assert_allclose(found.by_image, np.median(both, axis=3), rtol=1e-3)
    stands = (logits[1].argmax(-1) == labels[:, None]).all(1) & (clean[:, 0].argmax(-1) == labels)
    np.testing.assert_equal(found.stands_everywhere, stands)
    assert 0 < stands.sum() <= found.stands_at_worst.sum() < 21


def test_mirrored_warps_share_a_strength_and_the_file_comes_back(case, tmp_path):
    case[0].save(tmp_path)
    found = Stability.load(tmp_path)
    strength, distances = found.by_strength()
    np.testing.assert_allclose(strength, np.linspace(-20, 20, 12)[6:], atol=1e-3)
    np.testing.assert_allclose(distances[..., -1], found.by_transform[..., [0, -1]].mean(-1))
    assert found.specimen_predictions[0].tolist() == [
        *[found.specimen_labels[0]] * 3,
        1 - found.specimen_labels[0],
    ]
