"""An estimator that fits in no time, and whose score on each fold is known."""

import numpy as np
from scipy import stats
from sklearn.base import BaseEstimator

ROWS = np.arange(20.0)[:, None]
SPACE = {"x": stats.uniform(0, 1)}


class Parabola(BaseEstimator):
    """It scores best at x=0.3. The first folds are the easiest, so a partial mean looks good."""

    def __init__(self, x=0.0, other=None, fails_above=1.0):
        self.x = x
        self.other = other
        self.fails_above = fails_above

    def fit(self, rows, y=None):
        if self.x > self.fails_above:
            raise ArithmeticError("x is too large")
        self.is_fitted_ = True
        return self

    def score(self, rows, y=None):
        return -((self.x - 0.3) ** 2) - rows.mean()


def assert_same_results(one, other):
    """Compare two `cv_results_` in everything but their times."""
    assert list(one) == list(other)
    for key in one:
        if not key.endswith("_time"):
            np.testing.assert_equal(list(one[key]), list(other[key]), err_msg=key)
