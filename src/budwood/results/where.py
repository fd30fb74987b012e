"""The filter of the dashboard, the figures and the command line."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

from budwood.errors import did_you_mean
from budwood.protocol.records import MOVES
from budwood.results.table import Row

_WORD = r""""(?:[^"]|"")*"|'[^']*'|[^\s"'<>=!,|&\[\]()]+"""
_TERM = re.compile(
    rf"\s*({_WORD})(?:\s*([<>!=]=|[<>=])\s*((?:{_WORD})(?:\s*\|\s*(?:{_WORD}))*))?"
    r"\s*(?:,|(?i:and)\s|$|(?<=\s))"
)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
Test = Callable[[Row], bool]


def _bare(word: str) -> str:
    if word[0] == '"':
        return word[1:-1].replace('""', '"')
    return word[1:-1] if word[0] == "'" else word


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _comparison(column: str, sign: str, words: list[str]) -> Test:
    numbers, texts = set(map(_number, words)), {word.casefold() for word in words}
    texts |= {"none"} if "null" in texts else set()
    for word in texts.difference(MOVES) if column == "status" else ():
        raise ValueError(f"there is no status {word!r}.{did_you_mean(word, MOVES)}")
    if sign in _ORDERS:
        if len(words) > 1 or (bound := _number(words[0])) is None:
            raise ValueError(f"{sign} takes one number, not {'|'.join(words)!r}")
        return lambda row: _is_number(row.get(column)) and _ORDERS[sign](row[column], bound)

    def is_equal(value: Any) -> bool:
        return value in numbers if _is_number(value) else str(value).casefold() in texts

    return lambda row: is_equal(row.get(column)) == (sign != "!=")


def _mention(text: str) -> Test:
    return lambda row: any(type(v) is str and text in v.casefold() for v in row.values())


def parse(where: str, find_column: Callable[[str], str]) -> Test:
    """Terms that must all hold: comparisons, and words to find in any text.

    >>> test = parse("lr < 1e-2, status = paused|stopped rank", str)
    >>> test({"status": "paused", "lr": 0.001, "reason": "ranked 5 of 6"})
    True
    """
    tests, position, where = [], 0, where.strip()
    while position < len(where):
        if not (term := _TERM.match(where, position)) or term[0].strip().lower() in ("or", "not"):
            raise ValueError(
                f"the filter cannot be read from {where[position:].strip()!r} on. "
                'Write it like: lr < 0.01, status = completed|paused, sizes = "[8, 4]"'
            )
        position, name = term.end(), _bare(term[1])
        if term[2]:
            words = list(map(_bare, re.findall(_WORD, term[3])))
            tests.append(_comparison(find_column(name), term[2], words))
        else:
            tests.append(_mention(name.casefold()))
    return lambda row: all(test(row) for test in tests)
