"""Reading TOML into entries."""

from __future__ import annotations

import tomllib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from budwood.cli.files.entry import Entry, SourceLocation
from budwood.cli.input_error import InputError

_KeyPath = tuple[str | int, ...]
"""The keys and indexes that lead from the top of a file to one value."""


def parse_toml_file(text: str, name: str) -> Entry:
    """Parse the text of the file `name`. Each entry can name its line."""
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{name}: {error}") from None

    def to_entry(value: Any, path: _KeyPath) -> Entry:
        place = _TomlPlace(name, text=text, path=path)
        if isinstance(value, dict):
            return Entry({key: to_entry(item, (*path, key)) for key, item in value.items()}, place)
        if isinstance(value, list):
            items = [to_entry(item, (*path, index)) for index, item in enumerate(value)]
            return Entry(items, place)
        if not isinstance(value, int | float):
            value = str(value)  # Dates and times count as text.
        return Entry(value, place, written=str(value))

    return to_entry(document, ())


@dataclass(frozen=True, kw_only=True)
class _TomlPlace(SourceLocation):
    """The place of a value in a TOML file. Its line is looked up only if an error shows it."""

    text: str
    path: _KeyPath

    def __str__(self) -> str:
        return str(SourceLocation(self.source, _find_line(self.text, self.path)))


def _find_line(text: str, path: _KeyPath) -> int:
    """Returns the line on which the value at `path` begins.

    `tomllib` gives no lines, so it parses ever more of the file until the value has appeared.
    """
    lines = text.split("\n")
    first_unparsed_line = 1
    for line_count in range(1, len(lines) + 1):
        document = _parse_beginning(lines[:line_count])
        if document is None:
            continue
        if _has_path(document, path):
            break
        first_unparsed_line = line_count + 1
    return first_unparsed_line


def _parse_beginning(lines: list[str]) -> dict[str, Any] | None:
    """Parse the first lines of a valid file. Returns None if they end in the middle of a value."""
    # The bracket closes an array that has its items on lines of their own.
    for ending in ("", "]"):
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads("\n".join([*lines, ending]))
    return None


def _has_path(value: Any, path: _KeyPath) -> bool:
    try:
        for key in path:
            value = value[key]
    except LookupError:
        return False
    return True
