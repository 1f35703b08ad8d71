import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tf_crobust as cr
from tf_crobust.threat import resolve_threat


def test_the_papers_grid_has_300_points_and_no_upright_one():
    grid = cr.ThreatModel(0.3).grid()
    assert len(np.unique(grid, axis=0)) == 300
    np.testing.assert_allclose(np.unique(grid[:, 0]), np.linspace(-30, 30, 12), atol=1e-5)
    assert np.unique(grid[:, 1]).tolist() == np.unique(grid[:, 2]).tolist() == [-3, -1.5, 0, 1.5, 3]


def test_a_limit_of_zero_leaves_no_repeats():
    assert len(cr.ThreatModel(0.3, 0, 3).grid()) == 25
    assert cr.ThreatModel(0.3, 0, 0).grid().tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(
    ("budgets", "message"),
    [
        ({"epsilon": 8}, "8/255"),
        ({"epsilon": -0.1}, "epsilon"),
        ({"epsilon": float("nan")}, "epsilon"),
        ({"epsilon": 0.1, "max_rotation": 200}, "max_rotation"),
        ({"epsilon": 0.1, "fill": 255}, "fill"),
    ],
)
def test_bad_budgets_are_refused_by_name(budgets, message):
    with pytest.raises(cr.UserError, match=message):
        cr.ThreatModel(**budgets)


def test_budgets_come_from_flags_then_the_run_then_the_data_set():
    assert resolve_threat({}, "data/cifar10.npz").epsilon == 0.031
    of_run = {"epsilon": 0.1, "max_rotation": 5}
    assert resolve_threat({"max_rotation": 9}, "mnist", of_run) == cr.ThreatModel(0.1, 9)
    with pytest.raises(cr.UserError, match="--epsilon"):
        resolve_threat({}, "flowers")


@given(st.floats(0, 0.999), st.integers(0, 99))
def test_the_box_is_never_a_hair_too_wide(epsilon, seed):
    centre = np.float32([0, 1, *np.random.default_rng(seed).integers(256, size=200) / 255])
    for sign in (-1, 1):
        wall = cr.ThreatModel(epsilon).noise.snap(centre + sign, centre, epsilon)
        assert (np.abs(np.float64(wall) - centre) <= epsilon).all()
        np.testing.assert_allclose(wall, np.clip(centre + sign * epsilon, 0, 1), atol=2e-7)


@given(st.floats(0, 5), st.integers(0, 99))
def test_the_ball_is_never_a_hair_too_wide(epsilon, seed):
    centres, points = np.random.default_rng(seed).random((2, 3, 9, 7, 3), np.float32)
    snapped = cr.ThreatModel(epsilon, norm="l2").noise.snap(points, centres, epsilon)
    lengths = np.linalg.norm((np.float64(snapped) - centres).reshape(3, -1), axis=1)
    wanted = np.minimum(epsilon, np.linalg.norm((points - centres).reshape(3, -1), axis=1))
    assert (lengths <= epsilon + 1e-12).all()
    np.testing.assert_allclose(lengths, wanted, atol=1e-5)
