import numpy as np
import pytest

from benchmarks import claims

CLAIM = claims.Claim("Wide beats narrow", [("wide clean", "narrow clean")])


def verdict(folder, **correct_by_seed):
    for row, counts in correct_by_seed.items():
        for seed, count in enumerate(counts):
            (folder / f"{row}-seed{seed}").mkdir()
            np.savez(folder / f"{row}-seed{seed}/verdicts.npz", clean=np.arange(500) < count)
    return claims.judge(CLAIM, claims.read_measures(folder))[0]


@pytest.mark.parametrize(
    ("wide", "narrow", "expected"),
    [
        ((300, 305, 310), (200, 205, 210), "holds"),
        ((200, 205, 210), (300, 305, 310), "does not hold"),
        ((300, 300, 300), (0, 0, 0), "holds"),
        # The means are 20 points apart again, but the seeds are further.
        ((205, 305, 405), (105, 205, 305), "too close to call"),
        # Every seed agrees, but on two images.
        ((302, 302, 302), (300, 300, 300), "too close to call"),
        ((400,), (100,), "holds, on one seed"),
        # A lone seed is judged by the spread of the other side.
        ((300, 305, 310), (200,), "holds"),
        ((205, 305, 405), (200,), "too close to call"),
        ((0, 0, 0), (0, 0, 0), "too close to call"),
        ((400, 400), (), "not fully tested"),
    ],
)
def test_a_gap_must_exceed_the_luck_of_seeds_and_of_images(tmp_path, wide, narrow, expected):
    assert verdict(tmp_path, wide=wide, narrow=narrow) == expected


def test_five_percent_falls_at_the_tabled_value_of_t():
    # With four degrees of freedom that is 2.776, and each side's variance is 1.
    seeds = np.array([[-1.0], [0.0], [1.0]])
    gap = 2.776 * np.sqrt(2 / 3)
    assert claims.over_seeds(seeds + gap, seeds, False) == pytest.approx(0.05, abs=1e-4)
