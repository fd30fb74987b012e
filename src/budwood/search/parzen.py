"""Kernel densities over configurations, for TPE."""

from __future__ import annotations

import math
from collections.abc import Iterator
from random import Random

import numpy as np

from budwood.search.config_matrix import Array, Table
from budwood.space.tree import Positions

_LOG_SQRT_TAU = 0.5 * math.log(2 * math.pi)


def _normal_cdf(z: Array) -> Array:
    """Within 0.0002, which spares the driver an import of scipy."""
    return 0.5 + 0.5 * np.tanh(0.7978845608 * z * (1 + 0.044715 * z * z))


class _Density:
    """A weighted mixture with one kernel for each row, and one that is flat.

    Where a row has no value, its kernel is flat in that parameter.
    """

    def __init__(self, table: Table, rows: Array, weights: Array) -> None:
        self._table = table
        rows = np.vstack([rows, np.full(rows.shape[1], np.nan)])
        weights = np.append(weights, weights.mean() if len(weights) else 1.0)
        self._weights = weights / weights.sum()
        numbers, self._options = rows[:, table.numbers], rows[:, table.choices]
        self._known = ~np.isnan(numbers)
        self._centres = np.where(self._known, numbers, 0.5)

        count = np.maximum(self._known.sum(0), 1)
        mean = (self._centres * self._known).sum(0) / count
        spread = np.sqrt((((self._centres - mean) * self._known) ** 2).sum(0) / count)
        scott = spread * count ** (-1 / (len(table.parameters) + 4))
        # Scott's rule suits one hill; half of it resolves several. The floor keeps the kernels
        # from closing in on a point faster than the trials that support it add up.
        floor = np.maximum(0.5 / (count + 1), table.half_cells)
        self._widths = np.clip(0.5 * scott, floor, np.maximum(floor, 0.35))
        self._stray = 0.7 / (1 + (~np.isnan(self._options)).sum(0)) ** 0.5
        """The chance that a kernel gives a random option in place of its own."""

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        table = self._table
        kernels = np.searchsorted(np.cumsum(self._weights)[:-1], rng.random(count))
        out = rng.random((count, len(table.parameters)))

        near = self._centres[kernels] + self._widths * rng.standard_normal(
            (count, len(table.numbers))
        )
        near = 1 - np.abs(1 - np.abs(near) % 2)  # Folded back into [0, 1].
        out[:, table.numbers] = np.where(self._known[kernels], near, out[:, table.numbers])

        if table.choices:
            own = self._options[kernels]
            strays = np.isnan(own) | (rng.random(own.shape) < self._stray)
            out[:, table.choices] = np.where(
                strays, (out[:, table.choices] * table.sizes) // 1, own
            )
        return out

    def log_at(self, points: Array) -> Array:
        """The log density of each point, relative to the flat one."""
        table = self._table
        present = ~np.isnan(points[:, table.numbers])
        x = np.where(present, points[:, table.numbers], 0.0) / self._widths
        mu = self._centres / self._widths
        mass = _normal_cdf(1 / self._widths - mu) - _normal_cdf(-mu)
        constant = 0.5 * mu * mu + np.log(mass * self._widths) + _LOG_SQRT_TAU
        # The square (x - mu)^2 is multiplied out, so that every pair is summed in one product.
        left = np.hstack([x, -0.5 * x * x, -1.0 * present])
        right = np.hstack([mu, np.ones_like(mu), constant]) * np.tile(self._known, 3)
        logs = np.einsum("pd,kd->pk", left, right) + np.log(self._weights)

        for index, column in enumerate(table.choices):
            own, given, stray = self._options[:, index], points[:, column, None], self._stray[index]
            match = math.log(stray + (1 - stray) * table.sizes[index])
            log = np.where(given == own, match, math.log(stray))
            logs += np.where(np.isnan(given) | np.isnan(own), 0.0, log)
        top = logs.max(1)
        return np.asarray(top + np.log(np.exp(logs - top[:, None]).sum(1)))


def propose(
    table: Table, good: list[int], bad: list[int], fixed: Positions, count: int, seeds: Random
) -> Iterator[Positions]:
    """Candidates with the `fixed` positions, the most promising first."""
    better = _Density(table, table.rows[good], np.arange(len(good), 0, -1.0))
    worse = _Density(table, table.rows[bad], np.ones(len(bad)))
    points = better.sample(count, np.random.default_rng(seeds.getrandbits(64)))
    table.settle(points, fixed)
    order = np.argsort(worse.log_at(points) - better.log_at(points), kind="stable")
    return map(table.positions, points[order])
