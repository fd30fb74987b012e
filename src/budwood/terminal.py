"""Making text from trials safe to print, with no escape codes and no errors of encoding."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""Matches any control character but the tab and the newline."""
STREAM_ERRORS = (OSError, ValueError, AttributeError)
"""A broken pipe, a closed stream or a missing stream must not end a run."""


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


@contextmanager
def unencodable_text_escaped() -> Iterator[None]:
    """Within the block, the standard streams escape any character that their encoding lacks."""
    with ExitStack() as stack:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # Other streams, as in a notebook, take text.
                stack.callback(_set_error_handler, stream, stream.errors)
                _set_error_handler(stream, "backslashreplace")
        yield


def _set_error_handler(stream: io.TextIOWrapper, errors: str | None) -> None:
    with suppress(*STREAM_ERRORS):
        stream.reconfigure(errors=errors)
