"""A Gaussian process over points in the unit cube, whose function changes with time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

_FITTING_ROUNDS = 8
_JITTER = 1e-6
# The priors of the settings are log-normal: a median, and the deviation of the logarithm.
_LENGTH, _MEMORY = (0.36, 0.8), (1.5, 0.5)
"""Along a parameter, to be multiplied by the root of their number; and along time."""
_SIGNAL, _NOISE, _QUIRK = (1, 1), (0.01, 1.5), (0.05, 1)


@functools.cache
def _thread_pools() -> Any:
    return ThreadpoolController()


def single_blas_thread() -> AbstractContextManager[Any]:
    """For matrices this small, BLAS threads only wait for cores that the workers are using."""
    limit: AbstractContextManager[Any] = _thread_pools().limit(limits=1, user_api="blas")
    return limit


def _matern(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 5/2 kernel, and how it changes with a length, for each square unit of distance."""
    squares = np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0) * 5
    distance = np.sqrt(squares)
    decay = np.exp(-distance)
    near = (1 + distance) * decay
    return near + squares / 3 * decay, near * (5 / 3)


def _trend(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The mean is an unknown line over time."""
    return np.asarray(1 + 4 * np.outer(a[:, -1], b[:, -1]))


class GaussianProcess:
    """The settings are fitted anew, in a fixed number of rounds: the same data give the same model.

    Args:
        points: A row for each value. The last column is its time.
        groups: For each other column, its parameter. Those of one parameter share a length.
        owners: Rows with the same owner lie on one curve, which has quirks of its own.
    """

    def __init__(
        self,
        points: np.ndarray,
        values: np.ndarray,
        groups: Sequence[int] | None = None,
        owners: np.ndarray | None = None,
    ) -> None:
        groups = range(points.shape[1] - 1) if groups is None else groups
        count, times = max(groups) + 1, points[:, -1]
        self._points, self._groups = points, np.array([*groups, count])
        self._mean, self._scale = values.mean(), values.std() or 1.0
        self._values = (values - self._mean) / self._scale
        self._quirks = np.zeros((len(points),) * 2)
        if owners is not None and len(set(owners)) < len(owners):
            self._quirks = (owners[:, None] == owners) * (0.3 + np.minimum.outer(times, times))
        length = _LENGTH[0] * count**0.5, _LENGTH[1]
        self._fit(*np.transpose([length] * count + [_MEMORY, _SIGNAL, _NOISE, _QUIRK]))
        self._inverse = np.linalg.inv(self._covariance())
        self._weights = self._inverse @ self._values

    def _take(self, logs: np.ndarray) -> None:
        *lengths, self._signal, self._noise, self._quirk = np.exp(logs)
        self._lengths = np.array(lengths)[self._groups]

    def _fit(self, medians: np.ndarray, deviations: np.ndarray) -> None:
        """Climb the posterior by the signs of its gradient (Rprop), which needs no line search."""
        logs, strides, last = np.log(medians), np.full(len(medians), 0.3), np.zeros(len(medians))
        fixed, identity = _trend(self._points, self._points), np.eye(len(self._points))
        for _ in range(_FITTING_ROUNDS):
            self._take(logs)
            scaled = self._points / self._lengths
            kernel, slope = _matern(scaled, scaled)
            parts = self._signal * kernel, self._noise * identity, self._quirk * self._quirks
            inverse = np.linalg.inv(fixed + sum(parts) + _JITTER * identity)
            weights = inverse @ self._values
            misfit = np.outer(weights, weights) - inverse
            pull = misfit * slope * self._signal
            by_column = pull.sum(1) @ scaled**2 - (pull @ scaled * scaled).sum(0)
            by_part = [np.vdot(misfit, part) / 2 for part in parts]
            gradient = np.append(np.bincount(self._groups, by_column), by_part)
            signs = np.sign(gradient - (logs - np.log(medians)) / deviations**2)
            strides *= np.select([signs * last > 0, signs * last < 0], [1.2, 0.5], 1)
            logs, last = logs + strides * signs, signs
        self._take(logs)

    def _kernel(self, points: np.ndarray) -> np.ndarray:
        near, _ = _matern(points / self._lengths, self._points / self._lengths)
        return np.asarray(self._signal * near + _trend(points, self._points))

    def _covariance(self) -> np.ndarray:
        covariance = self._kernel(self._points) + (self._noise + _JITTER) * np.eye(
            len(self._points)
        )
        covariance[: len(self._quirks), : len(self._quirks)] += self._quirk * self._quirks
        return np.asarray(covariance)

    def expect(self, pending: np.ndarray) -> None:
        """These points have no value yet, but will lessen the doubt around them."""
        if len(pending):
            self._points = np.vstack([self._points, pending])
            self._weights = np.append(self._weights, np.zeros(len(pending)))
            self._inverse = np.linalg.inv(self._covariance())

    def mean(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self._mean + self._scale * (self._kernel(points) @ self._weights))

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation."""
        kernel = self._kernel(points)
        prior = self._signal + 1 + 4 * points[:, -1] ** 2
        variance = np.maximum(prior - (kernel @ self._inverse * kernel).sum(1), 1e-12)
        return self._mean + self._scale * (kernel @ self._weights), self._scale * np.sqrt(variance)
