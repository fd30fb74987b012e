"""Gaussian process regression for a function of a point in the unit cube and of time.

The covariance of two observations, at the points x and x' and the times t and t', is the sum of:

- the signal: signal variance * Matérn 5/2 kernel, with a length scale for each parameter and
  for time;
- the trend: 1 + 4 t t', which makes the mean an unknown straight line over time;
- the curve's own deviation: curve variance * (0.3 + min(t, t')), a random walk that the
  observations of one learning curve share;
- the noise: the noise variance, between an observation and itself.

The formulas are those of Rasmussen and Williams, "Gaussian Processes for Machine Learning" (2006).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController


class _LogNormalPrior(NamedTuple):
    """A belief about one hyperparameter of the kernel."""

    median: float
    log_std: float
    """The standard deviation of the logarithm."""


_LENGTH_SCALE_PRIOR = _LogNormalPrior(0.36, 0.8)
"""The median is multiplied by the square root of the number of parameters, as distances grow so."""
_TIME_SCALE_PRIOR = _LogNormalPrior(1.5, 0.5)
_SIGNAL_VARIANCE_PRIOR = _LogNormalPrior(1, 1)
_NOISE_VARIANCE_PRIOR = _LogNormalPrior(0.01, 1.5)
_CURVE_VARIANCE_PRIOR = _LogNormalPrior(0.05, 1)

_FITTING_ROUNDS = 8
_RPROP_FIRST_STEP = 0.3
_RPROP_GROWTH = 1.2
_RPROP_SHRINKAGE = 0.5

_JITTER = 1e-6
"""This is added to the diagonal, so that the covariance can always be inverted."""
_MIN_VARIANCE = 1e-12


class Prediction(NamedTuple):
    """The posterior mean and standard deviation at each of some points."""

    mean: np.ndarray
    std: np.ndarray


class GaussianProcess:
    """A Gaussian process that is fitted to the given observations when it is made.

    The hyperparameters are fitted from their priors' medians, in a fixed number of rounds. So the
    same data always give the same model.

    Args:
        points: A row of features for each observation. The last column is the time.
        values: The value of each observation.
        groups: For each column but the last, the index of its parameter. The columns of one
            parameter share a length scale. By default, each column is a parameter.
        curve_ids: For each observation, the learning curve that it lies on.
    """

    def __init__(
        self,
        points: np.ndarray,
        values: np.ndarray,
        groups: Sequence[int] | None = None,
        curve_ids: np.ndarray | None = None,
    ) -> None:
        if groups is None:
            groups = range(points.shape[1] - 1)
        parameter_count = max(groups) + 1
        self._points = points
        self._groups = np.array([*groups, parameter_count])
        """The index of each column's length scale. Time has the last length scale."""
        self._curve_kernel = _curve_kernel(points[:, -1], curve_ids)

        self._value_mean = values.mean()
        self._value_std = values.std() or 1.0
        self._standardised_values = (values - self._value_mean) / self._value_std

        self._fit_hyperparameters(_priors(parameter_count))
        self._inverse_covariance = np.linalg.inv(self._covariance())
        self._alpha = self._inverse_covariance @ self._standardised_values
        """K^-1 y: the weight of each observation's kernel in the posterior mean."""

    def add_pending(self, points: np.ndarray) -> None:
        """Add points whose values are not known yet, such as those of running trials.

        The variance shrinks around these points, and the mean stays as it is.
        """
        if len(points):
            self._points = np.vstack([self._points, points])
            self._alpha = np.append(self._alpha, np.zeros(len(points)))
            self._inverse_covariance = np.linalg.inv(self._covariance())

    def mean(self, points: np.ndarray) -> np.ndarray:
        """Return the posterior mean alone, which is cheaper than `predict`."""
        return self._posterior_mean(self._cross_covariance(points))

    def predict(self, points: np.ndarray) -> Prediction:
        cross = self._cross_covariance(points)
        times = points[:, -1]
        prior_variance = self._signal_variance + 1 + 4 * times**2
        explained_variance = (cross @ self._inverse_covariance * cross).sum(1)
        variance = np.maximum(prior_variance - explained_variance, _MIN_VARIANCE)
        return Prediction(self._posterior_mean(cross), self._value_std * np.sqrt(variance))

    def _posterior_mean(self, cross_covariance: np.ndarray) -> np.ndarray:
        return np.asarray(self._value_mean + self._value_std * (cross_covariance @ self._alpha))

    def _cross_covariance(self, points: np.ndarray) -> np.ndarray:
        """Return the covariance of the signal and trend between `points` and the model's points."""
        matern = _matern(points / self._length_scales, self._points / self._length_scales)
        trend = _trend_kernel(points, self._points)
        return np.asarray(self._signal_variance * matern.kernel + trend)

    def _covariance(self) -> np.ndarray:
        """Return the covariance K among the model's points, the pending points included."""
        noise = (self._noise_variance + _JITTER) * np.eye(len(self._points))
        covariance = self._cross_covariance(self._points) + noise
        observed = len(self._curve_kernel)
        covariance[:observed, :observed] += self._curve_variance * self._curve_kernel
        return np.asarray(covariance)

    def _fit_hyperparameters(self, priors: list[_LogNormalPrior]) -> None:
        """Climb the posterior density of the hyperparameters' logarithms.

        The method is Rprop, which uses only the signs of the gradient and needs no line search.
        """
        medians, log_stds = np.transpose(priors)
        log_medians = np.log(medians)
        trend = _trend_kernel(self._points, self._points)
        identity = np.eye(len(self._points))

        logs = log_medians
        step_sizes = np.full(len(priors), _RPROP_FIRST_STEP)
        previous_signs = np.zeros(len(priors))
        for _ in range(_FITTING_ROUNDS):
            self._set_hyperparameters(logs)
            prior_gradient = (log_medians - logs) / log_stds**2
            signs = np.sign(self._likelihood_gradient(trend, identity) + prior_gradient)
            agreement = signs * previous_signs
            step_sizes[agreement > 0] *= _RPROP_GROWTH
            step_sizes[agreement < 0] *= _RPROP_SHRINKAGE
            logs = logs + step_sizes * signs
            previous_signs = signs
        self._set_hyperparameters(logs)

    def _set_hyperparameters(self, logs: np.ndarray) -> None:
        """Take the hyperparameters from their logarithms, which are in the order of `_priors`."""
        hyperparameters = np.exp(logs)
        self._length_scales = hyperparameters[self._groups]
        self._signal_variance, self._noise_variance, self._curve_variance = hyperparameters[-3:]

    def _likelihood_gradient(self, trend: np.ndarray, identity: np.ndarray) -> np.ndarray:
        """Return the gradient of the log marginal likelihood by the hyperparameters' logarithms.

        For each logarithm h it is trace((alpha alpha^T - K^-1) dK/dh) / 2 (equation 5.9).
        """
        scaled = self._points / self._length_scales
        matern = _matern(scaled, scaled)
        signal = self._signal_variance * matern.kernel
        noise = self._noise_variance * identity
        curves = self._curve_variance * self._curve_kernel
        inverse = np.linalg.inv(trend + (signal + noise + curves) + _JITTER * identity)
        alpha = inverse @ self._standardised_values
        sensitivity = np.outer(alpha, alpha) - inverse

        # For a column x, the trace is the sum of weights[i, j] * (x[i] - x[j])^2 over all pairs.
        # The square is multiplied out, so that no array of pairs is needed for each column.
        weights = sensitivity * matern.slope * self._signal_variance
        by_column = weights.sum(1) @ scaled**2 - (weights @ scaled * scaled).sum(0)
        by_length_scale = np.bincount(self._groups, by_column)
        # The derivative of K by the logarithm of a variance is that variance's own term of K.
        by_variance = [np.vdot(sensitivity, term) / 2 for term in (signal, noise, curves)]
        return np.append(by_length_scale, by_variance)


