"""Filters of trials, which the dashboard, the figures and the command line share."""

from __future__ import annotations

import math
from collections.abc import Callable

from budwood.errors import did_you_mean
from budwood.protocol.records import MOVES
from budwood.results.table import Row
from budwood.space.comparisons import (
    ORDERINGS,
    Term,
    equals_any,
    is_number,
    parse_number,
    read_terms,
)

RowTest = Callable[[Row], bool]

_ADVICE = 'Write it like: 0.001 < lr < 0.01, status = completed|paused, sizes = "[8, 4]"'
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def parse(where: str, find_column: Callable[[str], str]) -> RowTest:
    """Turn a filter into a test of rows. `find_column` gives the column that a name means.

    A filter is a list of terms that must all hold. A term is a comparison, or a word to find in any
    text of the row.

    >>> test = parse("1e-4 < lr < 1e-2, status = paused|stopped rank", str)
    >>> test({"status": "paused", "lr": 0.001, "reason": "ranked 5 of 6"})
    True
    """
    tests = [
        _text_search(name) if symbol is None else _comparison(find_column(name), symbol, values)
        for name, symbol, values in map(_with_name_first, read_terms(where, "the filter", _ADVICE))
    ]
    return lambda row: all(test(row) for test in tests)


def _with_name_first(term: Term) -> Term:
    """Turn a term such as "0.001 < lr" into "lr > 0.001". Any other term stays as it is."""
    if term.symbol not in _MIRRORED or len(term.values) > 1:
        return term
    [value] = term.values
    if parse_number(term.name) is None or parse_number(value) is not None:
        return term
    return Term(value, _MIRRORED[term.symbol], [term.name])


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
    if symbol in ORDERINGS:
        return _ordering(column, symbol, values)
    is_equal = equals_any(values)
    if symbol == "!=":
        return lambda row: not is_equal(row.get(column))
    return lambda row: is_equal(row.get(column))


def _require_statuses(values: list[str]) -> None:
    for value in map(str.casefold, values):
        if value not in MOVES:
            raise ValueError(f"there is no status {value!r}.{did_you_mean(value, MOVES)}")


def _ordering(column: str, symbol: str, values: list[str]) -> RowTest:
    """Make a test such as "lr < 0.01". A cell that holds no number fails the test."""
    bound = parse_number(values[0])
    if len(values) > 1 or bound is None or math.isnan(bound):
        raise ValueError(f"{symbol} takes one number, not {'|'.join(values)!r}. {_ADVICE}")
    compare = ORDERINGS[symbol]
    return lambda row: is_number(row.get(column)) and compare(row[column], bound)
