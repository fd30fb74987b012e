"""Choosing the type of a CSV column from all of its cells.

A column is refused whenever a guess could silently change its numbers: "1.234" may be a fraction
or a thousand, and "007" may be an id whose zeros matter.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np


class _Form(StrEnum):
    """How a cell is written. A pickled `Column` holds these values, so they must not change."""

    MISSING = "missing"
    BOOLEAN = "truth"
    TEXT = "text"
    ZERO_PADDED = "padded"
    SIGNED_AND_PADDED = "signed"
    ROUNDED_ID = "rounded"
    INTEGER = "whole"
    PLUS_SIGN = "plus"
    LETTER_E = "letter"
    EXPONENT = "power"
    DECIMAL_POINT = "point"
    DECIMAL_COMMA = "comma"
    FORMATTED = "formatted"


MISSING_WORDS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})
_BOOLEAN_WORDS = {"true": True, "false": False}

_DECIMAL = r"[+-]?(\d+{mark}?\d*|{mark}\d+)(e[+-]?\d+)?"
_FORMATTED = (
    r"[-+(\u2212]?[$€£]? ?"  # A sign or an accountant's bracket, and a currency.
    r"\d{1,3}(([,.' \xa0\u202f]\d{3})*|\d*)"  # Digits, perhaps in groups of three.
    r"([.,]\d+)?"  # A fraction.
    r" ?[%$€£)]?"
)
_NUMBER_PATTERNS = {
    _Form.ZERO_PADDED: r"0\d+",
    _Form.SIGNED_AND_PADDED: r"[+-]0\d+",
    _Form.ROUNDED_ID: r"[1-9]([.,]\d{1,5})?(?-i:E)\+1[1-9]",  # Excel saves ids as 1.23457E+18.
    _Form.INTEGER: r"-?\d+",
    _Form.PLUS_SIGN: r"\+\d+",
    _Form.LETTER_E: r"\d+e\d+",  # Programs write 1e+03 or 1.0e3, so this may be a hexadecimal id.
    _Form.EXPONENT: r"[+-]?(\d+e[+-]?\d+|inf|infinity)",
    _Form.DECIMAL_POINT: _DECIMAL.format(mark=r"\."),
    _Form.DECIMAL_COMMA: _DECIMAL.format(mark=","),
    _Form.FORMATTED: _FORMATTED,
}
"""A number has the first form whose pattern it matches."""
_NUMBER = re.compile(
    "|".join(f"(?P<{form}>{pattern})" for form, pattern in _NUMBER_PATTERNS.items()),
    re.IGNORECASE | re.ASCII,
)
_FORM_BY_GROUP: dict[str | None, _Form] = {form.value: form for form in _NUMBER_PATTERNS}

_INTEGER_FORMS = (_Form.INTEGER, _Form.PLUS_SIGN, _Form.ZERO_PADDED, _Form.SIGNED_AND_PADDED)
_DECIMAL_FORMS = (_Form.DECIMAL_POINT, _Form.DECIMAL_COMMA)
_FORMS_THAT_NEED_FLOATS = (_Form.MISSING, _Form.LETTER_E, _Form.EXPONENT, *_DECIMAL_FORMS)
_FORMS_THAT_NUMPY_MAY_REJECT = (_Form.MISSING, _Form.DECIMAL_COMMA, _Form.ROUNDED_ID)

_FRACTION_OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""Matches a cell such as "1.234", which may also mean 1234."""
_LARGEST_EXACT_FLOAT = 2**53
_SEPARATED_NUMBERS = re.compile(r"\d+ *([|; ])[\d|; ]*")
_WHOLE_FLOAT = re.compile(r"-?\d+\.0", re.ASCII)

# These patterns are for a whole block of cells, with one cell to a line.
_ZERO_PADDED_LINE = re.compile(r"\n-?0\d")
_PLAIN_INTEGER_LINES = re.compile(r"[-\d\n]*", re.ASCII)
_PLAIN_FLOAT_LINES = re.compile(r"[-\d\n.e]*", re.ASCII)


def _form_of(cell: str) -> _Form:
    if (match := _NUMBER.fullmatch(cell)) is not None:
        return _FORM_BY_GROUP[match.lastgroup]
    word = cell.lower()
    if word in MISSING_WORDS:
        return _Form.MISSING
    if word in _BOOLEAN_WORDS:
        return _Form.BOOLEAN
    return _Form.TEXT


def is_a_number(cell: str) -> bool:
    """Tell whether a cell is a number in digits. "inf" is not, as it may be a column's name."""
    return _form_of(cell) in _NUMBER_PATTERNS and not cell.isalpha()


class _Example(NamedTuple):
    """A cell that an error message can quote."""

    line: int
    cell: str


