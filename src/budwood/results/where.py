"""The language of filters, which the dashboard, the figures and the command line share."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

from budwood.errors import did_you_mean
from budwood.protocol.records import MOVES
from budwood.results.table import Row

RowTest = Callable[[Row], bool]

_DOUBLE_QUOTED = r'"(?:[^"]|"")*"'
_SINGLE_QUOTED = r"'[^']*'"
_BARE_WORD = r"""[^\s"'<>=!,|&\[\]()]+"""
_WORD = f"(?:{_DOUBLE_QUOTED}|{_SINGLE_QUOTED}|{_BARE_WORD})"
_TERM = re.compile(
    rf"""
    \s* (?P<name> {_WORD} )
    (?:
        \s* (?P<operator> [<>!=]= | [<>=] )
        \s* (?P<values> {_WORD} (?: \s* \| \s* {_WORD} )* )
    )?
    \s* (?: , | (?i:and)\s | $ | (?<=\s) )  # A term ends at a comma, an "and" or a space.
    """,
    re.VERBOSE,
)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_UNSUPPORTED_WORDS = ("or", "not")
"""These are refused, because taking them for words to search for would give a wrong result."""


def parse(where: str, find_column: Callable[[str], str]) -> RowTest:
    """Turn a filter into a test of rows. `find_column` gives the column that a name means.

    A filter is a list of terms that must all hold. A term is a comparison, or a word to find in any
    text of the row.

    >>> test = parse("lr < 1e-2, status = paused|stopped rank", str)
    >>> test({"status": "paused", "lr": 0.001, "reason": "ranked 5 of 6"})
    True
    """
    where = where.strip()
    tests = []
    position = 0
    while position < len(where):
        term = _TERM.match(where, position)
        if term is None or term.group().strip().lower() in _UNSUPPORTED_WORDS:
            raise ValueError(
                f"the filter cannot be read from {where[position:].strip()!r} on. "
                'Write it like: lr < 0.01, status = completed|paused, sizes = "[8, 4]"'
            )
        position = term.end()
        name = _unquote(term["name"])
        if term["operator"] is None:
            tests.append(_text_search(name))
        else:
            values = [_unquote(word) for word in re.findall(_WORD, term["values"])]
            tests.append(_comparison(find_column(name), term["operator"], values))
    return lambda row: all(test(row) for test in tests)


def _text_search(word: str) -> RowTest:
    """Make a test for rows that have this word in any text, in any letter case."""
    word = word.casefold()
    if word == "inexact":  # Tables show this word as a mark, although no cell holds it.
        return lambda row: row.get("inexact") is not None
    if word == "outdated":
        return lambda row: row.get("outdated") is True
    return lambda row: any(type(cell) is str and word in cell.casefold() for cell in row.values())


def _comparison(column: str, symbol: str, values: list[str]) -> RowTest:
    if column == "status":
        _require_statuses(values)
    if symbol in _ORDERINGS:
        return _ordering(column, symbol, values)
    is_equal = _equality(column, values)
    if symbol == "!=":
        return lambda row: not is_equal(row)
    return is_equal


def _require_statuses(values: list[str]) -> None:
    for value in map(str.casefold, values):
        if value not in MOVES:
            raise ValueError(f"there is no status {value!r}.{did_you_mean(value, MOVES)}")


def _ordering(column: str, symbol: str, values: list[str]) -> RowTest:
    """Make a test such as "lr < 0.01". A cell that holds no number fails the test."""
    bound = _parse_number(values[0])
    if len(values) > 1 or bound is None:
        raise ValueError(f"{symbol} takes one number, not {'|'.join(values)!r}")
    compare = _ORDERINGS[symbol]
    return lambda row: _is_number(row.get(column)) and compare(row[column], bound)


def _equality(column: str, values: list[str]) -> RowTest:
    """Make a test for a cell that equals any of the values, as a number or else as text."""
    numbers = {_parse_number(value) for value in values}
    texts = {value.casefold() for value in values}
    if "null" in texts:
        texts.add("none")

    def test(row: Row) -> bool:
        cell = row.get(column)
        if _is_number(cell):
            return cell in numbers
        return str(cell).casefold() in texts

    return test


def _unquote(word: str) -> str:
    if word.startswith('"'):
        return word[1:-1].replace('""', '"')
    if word.startswith("'"):
        return word[1:-1]
    return word


def _parse_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