def _priors(parameter_count: int) -> list[_LogNormalPrior]:
    """Return the prior of each hyperparameter: first the length scales, then the variances."""
    median = _LENGTH_SCALE_PRIOR.median * parameter_count**0.5
    length_scales = [_LogNormalPrior(median, _LENGTH_SCALE_PRIOR.log_std)] * parameter_count
    variances = [_SIGNAL_VARIANCE_PRIOR, _NOISE_VARIANCE_PRIOR, _CURVE_VARIANCE_PRIOR]
    return [*length_scales, _TIME_SCALE_PRIOR, *variances]


class _Matern(NamedTuple):
    """The values of a Matérn kernel, with what its gradient needs."""

    kernel: np.ndarray
    slope: np.ndarray
    """Multiplied by the squared distance along one column, this is the kernel's derivative by the
    logarithm of that column's length scale."""


def _matern(a: np.ndarray, b: np.ndarray) -> _Matern:
    """Compute the Matérn 5/2 kernel between points that have been divided by the length scales.

    The kernel is (1 + s + s^2 / 3) exp(-s), where s is the distance times the square root of 5.
    """
    squared_distances = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
    s_squared = np.maximum(squared_distances, 0) * 5
    s = np.sqrt(s_squared)
    decay = np.exp(-s)
    first_terms = (1 + s) * decay
    return _Matern(kernel=first_terms + s_squared / 3 * decay, slope=first_terms * (5 / 3))


def _trend_kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the linear kernel over time, which is the last column of the points."""
    return np.asarray(1 + 4 * np.outer(a[:, -1], b[:, -1]))


def _curve_kernel(times: np.ndarray, curve_ids: np.ndarray | None) -> np.ndarray:
    """Return the kernel of the deviation that the observations of one curve have in common."""
    if curve_ids is None or len(set(curve_ids)) == len(curve_ids):
        # With one observation on each curve, the deviation cannot be told apart from the noise.
        return np.zeros((len(times), len(times)))
    is_same_curve = curve_ids[:, None] == curve_ids
    return np.where(is_same_curve, 0.3 + np.minimum.outer(times, times), 0.0)


def single_blas_thread() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread inside a `with` block.

    With matrices this small, more threads would only wait for the cores that the workers are using.
    """
    limit: AbstractContextManager[Any] = _thread_pools().limit(limits=1, user_api="blas")
    return limit


@functools.cache
def _thread_pools() -> Any:
    return ThreadpoolController()