class Column:
    """Observes every cell of one CSV column, chooses its type, and then converts its cells.

    A checkpoint may hold a pickled column, so `convert` reads only `type` and the keys of `_first`,
    and these two attributes keep their names.
    """

    def __init__(self, path: Path, name: str, requested_type: type | None, delimiter: str) -> None:
        self._path = path
        self._name = name
        self._requested_type = requested_type
        self._delimiter = delimiter
        self._first: dict[_Form, _Example] = {}
        """The first cell of each form that the column has."""
        self._min_integer = 0
        self._max_integer = 0
        self._has_clear_fraction = False
        """True once a cell such as "0.5" has shown that its mark is no thousands separator."""
        self._has_warned_of_floats = False
        self.type = "str"

    def observe(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        """Note the forms of a block of cells, which are on these lines of the file."""
        if self._requested_type is str:
            self._warn_of_ids_saved_as_floats(cells, lines)
            return
        if self._observe_plain_numbers(cells, lines[0]):
            return
        for cell, line in zip(map(str.strip, cells), lines, strict=True):
            form = _form_of(cell)
            if form not in self._first:
                self._first[form] = _Example(line, cell)
            if form in _INTEGER_FORMS:
                value = int(cell)
                self._widen_range(value, value)
            elif form in _DECIMAL_FORMS and not _FRACTION_OR_THOUSANDS.fullmatch(cell):
                self._has_clear_fraction = True

    def _warn_of_ids_saved_as_floats(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        """With one value missing, pandas saves every id of a column like "123.0"."""
        if self._has_warned_of_floats or not any(cells):
            return
        if all(_WHOLE_FLOAT.fullmatch(cell) for cell in cells if cell):
            line, cell = next((line, cell) for line, cell in zip(lines, cells, strict=True) if cell)
            self._has_warned_of_floats = True
            warnings.warn(
                f"{self._path}, line {line}: {self._name!r} is {cell!r}, and its other cells end "
                f"in .0 too. As text, that is another id than {cell.removesuffix('.0')!r}. pandas "
                'saves ids so when one is missing: give the column .astype("Int64") before saving',
                stacklevel=1,
            )

    def _observe_plain_numbers(self, cells: Sequence[str], first_line: int) -> bool:
        """Check a whole block at once, for speed. Returns False if each cell must be looked at."""
        text = "\n".join(cells)
        if _ZERO_PADDED_LINE.search(f"\n{text}"):
            return False
        is_known_to_be_float = _Form.DECIMAL_POINT in self._first and self._has_clear_fraction
        try:
            if _PLAIN_INTEGER_LINES.fullmatch(text):
                values = np.array(cells, np.int64)
                self._widen_range(int(values.min()), int(values.max()))
                self._first.setdefault(_Form.INTEGER, _Example(first_line, cells[0]))
                return True
            if is_known_to_be_float and _PLAIN_FLOAT_LINES.fullmatch(text):
                np.array(cells, float)  # This raises for a cell such as "" or "1-2".
                return True
        except (ValueError, OverflowError):
            pass
        return False

    def _widen_range(self, low: int, high: int) -> None:
        self._min_integer = min(self._min_integer, low)
        self._max_integer = max(self._max_integer, high)

    def choose_type(self) -> None:
        """Set `type` once all cells have been observed, or raise ValueError."""
        has_numbers = any(form in _NUMBER_PATTERNS for form in self._first)
        if has_numbers or self._requested_type in (int, float):
            self._require_plain_numbers()
            self._require_clear_decimal_mark()
            self.type = self._numeric_type()
            self._warn_of_ids_that_would_change()
        elif self._first.keys() == {_Form.BOOLEAN, _Form.MISSING}:
            problem = f"where true or false is expected; mend it, or {self._read_as_text}"
            raise self._refusal(_Form.MISSING, problem)
        elif self._first.keys() == {_Form.BOOLEAN}:
            self.type = "bool"
        else:
            self.type = "str"

    def _require_plain_numbers(self) -> None:
        """Refuse text among numbers, and numbers that have lost something or would lose it."""
        text = self._first.get(_Form.TEXT)
        if text is not None and (match := _SEPARATED_NUMBERS.fullmatch(text.cell)):
            problem = (
                f"where numbers are expected; mend it, {self._read_as_text}, or give "
                f"(list[int], {match[1]!r}) to read it as bags"
            )
            raise self._refusal(_Form.TEXT, problem)
        for form in (_Form.TEXT, _Form.BOOLEAN):
            if form in self._first:
                problem = f"where numbers are expected; mend it, or {self._read_as_text}"
                raise self._refusal(form, problem)
        if _Form.FORMATTED in self._first:
            problem = f"a formatted number; save plain numbers, or {self._read_as_text}"
            raise self._refusal(_Form.FORMATTED, problem)
        if _Form.ZERO_PADDED in self._first and self._requested_type is None:
            problem = f"which would lose its zeros; give its type as int, or {self._read_as_text}"
            raise self._refusal(_Form.ZERO_PADDED, problem)
        if _Form.ROUNDED_ID in self._first and self._requested_type is not float:
            problem = (
                "which looks like an id that a spreadsheet has rounded; if it is none, "
                + self._read_as_float
            )
            raise self._refusal(_Form.ROUNDED_ID, problem)

    def _require_clear_decimal_mark(self) -> None:
        """Refuse a column in which a point or a comma may be a thousands separator."""
        has_points = _Form.DECIMAL_POINT in self._first
        has_commas = _Form.DECIMAL_COMMA in self._first
        if has_points and has_commas:
            line = self._first[_Form.DECIMAL_POINT].line
            problem = f"but line {line} has a decimal point; mend one"
            raise self._refusal(_Form.DECIMAL_COMMA, problem)
        if self._has_clear_fraction or self._requested_type is float:
            return
        problem = (
            "which may be a fraction or have a thousands separator; save it with none, or "
            f"if it is a fraction {self._read_as_float}"
        )
        if has_commas:
            raise self._refusal(_Form.DECIMAL_COMMA, problem)
        if has_points and self._points_may_group_thousands():
            raise self._refusal(_Form.DECIMAL_POINT, problem)

    def _warn_of_ids_that_would_change(self) -> None:
        """A cell such as "1e3", "+49" or "-007" may be an id, unless its column has fractions.

        This is no refusal, because released programs read such cells as numbers.
        """
        has_fractions = any(form in self._first for form in (_Form.EXPONENT, *_DECIMAL_FORMS))
        if self._requested_type is not None or has_fractions:
            return
        doubtful_forms = [_Form.SIGNED_AND_PADDED]
        if self._min_integer >= 0:
            doubtful_forms += [_Form.LETTER_E, _Form.PLUS_SIGN]
        for form in doubtful_forms:
            if form in self._first:
                number_type = "float" if self.type == "float64" else "int"
                problem = (
                    f"which is read as a number. If it is an id, {self._read_as_text}; otherwise "
                    f"give its type as {number_type}"
                )
                warnings.warn(self._about_first(form, problem), stacklevel=1)
                return

    def _points_may_group_thousands(self) -> bool:
        """Spreadsheets save with semicolons in the countries that write a thousand as 1.000."""
        if self._delimiter == ",":
            return False
        return self._delimiter == ";" or any(form in self._first for form in _INTEGER_FORMS)

    def _numeric_type(self) -> str:
        if self._requested_type is float:
            return "float64"
        float_forms = [form for form in _FORMS_THAT_NEED_FLOATS if form in self._first]
        if float_forms:
            if self._requested_type is int:
                raise self._refusal(float_forms[0], "which is not a whole number")
            if max(self._max_integer, -self._min_integer) > _LARGEST_EXACT_FLOAT:
                problem = "among ids that would lose digits as floats; mend it"
                raise self._refusal(float_forms[0], problem)
            return "float64"
        if self._min_integer >= -(2**63) and self._max_integer < 2**63:
            return "int64"
        if self._min_integer >= 0 and self._max_integer < 2**64:
            return "uint64"
        raise ValueError(
            f"{self._path}: {self._name!r} has numbers of over 64 bits; {self._read_as_text}"
        )

    @property
    def _read_as_text(self) -> str:
        return f"give columns={{{self._name!r}: str, ...}} to read it as text"

    @property
    def _read_as_float(self) -> str:
        return f"give columns={{{self._name!r}: float, ...}}"

    def _refusal(self, form: _Form, problem: str) -> ValueError:
        """Make an error that quotes the column's first cell of this form."""
        return ValueError(self._about_first(form, problem))

    def _about_first(self, form: _Form, problem: str) -> str:
        line, cell = self._first[form]
        return f"{self._path}, line {line}: {self._name!r} is {cell[:40]!r}, {problem}"

    def convert(self, cells: Sequence[str]) -> np.ndarray:
        """Return a block of cells as an array of the chosen type."""
        if self.type == "str":
            return np.array(cells, object)
        if self.type == "bool":
            return np.array([_BOOLEAN_WORDS[cell.strip().lower()] for cell in cells])
        if any(form in self._first for form in _FORMS_THAT_NUMPY_MAY_REJECT):
            cells = [
                "nan" if cell.strip().lower() in MISSING_WORDS else cell.replace(",", ".")
                for cell in cells
            ]
        return np.array(cells, self.type)
