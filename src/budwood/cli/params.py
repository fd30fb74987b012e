"""Reading the flags `--param NAME=VALUE` into a space, or into the configuration of a job."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from budwood.cli.files.entry import Entry, SourceLocation
from budwood.cli.files.scalars import parse_scalar
from budwood.cli.files.yaml_reader import parse_yaml_value
from budwood.cli.notation import DISTRIBUTION_NAMES, to_space


def add_to_space(space: dict[str, Any], params: Iterable[str]) -> None:
    """Add the params of `budwood run` to a space.

    A dotted name leads into a group only if the space has that group. Otherwise the dot is part
    of the name, as in the arguments of many programs.
    """
    for name, entry in _parse_params(params).items():
        group = space
        while "." in name:
            first_part, _, rest = name.partition(".")
            if not isinstance(group.get(first_part), dict):
                break
            group = group[first_part]
            name = rest
        group[name] = to_space(entry)


def to_config(params: Iterable[str]) -> dict[str, Any]:
    """Returns the configuration that the params of `budwood train` give.

    The values are for a Python function. So dots in a name make groups, and None and tuples are
    written as in Python.
    """
    config: dict[str, Any] = {}
    for name, entry in _parse_params(params).items():
        *group_names, key = name.split(".")
        group = config
        for group_name in group_names:
            group = group.setdefault(group_name, {})
            if not isinstance(group, dict):
                entry.refuse(f"{group_name} is given twice")
        group[key] = _python_value(entry)
    return config


def _python_value(entry: Entry) -> Any:
    value = entry.to_plain()
    if not isinstance(value, str):
        return value
    function_name, parenthesis, _ = value.partition("(")
    if parenthesis and function_name in DISTRIBUTION_NAMES:
        entry.refuse("a job takes plain values; to search, use budwood run or bw.tune")
    if value == "None" or value.startswith("("):
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(value)
    return value


def _parse_params(params: Iterable[str]) -> dict[str, Entry]:
    """Returns the value of each param by its name."""
    entries = {}
    for param in params:
        name, equals_sign, text = (part.strip() for part in param.partition("="))
        entry = Entry(
            parse_scalar(text) if text else "", SourceLocation(f"--param {param}"), written=text
        )
        if not (name and equals_sign):
            entry.refuse("write it as NAME=VALUE")
        if name in entries:
            entry.refuse(f"{name} is given twice")
        if _is_numbers_with_commas(text):
            entry.refuse(f'write choice({text}) to try these, [{text}] for a list, or "{text}"')
        # Any other text is taken as it is, so that a colon or a # in it means nothing.
        if text.startswith(("[", "{", '"', "'")):
            entry = parse_yaml_value(text, entry.place)
        entries[name] = entry
    return entries


def _is_numbers_with_commas(text: str) -> bool:
    """Returns True for text such as "1,2", which may mean options, a list or a fraction."""
    parts = text.split(",")
    are_numbers = all(type(parse_scalar(part.strip())) in (int, float) for part in parts)
    return len(parts) > 1 and are_numbers
