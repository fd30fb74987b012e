"""Kernel densities over configurations, for TPE.

A row is one trial. A number is held as its place in [0, 1], a choice as its index, and a
parameter that the trial did not have as NaN.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood.space.distributions import Numeric
from budwood.space.tree import Parameter

Array = NDArray[np.float64]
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


class Table:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = list(parameters)
        self._columns = {parameter.name: index for index, parameter in enumerate(parameters)}
        self._scales = [
            p.distribution if isinstance(p.distribution, Numeric) else None for p in parameters
        ]
        self.numbers = [index for index, scale in enumerate(self._scales) if scale]
        self.choices = [index for index, scale in enumerate(self._scales) if not scale]
        sizes = np.array([float(parameter.distribution.size) for parameter in parameters])
        self.sizes, self.half_cells = sizes[self.choices], 0.5 / sizes[self.numbers]
        self._untried = {index: set(range(int(sizes[index]))) for index in self.choices}
        self._rows = np.empty((256, len(parameters)))
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def _cell(self, column: int, position: Any) -> float:
        if position is None:
            return math.nan
        scale = self._scales[column]
        return scale.to_unit(position) if scale else float(position)

    def append(self, positions: dict[str, Any]) -> None:
        if self._count == len(self._rows):
            self._rows = np.vstack([self._rows, np.empty_like(self._rows)])
        row = [self._cell(column, positions.get(name)) for name, column in self._columns.items()]
        self._rows[self._count] = row
        self._count += 1
        for column, untried in self._untried.items():
            untried.discard(row[column])

    def untried_options(self, parameter: Parameter) -> list[int]:
        return sorted(self._untried[self._columns[parameter.name]])

    def propose(
        self, good: list[int], bad: list[int], fixed: dict[str, Any], count: int, seeds: Random
    ) -> Iterator[dict[str, Any]]:
        """Candidates with the `fixed` positions, the most promising first."""
        by_rank = np.arange(len(good), 0, -1.0)
        better = _Density(self, self._rows[good], by_rank)
        worse = _Density(self, self._rows[bad], np.ones(len(bad)))
        points = better.sample(count, np.random.default_rng(seeds.getrandbits(64)))
        for column, parameter in enumerate(self.parameters):
            if parameter.name in fixed:
                points[:, column] = self._cell(column, fixed[parameter.name])
            if parameter.branch is not None:
                choice, option = parameter.branch
                points[points[:, self._columns[choice]] != option, column] = np.nan
        for index in np.argsort(worse.log_at(points) - better.log_at(points), kind="stable"):
            cells = zip(self.parameters, self._scales, points[index].tolist(), strict=True)
            yield {
                parameter.name: scale.from_unit(cell) if scale else int(cell)
                for parameter, scale, cell in cells
                if not math.isnan(cell)
            }
