"""The values of a file, each with the place at which a mistake in it is to be shown."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from budwood.cli.files.scalars import parse_scalar
from budwood.cli.input_error import InputError
from budwood.errors import did_you_mean


def normalize_keyword(word: str) -> str:
    """Returns a keyword as the code spells it. Users may type "Max-Steps" for "max_steps"."""
    return word.strip().lower().replace("-", "_")


@dataclass(frozen=True)
class SourceLocation:
    """Where the user typed something: in a file, perhaps at a known line, or in a flag."""

    source: str
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"


@dataclass(frozen=True)
class Entry:
    """One value that the user typed. Its methods raise an `InputError` that names its place."""

    value: Any
    """A scalar, a list of entries, or a dict of entries."""
    place: SourceLocation
    written: str | None = None
    """The text of a scalar as it was typed, without quotes. None for a list or a dict."""
    is_quoted: bool = False
    """True for a scalar of YAML that was typed in quotes."""

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.place}: {problem}")

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Show an error about a bad value, if the block raises one, at the place of this entry."""
        try:
            yield
        except InputError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            self.refuse(str(error))

    def to_plain(self) -> Any:
        """Returns the value as plain lists, dicts and scalars."""
        if isinstance(self.value, dict):
            return {key: entry.to_plain() for key, entry in self.value.items()}
        if isinstance(self.value, list):
            return [entry.to_plain() for entry in self.value]
        return self.value

    def as_text(self) -> str:
        if self.written is None:
            self.refuse(f"one value belongs here, not {self.to_plain()!r}")
        return self.written

    def as_number(self) -> Any:
        """Returns the value as an int or a float. The number may be in quotes."""
        number = parse_scalar(self.value.strip()) if isinstance(self.value, str) else self.value
        if type(number) not in (int, float):
            self.refuse(f"a number belongs here, not {self.to_plain()!r}")
        return number

    def as_list(self) -> list[Entry]:
        """Returns the items of a list. Any other value counts as a list of one item."""
        return self.value if isinstance(self.value, list) else [self]

    def as_dict(self) -> dict[str, Entry]:
        """Returns the entries of a mapping whose keys are the user's own names."""
        if not isinstance(self.value, dict):
            self.refuse(f"keys with values belong here, not {self.to_plain()!r}")
        return self.value

    def as_fields(self, keys: Collection[str]) -> dict[str, Entry]:
        """Returns the entries of a mapping that may have only these keys, in any spelling."""
        fields: dict[str, Entry] = {}
        for typed_key, entry in self.as_dict().items():
            key = entry.require_keyword(typed_key, "key", keys)
            if key in fields:
                entry.refuse(f"{typed_key} is given twice")
            fields[key] = entry
        return fields

    def as_keyword(self, kind: str, keywords: Collection[str]) -> str:
        """Returns which of the keywords the value is. `kind` is their name in an error."""
        return self.require_keyword(self.as_text(), kind, keywords)

    def require_keyword(self, word: str, kind: str, keywords: Collection[str]) -> str:
        """Returns which of the keywords `word` is. If it is none of them, refuse this entry."""
        keyword = normalize_keyword(word)
        if keyword not in keywords:
            hint = did_you_mean(keyword, keywords) or f" There are: {', '.join(keywords)}."
            self.refuse(f"there is no {kind} {word!r}.{hint}")
        return keyword
