"""Making text from trials safe to print, so that no escape code reaches the terminal."""

from __future__ import annotations

import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""Matches any control character but the tab and the newline."""


def _escape(character: str) -> str:
    """Returns the character as Python writes it inside quotes."""
    return repr(character)[1:-1]


def one_line(value: object) -> str:
    r"""Returns the value as text in which all control characters are escaped, even line ends.

    >>> print(one_line("red\x1b[31m\n"))
    red\x1b[31m\n
    """
    return "".join(
        character if character.isprintable() else _escape(character) for character in str(value)
    )


def lines(text: str) -> str:
    """Returns the text with its tabs and line ends kept, and other control characters escaped."""
    text = text.replace("\r\n", "\n")
    return _CONTROL_CHARACTER.sub(lambda match: _escape(match[0]), text)
