"""Configurations as the rows of a matrix of floats, for the searchers' models."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from budwood.space.distributions import Numeric
from budwood.space.nodes import Parameter, Positions

Array = NDArray[np.float64]

_INITIAL_CAPACITY = 256


class ConfigMatrix:
    """Holds a row for each configuration and a column for each parameter.

    A number is encoded as its place in [0, 1], and a choice as the index of its option. A parameter
    that the configuration lacks, as in a branch that was not taken, is NaN.

    Attributes:
        rows: The matrix. Only its first `len(self)` rows are filled.
        option_counts: The number of options, for each of `choice_columns`.
        half_steps: Half the average distance in [0, 1] between two neighbouring values, for each
            of `numeric_columns`. It is 0 for a continuous parameter.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = list(parameters)
        self.rows = np.empty((_INITIAL_CAPACITY, len(parameters)))
        self._count = 0
        self._column_by_name = {p.name: column for column, p in enumerate(parameters)}

        self.numeric_columns: list[int] = []
        self.choice_columns: list[int] = []
        self._numerics: list[Numeric | None] = []
        """The distribution of each numeric column, and None for each choice column."""
        for column, parameter in enumerate(parameters):
            if isinstance(parameter.distribution, Numeric):
                self.numeric_columns.append(column)
                self._numerics.append(parameter.distribution)
            else:
                self.choice_columns.append(column)
                self._numerics.append(None)

        sizes = np.array([float(parameter.distribution.size) for parameter in parameters])
        self.option_counts = sizes[self.choice_columns]
        self.half_steps = 0.5 / sizes[self.numeric_columns]
        self._untried = {column: set(range(int(sizes[column]))) for column in self.choice_columns}

    def __len__(self) -> int:
        return self._count

    def append(self, positions: Positions) -> None:
        """Encode one configuration as the next row."""
        if self._count == len(self.rows):
            self.rows = np.vstack([self.rows, np.empty_like(self.rows)])
        row = [
            self._encode(column, positions.get(name))
            for name, column in self._column_by_name.items()
        ]
        self.rows[self._count] = row
        self._count += 1
        for column, untried in self._untried.items():
            untried.discard(row[column])

    def decode(self, row: Array) -> Positions:
        """Return the positions that a row stands for."""
        cells = zip(self.parameters, self._numerics, row.tolist(), strict=True)
        return {
            parameter.name: int(cell) if numeric is None else numeric.from_unit(cell)
            for parameter, numeric, cell in cells
            if not math.isnan(cell)
        }

    def untried_options(self, choice: Parameter) -> list[int]:
        """Return the indexes of the options of `choice` that no row has."""
        return sorted(self._untried[self._column_by_name[choice.name]])

    def constrain(self, candidates: Array, fixed: Positions) -> None:
        """Give the candidates the `fixed` positions, and clear the branches that they do not take.

        The candidates are changed in place.
        """
        for column, parameter in enumerate(self.parameters):
            if parameter.name in fixed:
                candidates[:, column] = self._encode(column, fixed[parameter.name])
            if parameter.branch is not None:
                choice, option = parameter.branch
                is_inactive = candidates[:, self._column_by_name[choice]] != option
                candidates[is_inactive, column] = np.nan

    def _encode(self, column: int, position: Any) -> float:
        if position is None:
            return math.nan
        numeric = self._numerics[column]
        return float(position) if numeric is None else numeric.to_unit(position)
