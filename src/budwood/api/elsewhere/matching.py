"""Finding the configuration of a space that a result from elsewhere has."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from random import Random
from typing import Any, NamedTuple

from budwood.api.elsewhere.cells import parsed, stands_for
from budwood.api.elsewhere.past_result import PastResult
from budwood.errors import did_you_mean
from budwood.results.table import flatten
from budwood.space.distributions import Choice, Distribution, Numeric, is_finite_number
from budwood.space.nodes import Parameter
from budwood.space.tree import Space


class OutsideSpace(ValueError):
    """A result has a value that the space does not have."""


class Match(NamedTuple):
    """A result's configuration, and the names of the result's values that have gone into it."""

    config: dict[str, Any]
    used: set[str]
    lacking: list[str]
    """The columns of the parameters that were drawn, as the result has no value for them."""


class _Cell(NamedTuple):
    """A value of a result, or an item inside such a value."""

    value: Any
    column: str
    """The name of the whole value."""
    has_its_type: bool
    """False for a float that may have been an int."""


class SpaceMatcher:
    """Matches a space's parameters with the values of results, by name.

    The *column* of a parameter or a constant is its name in the table of trials, such as
    "optimizer.lr". A result may also give it as "lr", if no other column ends like that.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._columns: dict[str, str] = {}
        for parameter in space.parameters:
            self._columns[parameter.name] = self._column_of(parameter)
        self._all_columns = {*self._columns.values(), *_columns_in(space.tree, "")}
        endings = Counter(map(_ending, self._all_columns))
        self._unique_endings = {ending for ending, count in endings.items() if count == 1}

    def _column_of(self, parameter: Parameter) -> str:
        """Returns the parameter's name without the indexes of the options in which it lies."""
        if parameter.branch is None:
            return parameter.name
        choice, index = parameter.branch
        return self._columns[choice] + parameter.name.removeprefix(f"{choice}[{index}]")

    def has_column(self, name: str) -> bool:
        """Returns True if some branch of the space has a parameter or a constant of this name."""
        return name in self._all_columns or name in self._unique_endings

    def match(self, past: PastResult) -> Match:
        """Returns the configuration with exactly the result's values.

        Raises:
            OutsideSpace: A value is not in the space.
            ValueError: The values lack a parameter, or do not show which option they mean.
        """
        cells = _cells_of(past)
        used: set[str] = set()
        config = self._space.build(lambda parameter: self._position(parameter, cells, used))
        for name, constant in flatten(config):
            cell = self._cell_for(name, cells)
            if cell is None or cell.column in used:
                continue
            if not stands_for(cell.value, constant):
                given = name if name in cells else cell.column
                raise OutsideSpace(
                    f"{given} is {cell.value!r}, where the space has {name}={constant!r}"
                )
            used.add(cell.column)
        return Match(config, used, lacking=[])

    def nearest(self, past: PastResult, rng: Random) -> Match:
        """Returns a configuration near the result's. What the result leaves open is drawn."""
        cells = _cells_of(past)
        used: set[str] = set()
        lacking: list[str] = []

        def pick(parameter: Parameter) -> Any:
            distribution = parameter.distribution
            cell = self._cell_for(self._columns[parameter.name], cells)
            try:
                return self._position(parameter, cells, used)
            except ValueError as error:
                if cell is None and not isinstance(error, OutsideSpace):
                    lacking.append(self._columns[parameter.name])
                if cell is None or not is_finite_number(parsed(cell.value)):
                    return distribution.sample(rng)
                return _nearest_position(distribution, parsed(cell.value), rng)

        return Match(self._space.build(pick), used, lacking)

    def _cell_for(self, column: str, cells: dict[str, _Cell]) -> _Cell | None:
        if column not in cells and _ending(column) in self._unique_endings:
            return cells.get(_ending(column))
        return cells.get(column)

    def _position(self, parameter: Parameter, cells: dict[str, _Cell], used: set[str]) -> Any:
        column = self._columns[parameter.name]
        distribution = parameter.distribution
        cell = self._cell_for(column, cells)
        if cell is not None:
            used.add(cell.column)
        position: float | None = None
        if isinstance(distribution, Choice):
            position = self._option(distribution, column, cells, used)
        elif isinstance(distribution, Numeric) and cell is not None:
            position = distribution.locate(parsed(cell.value))
        if position is not None:
            return position

        if cell is not None:
            raise OutsideSpace(f"{column} is {cell.value!r}, which is not in {distribution!r}")
        if any(name.startswith(f"{column}.") for name in cells):
            raise OutsideSpace(f"the values of {column} fit no option of {distribution!r}")
        raise ValueError(f"it has no value for {column}.{did_you_mean(column, cells)}")

    def _option(
        self, choice: Choice, column: str, cells: dict[str, _Cell], used: set[str]
    ) -> int | None:
        """Returns the index of the option that most cells bear out, and that none rules out."""
        cell = self._cell_for(column, cells)
        for index, option in enumerate(choice.options):
            if cell is not None and _is_the_very_value(cell, option):
                return index

        evidence = [self._columns_that_fit(option, column, cells) for option in choice.options]
        most = max(map(len, evidence))
        fitting = [index for index, columns in enumerate(evidence) if len(columns) == most]
        if not most:
            return None
        if len(fitting) > 1:
            raise ValueError(f"its {column} could be any of {len(fitting)} options of {choice!r}")
        used.update(evidence[fitting[0]])
        return fitting[0]

    def _columns_that_fit(self, option: Any, column: str, cells: dict[str, _Cell]) -> list[str]:
        """Returns a column for each of the option's values that a cell has, or none at a misfit."""
        parts = list(_parts_of(option, column))
        columns = []
        # As in Optuna, the cell "sgd" may name the option {"name": "sgd", "momentum": ...}.
        whole = self._cell_for(column, cells)
        if isinstance(option, dict) and whole is not None and _is_one_value(whole.value):
            constants = (part for _, part in parts if not isinstance(part, Distribution))
            if not any(stands_for(whole.value, constant) for constant in constants):
                return []
            columns.append(whole.column)
        for name, part in parts:
            cell = self._cell_for(name, cells)
            if cell is None or isinstance(part, Choice):
                continue
            if isinstance(part, Numeric):
                fits = part.locate(parsed(cell.value)) is not None
            else:
                fits = stands_for(cell.value, part)
            if not fits:
                return []
            columns.append(cell.column)
        return columns


