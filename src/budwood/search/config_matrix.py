"""Configurations as rows of numbers, for the searchers' models.

A number is held as its place in [0, 1], a choice as its index, and a parameter that the trial did
not have as NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood.space.distributions import Numeric
from budwood.space.tree import Parameter, Positions

Array = NDArray[np.float64]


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
        self.rows = np.empty((256, len(parameters)))
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def _cell(self, column: int, position: Any) -> float:
        if position is None:
            return math.nan
        scale = self._scales[column]
        return scale.to_unit(position) if scale else float(position)

    def append(self, positions: Positions) -> None:
        if self._count == len(self.rows):
            self.rows = np.vstack([self.rows, np.empty_like(self.rows)])
        row = [self._cell(column, positions.get(name)) for name, column in self._columns.items()]
        self.rows[self._count] = row
        self._count += 1
        for column, untried in self._untried.items():
            untried.discard(row[column])

    def untried_options(self, parameter: Parameter) -> list[int]:
        return sorted(self._untried[self._columns[parameter.name]])

    def settle(self, points: Array, fixed: Positions) -> None:
        """Give the points the `fixed` positions, and clear the branches that they do not take."""
        for column, parameter in enumerate(self.parameters):
            if parameter.name in fixed:
                points[:, column] = self._cell(column, fixed[parameter.name])
            if parameter.branch is not None:
                choice, option = parameter.branch
                points[points[:, self._columns[choice]] != option, column] = np.nan

    def positions(self, point: Array) -> Positions:
        cells = zip(self.parameters, self._scales, point.tolist(), strict=True)
        return {
            parameter.name: scale.from_unit(cell) if scale else int(cell)
            for parameter, scale, cell in cells
            if not math.isnan(cell)
        }
