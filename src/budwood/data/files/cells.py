"""Deciding what the cells of one CSV column mean, from all of them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})
_TRUTH = {"true": True, "false": False}
_NUMBER = r"[+-]?(\d+{0}?\d*|{0}\d+)(e[+-]?\d+)?"
_SHAPES = {
    "padded": r"0\d+",
    "rounded": r"[1-9]([.,]\d{1,5})?(?-i:E)\+1[1-9]",  # As Excel leaves a long id.
    "whole": r"[+-]?\d+",
    "power": r"[+-]?(\d+e[+-]?\d+|inf|infinity)",
    "point": _NUMBER.format(r"\."),
    "comma": _NUMBER.format(","),
    "formatted": r"[-+(−]?[$€£]? ?\d{1,3}(([,.' \xa0\u202f]\d{3})*|\d*)([.,]\d+)? ?[%$€£)]?",  # noqa: RUF001
}
_SHAPE = re.compile("|".join(f"(?P<{k}>{v})" for k, v in _SHAPES.items()), re.I | re.A)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""It may be 1.234 or 1234."""
_PADDED = re.compile(r"\n0\d")
_PLAIN = re.compile(r"[-\d\n]*", re.A)
_PLAIN_WITH_POINTS = re.compile(r"[-\d\n.e]*", re.A)


def _shape(cell: str) -> str:
    if match := _SHAPE.fullmatch(cell):
        return str(match.lastgroup)
    lowered = cell.lower()
    return "missing" if lowered in _MISSING else "truth" if lowered in _TRUTH else "text"


def is_a_number(cell: str) -> bool:
    return _shape(cell) in _SHAPES and not cell.isalpha()


class Column:
    def __init__(self, name: str, wanted: type | None, delimiter: str) -> None:
        self._name, self._wanted, self._delimiter = name, wanted, delimiter
        self._first: dict[str, tuple[int, str]] = {}
        """For each shape of cell, the line and the text of the first."""
        self._low = self._high = 0
        self._may_be_grouped = True
        self.type = "str"

    def see(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if self._wanted is str or self._is_as_before(cells, lines[0]):
            return
        for cell, line in zip(map(str.strip, cells), lines, strict=True):
            shape = _shape(cell)
            self._first.setdefault(shape, (line, cell))
            if shape in ("whole", "padded"):
                self._low, self._high = min(self._low, int(cell)), max(self._high, int(cell))
            elif shape in ("point", "comma") and not _GROUPED.fullmatch(cell):
                self._may_be_grouped = False

    def _is_as_before(self, cells: Sequence[str], line: int) -> bool:
        """The quick way, for a block of plain numbers."""
        joined = "\n".join(cells)
        if _PADDED.search(f"\n{joined}"):
            return False
        with suppress(ValueError, OverflowError):
            if _PLAIN.fullmatch(joined):
                values = np.array(cells, np.int64)
                self._low = min(self._low, int(values.min()))
                self._high = max(self._high, int(values.max()))
                self._first.setdefault("whole", (line, cells[0]))
                return True
            if "point" in self._first and not self._may_be_grouped:
                return bool(_PLAIN_WITH_POINTS.fullmatch(joined) and np.array(cells, float).size)
        return False

    def settle(self, path: Path) -> None:
        """Choose its type, or refuse it."""
        first, cure = self._first, f"give columns={{{self._name!r}: str, ...}} to read it as text"

        def refuse(shape: str, why: str) -> ValueError:
            line, cell = first[shape]
            return ValueError(f"{path}, line {line}: {self._name!r} is {cell[:40]!r}, {why}")

        numbers = [shape for shape in _SHAPES if shape in first]
        if not (numbers or self._wanted in (int, float)):
            if first.keys() == {"truth", "missing"}:
                raise refuse("missing", f"where true or false is expected; mend it, or {cure}")
            self.type = "bool" if list(first) == ["truth"] else "str"
            return
        for shape in first.keys() & {"text", "truth"}:
            raise refuse(shape, f"where numbers are expected; mend it, or {cure}")
        if "formatted" in first:
            raise refuse("formatted", f"a formatted number; save plain numbers, or {cure}")
        if "padded" in first and self._wanted is None:
            raise refuse("padded", f"which would lose its zeros; give its type as int, or {cure}")
        if "rounded" in first and self._wanted is not float:
            why = "which looks like an id that a spreadsheet has rounded; if it is none, give"
            raise refuse("rounded", f"{why} columns={{{self._name!r}: float, ...}}")
        if "point" in first and "comma" in first:
            raise refuse("comma", f"but line {first['point'][0]} has a decimal point; mend one")
        points_may_group = self._delimiter == ";" or (self._delimiter != "," and "whole" in first)
        for shape in first.keys() & {"comma", *["point"] * points_may_group}:
            if self._may_be_grouped and self._wanted is not float:
                why = (
                    "which may be a fraction or have a thousands separator; save it with none, or "
                )
                raise refuse(
                    shape, f"{why}if it is a fraction give columns={{{self._name!r}: float, ...}}"
                )
        inexact = [shape for shape in ("missing", "power", "point", "comma") if shape in first]
        if inexact and self._wanted is int:
            raise refuse(inexact[0], "which is no whole number")
        if inexact and self._wanted is None and max(self._high, -self._low) > 2**53:
            raise refuse(inexact[0], "among ids that would lose digits as floats; mend it")
        if inexact or self._wanted is float:
            self.type = "float64"
        elif self._low >= -(2**63) and self._high < 2**63:
            self.type = "int64"
        elif self._low >= 0 and self._high < 2**64:
            self.type = "uint64"
        else:
            raise ValueError(f"{path}: {self._name!r} has numbers of over 64 bits; {cure}")

    def convert(self, cells: Sequence[str]) -> np.ndarray:
        if self.type == "bool":
            return np.array([_TRUTH[cell.strip().lower()] for cell in cells])
        if self.type == "float64" and self._first.keys() & {"missing", "comma", "rounded"}:
            cells = ["nan" if c.strip().lower() in _MISSING else c.replace(",", ".") for c in cells]
        return np.array(cells, object if self.type == "str" else self.type)
