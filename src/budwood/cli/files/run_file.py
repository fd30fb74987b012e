"""Reading Budwood's own run file, which has a command, a space, and the flags of `budwood run`."""

from __future__ import annotations

from typing import Any

import click

from budwood.cli.files.description import RunDescription, split_command
from budwood.cli.files.entry import Entry
from budwood.cli.flags import RUN_FLAGS
from budwood.cli.notation import to_space
from budwood.cli.settings import Settings

_FLAGS = {str(flag.name): flag for flag in RUN_FLAGS}
KEYS = ("command", "space", *_FLAGS)


def read(document: Entry) -> RunDescription:
    """Returns the run that the content of a run file describes."""
    fields = document.as_fields(KEYS)
    description = RunDescription()
    if "space" in fields:
        parameters = fields.pop("space").as_dict()
        description.space = {name: to_space(entry) for name, entry in parameters.items()}
    if "command" in fields:
        description.command = split_command(fields.pop("command"))
    values = {name: _flag_value(_FLAGS[name], entry) for name, entry in fields.items()}
    description.settings = Settings().updated(values)
    description.setting_entries = fields
    return description


def _flag_value(flag: click.Option, entry: Entry) -> Any:
    """Returns the value that the flag would have if the entry had been typed after it."""
    items = entry.as_list() if flag.multiple else [entry]
    texts = [item.as_text() for item in items]
    if "" in texts:
        entry.refuse(f"{flag.name} has no value")
    if isinstance(flag.type, click.Choice):
        return entry.as_keyword(str(flag.name), flag.type.choices)
    try:
        values = tuple(flag.type.convert(text, flag, None) for text in texts)
    except click.BadParameter as error:
        entry.refuse(f"{flag.name}: {error.message}")
    return values if flag.multiple else values[0]