def _is_the_very_value(cell: _Cell, option: Any) -> bool:
    if not cell.has_its_type:
        return False
    has_same_type = isinstance(option, str | int | float) and type(cell.value) is type(option)
    return cell.value is option or (has_same_type and cell.value == option)


def _is_one_value(cell: Any) -> bool:
    return isinstance(parsed(cell), str | int | float)


def _columns_in(value: Any, column: str) -> Iterator[str]:
    """Yields the column of each constant and distribution in a part of a space, in any branch."""
    for name, part in flatten(value, column):
        yield name
        if isinstance(part, Choice):
            for option in part.options:
                yield from _columns_in(option, name)


def _parts_of(option: Any, column: str) -> Iterator[tuple[str, Any]]:
    """Yields an option's constants and distributions, by their columns."""
    if isinstance(option, dict) and not option:
        yield column, None  # An empty dict leaves only empty cells in a table.
    for name, part in flatten(option, column):
        is_sequence = isinstance(part, list | tuple)
        if is_sequence and any(isinstance(item, Distribution) for item in part):
            for index, item in enumerate(part):
                yield from _parts_of(item, f"{name}[{index}]")
        else:
            yield name, part


def _nearest_position(distribution: Distribution, number: float, rng: Random) -> Any:
    if isinstance(distribution, Numeric):
        ends = distribution.from_unit(0), distribution.from_unit(1)
        return distribution.from_unit(distribution.to_unit(min(max(number, ends[0]), ends[1])))
    assert isinstance(distribution, Choice)
    numbers = [each for each in distribution.options if is_finite_number(each)]
    if not numbers:
        return distribution.sample(rng)
    return distribution.options.index(min(numbers, key=lambda each: abs(each - number)))


def _cells_of(past: PastResult) -> dict[str, _Cell]:
    """Returns each value, and each item of a list or dict among them, by its dotted name."""
    cells: dict[str, _Cell] = {}

    def add(name: str, value: Any, column: str) -> None:
        may_have_been_an_int = isinstance(value, float) and value.is_integer()
        cells.setdefault(name, _Cell(value, column, past.keeps_types or not may_have_been_an_int))
        literal = parsed(value)
        if isinstance(literal, dict):
            for key, item in literal.items():
                add(f"{name}.{key}", item, column)
        elif isinstance(literal, list | tuple):
            for index, item in enumerate(literal):
                add(f"{name}[{index}]", item, column)

    for column, value in past.values.items():
        add(column, value, column)

    # A row with a value for "dropout.rate" has an empty cell for "dropout", which is not None.
    filled = [name for name, cell in cells.items() if parsed(cell.value) is not None]
    parents = {name[: dot.start()] for name in filled for dot in re.finditer(r"\.", name)}
    for name in parents.difference(filled):
        cells.pop(name, None)
    return cells


def _ending(column: str) -> str:
    return re.sub(r".*\.", "", column)
