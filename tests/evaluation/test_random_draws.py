import dataclasses
import json

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tf_crobust as cr
from tests import support
from tf_crobust.evaluation import plan
from tf_crobust.results import means
from tf_crobust.threat.l2 import L2

EPSILON, BRIGHTNESS = 0.05, 0.1
THREAT = cr.ThreatModel(EPSILON, 0, 0, max_brightness=BRIGHTNESS)


def first_pixel(images):
    """Class 1 where the first pixel is above a half."""
    return tf.stack([0 * images[:, 0, 0, 0], images[:, 0, 0, 0] - 0.5], axis=1) - 1


def greys(values):
    return np.float32(values)[:, None, None, None] * np.ones((1, 4, 4, 1), np.float32)


def chance_above(values, level=0.5):
    """Even noise and an even change of brightness add up to a trapezoid."""
    reach, corner = BRIGHTNESS + EPSILON, EPSILON / (BRIGHTNESS + EPSILON)
    return stats.trapezoid(corner, 1 - corner, -reach, 2 * reach).sf(level - values)


def measured(values, attacks=("none",), labels=None, threat=THREAT, **options):
    labels = np.int32(values > 0.5) if labels is None else labels
    with support.unoptimised():
        return cr.evaluate(
            first_pixel, greys(values), labels, threat, attacks, input_range=1, **options
        )


def test_a_linear_model_matches_its_closed_form():
    values = np.linspace(0.3, 0.7, 100)
    labels = np.int32(values > 0.47)  # Some are wrong when clean, and right on some draws.
    found = measured(values, labels=labels, random_draws=100)
    due = np.where(labels, chance_above(values), 1 - chance_above(values))
    error = np.sqrt(due * (1 - due) / 100)
    assert abs(found.random_accuracy - due.mean()) < 3 * np.linalg.norm(error) / 100
    assert (abs(found.verdicts["at_random"] - due) <= 4 * error + 0.01).all()
    assert list(found.random["wrong_alone"]) == ["brightness", "epsilon"]

    threshold = 1 / (1 + np.exp(0.04))  # The answer is then 1 from a grey of 0.46.
    missed = measured(values, labels=labels, random_draws=100, threshold=threshold, errors=["1:0"])
    assert missed.random_accuracy == pytest.approx(
        chance_above(values[labels == 1], 0.46).mean(), abs=0.008
    )


@pytest.mark.parametrize("count", [1, 5, 20, 200])
def test_the_interval_covers_the_truth(count):
    rng = np.random.default_rng(count)
    for chances, weights in (
        ([0, 1], [0.03, 0.97]),
        ([0, 0.9], [0.05, 0.95]),  # A few images always fail, and a sample often has none of them.
        ([0.5], [1]),
        ([0, 0.3, 1], [0.8, 0.1, 0.1]),
    ):
        shares = rng.binomial(16, rng.choice(chances, (200, count), p=weights)) / 16
        low, high = np.transpose([means.mean_interval(row) for row in shares])
        truth = np.dot(chances, weights)
        assert np.mean((low <= truth) & (truth <= high)) >= 0.95 - 0.02


@pytest.mark.parametrize("right", [0, 1, 13, 20])
def test_for_verdicts_the_interval_is_clopper_and_pearsons(right):
    due = stats.binomtest(right, 20).proportion_ci(method="exact")
    assert means.mean_interval(np.arange(20) < right) == pytest.approx(due)


def test_l2_noise_fills_its_ball_evenly():
    pixels, radii = (np.random.default_rng(n).uniform(-1, 1, (4000, n, 1, 1)) for n in (3, 1))
    noise = L2().evenly(pixels, radii)[:, :, 0, 0]
    assert stats.kstest(np.linalg.norm(noise, axis=1) ** 3, "uniform").pvalue > 0.01
    assert stats.kstest(noise[:, 0], stats.beta(2, 2, -1, 2).cdf).pvalue > 0.01


class Idle(cr.Attack):
    name, threat = "idle", "composition"

    def run(self, model, images, labels, threat):
        return threat.space.identity(len(images)), images


def test_an_image_that_a_draw_breaks_is_never_robust_and_verify_sees_every_edit(tmp_path):
    values = np.linspace(0.3, 0.7, 40)
    examples, found = (greys(values), values > 0.5), measured(values, [Idle()], output_dir=tmp_path)
    shares, robust = found.verdicts["at_random"], found.verdicts["robust_composition"]
    assert found.accuracy["idle"] == 1
    assert 0 < robust.sum() <= (shares == 1).sum() < 40
    assert not (robust & (shares < 1)).any()
    assert cr.verify(tmp_path, first_pixel, *examples)

    def problem(**changes):
        return cr.verify(dataclasses.replace(found, **changes), first_pixel, *examples).problems[0]

    assert "not that of the verdicts" in problem(random_accuracy=0.99)
    assert "another share" in problem(settings=found.settings | {"seed": 1})
    assert "a random draw breaks it" in problem(
        witnesses={"idle": found.witnesses["idle"]},
        witness_sets={"idle": found.witness_sets["idle"]},
        robust_accuracy=found.robust_accuracy | {"composition": 1.0},
        verdicts=found.verdicts | {"robust_composition": found.verdicts["clean"]},
    )
    record = json.loads((tmp_path / "results.json").read_bytes())
    assert record["intervals"]["at_random"] == list(means.mean_interval(shares))


def test_the_draws_follow_neither_the_batch_size_nor_the_parts(monkeypatch):
    values = np.linspace(0.3, 0.7, 40)
    whole = measured(values)
    monkeypatch.setattr(plan, "_PART_EXAMPLES", 15)
    cut = measured(values, batch_size=3)
    np.testing.assert_equal(cut.verdicts, whole.verdicts)
    assert cut.random == whole.random


def test_a_break_is_put_down_to_the_changes_that_it_needs():
    # Brightness alone breaks the first, the second needs the noise too, and turns change no grey.
    values = np.float32([0.58] * 3 + [0.63] * 2 + [0.3])
    threat = dataclasses.replace(THREAT, max_rotation=5, fill="edge")
    found = measured(values, ["standard"], threat=threat, threats=["composition"], effort=0.1)
    assert found.random["breaks_examined"] == 5
    assert found.random["breaks_that_need"] == {"brightness": 5, "epsilon": 2, "rotation": 0}


def test_the_gate_holds_the_random_accuracy_to_a_threshold_and_a_baseline():
    values = np.r_[np.linspace(0.52, 0.6, 30), 0.3]
    old, new = (measured(values, threshold=level) for level in (0.49, 0.504))
    assert cr.check(old, {"random": old.random_accuracy})
    assert not cr.check(old, {"random": old.random_accuracy + 0.001})
    fallen = dataclasses.replace(new, settings=old.settings)
    assert [c["passed"] for c in cr.check(fallen, baseline=old).checks] == [True, False]
    assert "missing" in str(cr.check(measured(values, random_draws=0), {"random": 0}))


def test_a_few_large_falls_outweigh_many_small_gains():
    assert means.p_value_of_changes(np.r_[[-1.0] * 12, [1 / 16] * 20]) < 0.01
    assert means.p_value_of_changes(np.r_[[-0.5] * 6, 0]) == pytest.approx(2 / 2**6)
