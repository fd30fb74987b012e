"""A Gaussian process on the unit cube, whose function drifts over time."""

from __future__ import annotations

from itertools import product

import numpy as np

_LENGTHS = (0.15, 0.3, 0.6, 1.2)
_MEMORIES = (0.7, 0.9, 0.99)
"""The correlation that is left after one unit of time."""
_NOISES = (0.03, 0.2, 0.8)


class GaussianProcess:
    """Fitted by the marginal likelihood, over a small grid: that is quick, and always the same."""

    def __init__(self, points: np.ndarray, times: np.ndarray, values: np.ndarray) -> None:
        self._points, self._times = points, times
        self._mean, self._scale = values.mean(), values.std() or 1.0
        self._values = (values - self._mean) / self._scale
        self._settings = min(product(_LENGTHS, _MEMORIES, _NOISES), key=self._surprise)

    def _surprise(self, settings: tuple[float, float, float]) -> float:
        self._settings = settings
        factor = self._factor(self._points, self._times)
        whitened = np.linalg.solve(factor, self._values)
        return float(whitened @ whitened / 2 + np.log(factor.diagonal()).sum())

    def _kernel(self, a: np.ndarray, at: np.ndarray, b: np.ndarray, bt: np.ndarray) -> np.ndarray:
        length, memory, _ = self._settings
        squares = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
        kernel: np.ndarray = np.exp(-squares / (2 * length**2)) * memory ** abs(at[:, None] - bt)
        return kernel

    def _factor(self, points: np.ndarray, times: np.ndarray) -> np.ndarray:
        noise = self._settings[2] * np.eye(len(points))
        return np.linalg.cholesky(self._kernel(points, times, points, times) + noise)

    def predict(
        self, points: np.ndarray, time: float, pending: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation. `pending` points have no value yet, but lessen the doubt."""
        known, count = np.vstack([self._points, pending]), len(self._points)
        times = np.append(self._times, [time] * len(pending))
        factor = self._factor(known, times)
        cross = np.linalg.solve(
            factor, self._kernel(known, times, points, np.full(len(points), time))
        )
        mean = cross[:count].T @ np.linalg.solve(factor[:count, :count], self._values)
        deviation = np.sqrt(np.maximum(1 - (cross * cross).sum(0), 0))
        return self._mean + self._scale * mean, self._scale * deviation
