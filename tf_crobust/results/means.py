"""Intervals and tests for a figure that gives each image a share, and not a yes or a no."""

import numpy as np
from scipy import stats

_TAIL = 0.025
_SIGN_FLIPS, _FLIPS_AT_ONCE = 9999, 500


def mean_interval(shares: np.ndarray) -> tuple[float, float]:
    """Gaffke's 95% interval for the mean of independent values from 0 to 1.

    It allows for one more image that is as bad, or as good, as can be, so it holds for few images
    and for images that are all alike. For zeros and ones it is Clopper and Pearson's.
    """
    return _quantile(np.r_[shares, 0.0], _TAIL), _quantile(np.r_[shares, 1.0], 1 - _TAIL)


def _quantile(values: np.ndarray, level: float) -> float:
    """Of their mean under uniformly random weights, by the beta law of that mean and variance."""
    low, span = values.min(), np.ptp(values)
    if not span:
        return float(low)
    scaled = (values - low) / span
    mean, variance = scaled.mean(), scaled.var() / (len(values) + 1)
    size = mean * (1 - mean) / variance - 1
    return float(low + span * stats.beta.ppf(level, mean * size, (1 - mean) * size))


def p_value_of_changes(changes: np.ndarray) -> float:
    """The two-sided test that flips the sign of each image's change. For ±1 it is McNemar's."""
    changes = changes[changes != 0]
    if len(np.unique(abs(changes).round(9))) <= 1:
        count = len(changes)
        return float(stats.binomtest(int((changes > 0).sum()), count).pvalue) if count else 1.0
    settings = {"n_resamples": _SIGN_FLIPS, "batch": _FLIPS_AT_ONCE, "random_state": 0}
    test = stats.permutation_test([changes], np.sum, permutation_type="samples", **settings)
    return float(test.pvalue)
