"""The language of comparisons, in which filters of trials and conditions on a space are written."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NamedTuple

_DOUBLE_QUOTED = r'"(?:[^"]|"")*"'
_SINGLE_QUOTED = r"'[^']*'"
_PLAIN_CHARACTER = r"""[^\s"'<>=!,|&\[\]()]"""
_BARE_WORD = rf"{_PLAIN_CHARACTER}(?:{_PLAIN_CHARACTER}|\[\d+\])*"
_WORD = f"(?:{_DOUBLE_QUOTED}|{_SINGLE_QUOTED}|{_BARE_WORD})"
_TERM = re.compile(
    rf"""
    \s* (?P<name> {_WORD} )
    (?:
        \s* (?P<operator> [<>!=]= | [<>=] )
        \s* (?P<values> {_WORD} (?: \s* \| \s* {_WORD} )* )
        (?: \s* (?P<second_operator> [<>]=? ) \s* (?P<bound> {_WORD} ) )?  # As in "1 < x < 2".
    )?
    \s* (?: , | (?i:and)\s | $ | (?<=\s) )  # A term ends at a comma, an "and" or a space.
    """,
    re.VERBOSE,
)
ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_UNSUPPORTED_WORDS = ("or", "not")
"""These are refused, because taking them for words to search for would give a wrong result."""


class Term(NamedTuple):
    """A comparison such as `status = paused|stopped`, or a single word, which has no `symbol`."""

    name: str
    symbol: str | None
    values: list[str]


def read_terms(text: str, what: str, advice: str) -> list[Term]:
    """Split the text into its terms. An error calls the text `what`, and ends with `advice`.

    A range such as "1 < x < 2" gives two terms.
    """
    text = text.strip()
    terms = []
    position = 0
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None or not _is_supported(term):
            raise ValueError(f"{what} cannot be read from {text[position:].strip()!r} on. {advice}")
        position = term.end()
        values = [_unquote(word) for word in re.findall(_WORD, term["values"] or "")]
        terms.append(Term(_unquote(term["name"]), term["operator"], values))
        if term["bound"]:
            terms.append(Term(values[0], term["second_operator"], [_unquote(term["bound"])]))
    return terms


def _is_supported(term: re.Match[str]) -> bool:
    if term["bound"]:
        return term["operator"] in ORDERINGS
    return term.group().strip().lower() not in _UNSUPPORTED_WORDS


def equals_any(words: Iterable[str]) -> Callable[[Any], bool]:
    """Make a test for a value that equals any of the words, as a number or else as text."""
    texts = {word.casefold() for word in words}
    numbers = {parse_number(text) for text in texts}
    if "null" in texts:
        texts.add("none")

    def test(value: Any) -> bool:
        if not is_number(value):
            return str(value).casefold() in texts
        is_nan = value != value
        return "nan" in texts if is_nan else value in numbers

    return test


def _unquote(word: str) -> str:
    if word.startswith('"'):
        return word[1:-1].replace('""', '"')
    if word.startswith("'"):
        return word[1:-1]
    return word


def parse_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Real) and not isinstance(value, bool)
