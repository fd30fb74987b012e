"""What a file says of a run, and reading Budwood's own kind of file."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field, replace
from typing import Any

import click

from budwood.cli.document import Entry
from budwood.cli.notation import to_space
from budwood.cli.options import OF_RUN

_OPTIONS = {str(option.name): option for option in OF_RUN}
_SHELL_SIGN = re.compile(r"&&?|\|\|?|;|<|\d?>\S*")
KEYS = ("command", "space", *_OPTIONS)


@dataclass
class Recipe:
    space: dict[str, Any] = field(default_factory=dict)
    command: list[Entry] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, Entry] = field(default_factory=dict)
    """Where in the file each option stands."""
    is_sweep: bool = False
    has_sweep_command: bool = False
    program: str | None = None
    name: str | None = None


def tokens_of(command: Entry) -> list[Entry]:
    """One line is split at its spaces, with quotes as a shell has them."""
    if isinstance(command.value, list):
        return list(map(_token, command.value))
    with command.blamed():
        words = shlex.split(command.text)
    if sign := next(filter(_SHELL_SIGN.fullmatch, words), None):
        command.refuse(f"no shell reads the command, so {sign} has no meaning: use a script")
    return [replace(command, value=word, written=word) for word in words]


def _token(entry: Entry) -> Entry:
    """To YAML, a bare {name} is a mapping."""
    if isinstance(entry.value, dict) and list(entry.plain.values()) == [None]:
        return replace(entry, written=f"{{{next(iter(entry.value))}}}")
    return entry


def _value(option: click.Option, entry: Entry) -> Any:
    texts = [item.text for item in entry.listed] if option.multiple else [entry.text]
    if "" in texts:
        entry.refuse(f"{option.name} has no value")
    if isinstance(option.type, click.Choice):
        return entry.word(str(option.name), option.type.choices)
    try:
        values = tuple(option.type.convert(text, option, None) for text in texts)
    except click.BadParameter as error:
        entry.refuse(f"{option.name}: {error.message}")
    return values if option.multiple else values[0]


def read(document: Entry) -> Recipe:
    fields, recipe = document.fields(KEYS), Recipe()
    if space := fields.pop("space", None):
        recipe.space = {name: to_space(entry) for name, entry in space.named.items()}
    if command := fields.pop("command", None):
        recipe.command = tokens_of(command)
    recipe.options = {name: _value(_OPTIONS[name], entry) for name, entry in fields.items()}
    recipe.sources = fields
    return recipe
