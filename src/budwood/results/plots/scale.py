"""Placing the values of a column along an axis."""

from __future__ import annotations

import math
from typing import Any

from budwood.results.plots.style import axis, evenly, is_finite, text
from budwood.results.selection import Selection
from budwood.results.table import CONFIG_PREFIX

_MOST_TICKS, _WIDE = 8, 30


def _round_numbers(low: float, high: float, is_log: bool) -> list[float]:
    """A few between the two."""
    if is_log and high > 4 * low:
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        digits = (1, 2, 5) if high < 200 * low else (1,)
        numbers = [d * 10.0**n for n in decades[:: -(-len(decades) // 8)] for d in digits]
    else:
        unit = 10.0 ** math.floor(math.log10((high - low) / 3))
        step = next(d * unit for d in (5, 2, 1) if d == 1 or (high - low) / (d * unit) >= 3)
        numbers = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return [number for number in numbers if low <= number <= high]


class Scale:
    """It is that of the whole run, so that a filter moves nothing."""

    def __init__(self, selection: Selection, column: str) -> None:
        self.column, self.name = column, column.removeprefix(CONFIG_PREFIX)
        values = [row[column] for row in selection.run._rows if column in row]
        self.is_numeric = all(map(is_finite, values))
        self._options: dict[str, int] = {}
        self.is_log = False
        if self.is_numeric:
            self._values = sorted(set(values)) or [0]
            self.is_log = self._wants_log(selection.run._record.space.get(self.name, ""))
        else:
            self._options = {name: n for n, name in enumerate(sorted(set(map(str, values))))}

    def _wants_log(self, distribution: str) -> bool:
        if (low := self._values[0]) <= 0 or not self.column.startswith(CONFIG_PREFIX):
            return False
        if distribution.startswith(("uniform(", "integer(", "loguniform(", "normal(")):
            return "log" in distribution
        return bool(self._values[-1] >= _WIDE * low)

    def position(self, value: Any) -> Any:
        return value if self.is_numeric else self._options[str(value)]

    def unit(self, value: Any) -> float:
        """From 0 to 1."""
        if not self.is_numeric:
            return (self._options[str(value)] + 0.5) / len(self._options)
        numbers = self._values[0], self._values[-1], value
        low, high, own = map(math.log, numbers) if self.is_log else numbers
        return (own - low) / (high - low) if high > low else 0.5

    def ticks(self) -> list[tuple[Any, str]]:
        if not self.is_numeric:
            return [(name, text(name, 20)) for name in evenly(list(self._options), 2 * _MOST_TICKS)]
        values = self._values
        if len(values) > _MOST_TICKS:
            values = _round_numbers(values[0], values[-1], self.is_log)
        return [(value, f"{value:,}" if type(value) is int else f"{value:g}") for value in values]

    def axis(self) -> dict[str, Any]:
        if self.is_numeric and not self.is_log and len(self._values) > _MOST_TICKS:
            return axis(self.name, type="linear")
        values, labels = zip(*self.ticks(), strict=True)
        ticks = {"tickvals": list(map(self.position, values)), "ticktext": list(labels)}
        ends = {} if self.is_numeric else {"range": [-0.5, len(self._options) - 0.5]}
        return axis(self.name, type="log" if self.is_log else "linear", **ticks, **ends)
