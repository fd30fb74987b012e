"""What a file says of a run, whichever kind of file it is."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field, replace
from typing import Any

from budwood.cli.files.entry import Entry
from budwood.cli.settings import Settings

_SHELL_OPERATOR = re.compile(r"&&?|\|\|?|;|<|\d?>\S*")


@dataclass
class RunDescription:
    """The command, the space and the settings of a search over a program."""

    command: list[Entry] = field(default_factory=list)
    """The arguments of the command, in which macros are not yet replaced."""
    space: dict[str, Any] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    setting_entries: dict[str, Entry] = field(default_factory=dict)
    """The entry of the file that each setting came from, so that an error can name its line."""

    is_sweep: bool = False
    """True if the file is a sweep file. The fields below are set only by such a file."""
    has_sweep_command: bool = False
    """True if the command has W&B's macros, and not those of Budwood."""
    program: str | None = None
    """The value of the macro ${program}."""
    name: str | None = None
    notes: list[str] = field(default_factory=list)
    """What the user is told about keys of the file that have no effect."""


def split_command(command: Entry) -> list[Entry]:
    """Returns the arguments of a command, which is a list or one line with a shell's quoting."""
    if isinstance(command.value, list):
        return [_restore_bare_macro(argument) for argument in command.value]
    with command.locating_errors():
        words = shlex.split(command.as_text())
    for word in words:
        if _SHELL_OPERATOR.fullmatch(word):
            command.refuse(f"no shell reads the command, so {word} has no meaning: use a script")
    return [replace(command, value=word, written=word) for word in words]


def _restore_bare_macro(argument: Entry) -> Entry:
    """Turn a macro that lacks quotes back into text. YAML reads {name} as a mapping."""
    if isinstance(argument.value, dict) and list(argument.to_plain().values()) == [None]:
        (name,) = argument.value
        return replace(argument, written="{" + name + "}")
    return argument
