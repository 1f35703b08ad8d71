import csv
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tf_crobust as cr
from tf_crobust import theory

SOURCE = theory.Distribution(dimension=100, p=0.9, eta=0.3)


def signed(source, count, seed=0):
    features, labels = source.sample(count, np.random.default_rng(seed))
    return features * labels[:, None]


def test_samples_have_the_papers_distribution():
    features, labels = SOURCE.sample(20_000, np.random.default_rng(0))
    assert labels.mean() == pytest.approx(0, abs=0.03)
    assert set(features[:, 0]) == {-1, 1}
    assert (features[:, 0] == labels).mean() == pytest.approx(0.9, abs=0.01)
    assert stats.kstest(features[:, 7] - 0.3 * labels, "norm").pvalue > 0.01


@given(st.integers(0, 999), st.integers(0, 4), st.floats(0, 1))
def test_the_adversary_equals_a_search_of_every_swap_and_corner(seed, swaps, epsilon):
    weights, example = np.random.default_rng(seed).normal(size=(2, 5))
    corners = epsilon * np.array(list(itertools.product([-1, 1], repeat=5)))
    swapped = np.tile(example, (swaps + 1, 1))
    for place, row in enumerate(swapped):
        row[[0, place]] = row[[place, 0]]
    reachable = {
        "clean": example[None],
        "linf": example + corners,
        "rt": swapped,
        "union": np.vstack([example + corners, swapped]),
        "composition": (swapped[:, None] + corners).reshape(-1, 5),
    }
    for threat, points in reachable.items():
        [margin] = theory.worst_margin(weights, example[None], threat, epsilon, swaps)
        assert margin == pytest.approx((points @ weights).min())


@given(st.integers(0, 999), st.floats(0.05, 0.6), st.floats(0.5, 1), st.floats(0, 1))
def test_no_random_weights_beat_chance_under_composition(seed, eta, p, scatter):
    source = theory.Distribution(30, p, eta)
    swaps = source.fewest_swaps_for_chance
    # Equal weights on the places that RT reaches come nearest the bound.
    weights = (np.arange(30) <= swaps) + scatter**3 * np.random.default_rng(seed).normal(size=30)
    left = theory.accuracy(weights, signed(source, 10_000, seed), "composition", 2 * eta, swaps)
    assert eta * (swaps + 2) >= 1 - 1e-9
    assert left <= 0.5 + 0.02


def test_below_the_bound_equal_weights_match_their_closed_form():
    source, swaps = theory.Distribution(30, 0.9, 0.05), 3
    shift = (swaps + 2) * source.eta
    expected = [0.9, 0.1] @ stats.norm.cdf((np.array([1, -1]) - shift) / np.sqrt(swaps))
    weights = 1.0 * (np.arange(30) <= swaps)
    left = theory.accuracy(weights, signed(source, 50_000), "composition", source.epsilon, swaps)
    assert left == pytest.approx(expected, abs=0.01)
    assert left > 0.55


def test_the_experiment_shows_the_theorem_and_guards_its_folder(tmp_path):
    config = cr.TheoryConfig(100, swaps=(8, 0), train_examples=3000, test_examples=10_000)
    outcomes = theory.run_theory(config, tmp_path)
    accuracy = {(found.swaps, found.trained_for): found.accuracy for found in outcomes}
    assert accuracy[8, "clean"]["clean"] > 0.99
    assert accuracy[0, "linf"]["linf"] == pytest.approx(0.9, abs=0.015)
    assert accuracy[8, "rt"]["rt"] > 0.98
    assert max(found.accuracy["composition"] for found in outcomes if found.swaps == 8) < 0.5
    rows = list(csv.DictReader((tmp_path / "theory.csv").read_text().splitlines()))
    assert float(rows[-1]["union"]) == accuracy[8, "composition"]["union"]
    assert "from N = 2 on" in theory.as_text(config, outcomes)
    with pytest.raises(cr.UserError, match="its dimension is 100, not 1024"):
        theory.run_theory(cr.TheoryConfig(), tmp_path)
