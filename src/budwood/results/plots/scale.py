"""Placing the values of a column along an axis."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from budwood.results.plots import style
from budwood.results.plots.style import Axis
from budwood.results.selection import Selection
from budwood.results.table import CONFIG_PREFIX

_MAX_TICKS = 8
_RATIO_FOR_A_LOG_SCALE = 30
"""Values with no telling distribution get a log scale if they span at least this factor."""
_NUMERIC_DISTRIBUTIONS = ("uniform(", "integer(", "loguniform(", "normal(")


class AxisTick(NamedTuple):
    """A value that is marked on an axis, and the text beside the mark."""

    value: Any
    label: str


class Scale:
    """Maps the values of one column to places on an axis: by size if all are numbers, or by name.

    The scale is made from the whole run, so that no filter moves a dot.
    """

    def __init__(self, selection: Selection, column: str) -> None:
        self.column = column
        self.name = column.removeprefix(CONFIG_PREFIX)
        values = [row[column] for row in selection.run._rows if column in row]
        self.is_numeric = all(map(style.is_finite, values))
        self.is_log = False
        self._numbers: list[float] = []
        self._category_places: dict[str, int] = {}
        if self.is_numeric:
            self._numbers = sorted(set(values)) or [0]
            self.is_log = self._suits_a_log_scale(selection.run._record.space.get(self.name, ""))
        else:
            categories = dict.fromkeys(map(str, sorted(values, key=_numbers_first)))
            self._category_places = {name: place for place, name in enumerate(categories)}

    def _suits_a_log_scale(self, distribution: str) -> bool:
        lowest = self._numbers[0]
        if lowest <= 0 or not self.column.startswith(CONFIG_PREFIX):
            return False
        if distribution.startswith(_NUMERIC_DISTRIBUTIONS):
            return "log" in distribution
        return self._numbers[-1] >= _RATIO_FOR_A_LOG_SCALE * lowest

    def position(self, value: Any) -> Any:
        """Return the value's coordinate on the axis that `axis` describes."""
        return value if self.is_numeric else self._category_places[str(value)]

    def shift(self, position: float, share: float) -> float:
        """Move a position along the axis by this share of the axis's length."""
        if not self.is_numeric:
            return position + share * len(self._category_places)
        low = self._numbers[0]
        high = self._numbers[-1]
        if self.is_log:
            return float(position * (high / low) ** share)
        return position + share * (high - low)

    def fraction(self, value: Any) -> float:
        """Return how far along the scale the value is, from 0 to 1."""
        if not self.is_numeric:
            return (self._category_places[str(value)] + 0.5) / len(self._category_places)
        transform = math.log if self.is_log else _unchanged
        low = transform(self._numbers[0])
        high = transform(self._numbers[-1])
        return (transform(value) - low) / (high - low) if high > low else 0.5

    def ticks(self) -> list[AxisTick]:
        """Return a tick for each value if there are few values, and otherwise a selection."""
        if not self.is_numeric:
            names = style.sample_evenly(list(self._category_places), 2 * _MAX_TICKS)
            return [AxisTick(name, style.label_text(name, 20)) for name in names]
        numbers = self._numbers
        if len(numbers) > _MAX_TICKS:
            numbers = _round_numbers_between(numbers[0], numbers[-1], self.is_log)
        return [AxisTick(number, _format_number(number)) for number in numbers]

    def axis(self) -> Axis:
        if self.is_numeric and not self.is_log and len(self._numbers) > _MAX_TICKS:
            return style.axis(self.name, type="linear")  # Plotly's own ticks are good here.
        ticks = self.ticks()
        axis = style.axis(
            self.name,
            type="log" if self.is_log else "linear",
            tickvals=[self.position(tick.value) for tick in ticks],
            ticktext=[tick.label for tick in ticks],
        )
        if not self.is_numeric:
            axis["range"] = [-0.5, len(self._category_places) - 0.5]
        return axis


def _numbers_first(value: Any) -> tuple[float, str]:
    """Order the values of a choice such as [2, 10, None]: the numbers by size, then the rest."""
    return (value, "") if style.is_finite(value) else (math.inf, str(value))


def _unchanged(number: float, /) -> float:
    return number


def _format_number(number: float) -> str:
    return f"{number:,}" if type(number) is int else f"{number:g}"


def _round_numbers_between(low: float, high: float, is_log: bool) -> list[float]:
    """Return a few round numbers from `low` to `high`, to serve as ticks."""
    if is_log and high > 4 * low:
        exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        stride = math.ceil(len(exponents) / _MAX_TICKS)
        digits = (1, 2, 5) if high < 200 * low else (1,)
        numbers = [digit * 10.0**exponent for exponent in exponents[::stride] for digit in digits]
    else:
        step = _round_step(high - low)
        multiples = range(math.floor(low / step), math.ceil(high / step) + 1)
        numbers = [multiple * step for multiple in multiples]
    return [number for number in numbers if low <= number <= high]


def _round_step(span: float) -> float:
    """Return the largest of the steps 1, 2, 5, 10, 20 and so on that fits three times in `span`."""
    power_of_ten: float = 10.0 ** math.floor(math.log10(span / 3))
    for digit in (5, 2):
        if span / (digit * power_of_ten) >= 3:
            return digit * power_of_ten
    return power_of_ten
