"""Making text from trials safe to print: no escape code in it reaches the terminal."""

from __future__ import annotations

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""All but the tab and the newline."""


def _spelled_out(character: str) -> str:
    return repr(character)[1:-1]


def one_line(value: object) -> str:
    r"""The value as text that cannot start a new line either.

    >>> print(one_line("red\x1b[31m\n"))
    red\x1b[31m\n
    """
    return "".join(c if c.isprintable() else _spelled_out(c) for c in str(value))


def lines(text: str) -> str:
    """The text with its tabs and line ends, and with any other control character spelled out."""
    return _CONTROL_CHARACTERS.sub(lambda match: _spelled_out(match[0]), text.replace("\r\n", "\n"))
