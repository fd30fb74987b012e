"""The syntax of a call such as `loguniform(1e-4, 1)` or `choice(adam, sgd)`.

    call      = ["bw."] name "(" arguments ")"
    arguments = the items of a YAML list, without its brackets
    number    = [keyword "="] value, as an argument of a distribution of numbers

YAML's parser alone splits, unquotes and nests the arguments, so they follow the same rules as any
other value in a file or a flag.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from budwood.cli.files.entry import Entry, normalize_keyword
from budwood.cli.files.scalars import parse_scalar
from budwood.cli.files.yaml_reader import parse_yaml_value
from budwood.errors import did_you_mean

_OPENING = r"(?:bw\.)?(?P<name>[A-Za-z][\w-]*)\s*\("
_CALL = re.compile(_OPENING + r"(?P<arguments>.*)\)", re.DOTALL)
_UNCLOSED_CALL = re.compile(_OPENING + r"[^)]*")
_NUMBER = re.compile(r"(?:(?P<keyword>[^=]*)=)?\s*(?P<value>.*?)\s*", re.DOTALL)


@dataclass(frozen=True)
class DistributionCall:
    """A call of a distribution, as it was typed."""

    name: str
    arguments: list[Entry]

    def bind_numbers(self, parameters: Sequence[str]) -> dict[str, Any]:
        """Returns the value of each argument by the name of its parameter.

        The first two parameters are required, and only they may be given by position.
        """
        required = parameters[:2]
        values = {}
        for position, argument in enumerate(self.arguments):
            match = _NUMBER.fullmatch(argument.as_text())
            assert match is not None  # The pattern fits any text.
            if match["keyword"] is not None:
                kind = f"argument of {self.name}"
                parameter = argument.require_keyword(match["keyword"], kind, parameters)
            elif position < len(required):
                parameter = required[position]
            else:
                example = f"step={match['value']}"
                argument.refuse(f"{self.name} takes two numbers, and then options as in {example}")
            if parameter in values:
                argument.refuse(f"{parameter} is given twice")
            values[parameter] = parse_scalar(match["value"])

        if not all(parameter in values for parameter in required):
            raise ValueError(f"{self.name} takes two numbers: {self.name}({', '.join(required)})")
        return values

    def options(self) -> list[Entry]:
        """Returns the arguments as the options of a choice. They may be one list, as in Python."""
        options = self.arguments
        if len(options) == 1:
            options = options[0].as_list()
        for option in options:
            # To YAML, the comma in the tuple (1, 2) separates the options "(1" and "2)".
            is_bare_text = isinstance(option.value, str) and not option.is_quoted
            if is_bare_text and not _parentheses_match(option.value):
                option.refuse(f"{option.value!r} is cut off: write lists in [], and text in quotes")
        return options


def parse_call(entry: Entry, names: Collection[str]) -> DistributionCall | None:
    """Returns the call that a scalar spells, or None if the scalar is a constant.

    `names` are the names of the distributions. A call of any other name is refused.
    """
    if not isinstance(entry.value, str):
        return None
    text = entry.value.strip()
    if _UNCLOSED_CALL.fullmatch(text):
        entry.refuse(f"{entry.value!r} does not end in ')'; inside {{}} or [], it needs quotes")
    match = _CALL.fullmatch(text)
    if match is None:
        return None

    name = normalize_keyword(match["name"]).replace("_", "")
    if name not in names:
        hint = did_you_mean(name, names)
        entry.refuse(
            f'there is no distribution {match["name"]!r}.{hint} For text, write choice("...").'
        )
    # Text that is pasted from a web page may have these spaces, which YAML takes for letters.
    arguments = match["arguments"].strip().replace(",\N{NO-BREAK SPACE}", ", ")
    return DistributionCall(name, parse_yaml_value(f"[{arguments}]", entry.place).as_list())


def _parentheses_match(text: str) -> bool:
    depth = 0
    for character in text:
        if character == "(":
            depth += 1
        elif character == ")":
            depth -= 1
        if depth < 0:
            return False
    return depth == 0
