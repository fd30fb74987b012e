"""The notation for a space in run files and in `--param`.

A value is a constant, a group of values, or a call such as `loguniform(1e-4, 1)` or
`choice(adam, sgd)`. What stands between the parentheses of a call is the inside of a YAML list,
so options are quoted and nested by the same rules as any other value.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from budwood.cli.files.entry import Entry, normalize_keyword
from budwood.cli.files.scalars import parse_scalar
from budwood.cli.files.yaml_reader import parse_yaml_value
from budwood.errors import did_you_mean
from budwood.space import distributions
from budwood.space.distributions import Distribution

_NUMERIC: dict[str, Callable[..., Distribution]] = {
    "uniform": distributions.uniform,
    "loguniform": distributions.loguniform,
    "integer": distributions.integer,
    "normal": distributions.normal,
}
_CATEGORICAL = {"choice": distributions.choice, "grid": distributions.grid}
DISTRIBUTION_NAMES = (*_NUMERIC, *_CATEGORICAL)

_FUNCTION_NAME = re.compile(r"[A-Za-z][\w-]*")


class _Call(NamedTuple):
    """A call of a distribution, as it was typed."""

    name: str
    arguments: list[Entry]


def to_space(entry: Entry) -> Any:
    """Returns the constant, the group or the distribution that an entry stands for."""
    if isinstance(entry.value, list):
        items = ", ".join(str(item) for item in entry.to_plain())
        entry.refuse(f"write choice({items}) to try these, or put the list in quotes to pass it")
    if isinstance(entry.value, dict):
        return _from_mapping(entry)
    if entry.written == "" and entry.value is None:
        entry.refuse("a value is missing")

    call = _parse_call(entry)
    if call is None:
        return entry.value
    with entry.locating_errors():
        if call.name in _NUMERIC:
            return _numeric_distribution(call)
        return _categorical_distribution(call)


def _parse_call(entry: Entry) -> _Call | None:
    """Returns the call that a scalar spells, or None if the scalar is a constant."""
    if not isinstance(entry.value, str) or "(" not in entry.value:
        return None
    before, _, after = entry.value.strip().partition("(")
    typed_name = before.rstrip().removeprefix("bw.")
    if not _FUNCTION_NAME.fullmatch(typed_name):
        return None
    if ")" not in after:
        entry.refuse(f"{entry.value!r} does not end in ')'; inside {{}} or [], it needs quotes")
    if not after.endswith(")"):  # The parentheses are in the middle of some text.
        return None

    name = normalize_keyword(typed_name).replace("_", "")
    if name not in DISTRIBUTION_NAMES:
        hint = did_you_mean(name, DISTRIBUTION_NAMES)
        entry.refuse(
            f'there is no distribution {typed_name!r}.{hint} For text, write choice("...").'
        )
    inside = after.removesuffix(")").strip()
    # Text that is pasted from a web page may have these spaces, which YAML takes for letters.
    inside = inside.replace(",\N{NO-BREAK SPACE}", ", ")
    return _Call(name, parse_yaml_value(f"[{inside}]", entry.place).as_list())


def _from_mapping(entry: Entry) -> Any:
    """Returns a group; or if the only key is `choice` or `grid`, a distribution of branches."""
    mapping = entry.as_dict()
    keys = [normalize_keyword(key) for key in mapping]
    if len(keys) == 1 and keys[0] in _CATEGORICAL:
        (branches,) = mapping.values()
        with entry.locating_errors():
            return _CATEGORICAL[keys[0]]([to_space(branch) for branch in branches.as_list()])
    if "values" in keys or "distribution" in keys or ("min" in keys and "max" in keys):
        entry.refuse(
            "this is W&B's notation, which belongs under parameters in a sweep file. "
            "In a space, write it like uniform(0, 1) or choice(a, b)"
        )
    return {key: to_space(item) for key, item in mapping.items()}


def _numeric_distribution(call: _Call) -> Distribution:
    """Returns the distribution for a call with two numbers, and perhaps options such as step=2."""
    make = _NUMERIC[call.name]
    parameters = [name for name in inspect.signature(make).parameters if name != "mutable"]
    required = parameters[:2]

    values = {}
    for position, argument in enumerate(call.arguments):
        keyword, equals_sign, text = argument.as_text().rpartition("=")
        if equals_sign:
            parameter = argument.require_keyword(keyword, f"argument of {call.name}", parameters)
        elif position < len(required):
            parameter = required[position]
        else:
            argument.refuse(f"{call.name} takes two numbers, and then options as in step={text}")
        value = parse_scalar(text.strip())
        if call.name == "integer" and isinstance(value, float) and value.is_integer():
            value = int(value)  # This allows integer(1, 1e3).
        values[parameter] = value

    if not all(parameter in values for parameter in required):
        raise ValueError(f"{call.name} takes two numbers: {call.name}({', '.join(required)})")
    return make(**values)


def _categorical_distribution(call: _Call) -> Distribution:
    options = call.arguments
    if len(options) == 1:  # The options may also be one list, as they are in Python.
        options = options[0].as_list()
    return _CATEGORICAL[call.name]([_option_value(option) for option in options])


def _option_value(option: Entry) -> Any:
    if isinstance(option.value, dict):
        return to_space(option)
    # To YAML, the comma in the tuple (1, 2) separates the options "(1" and "2)".
    if isinstance(option.value, str) and option.value.count("(") != option.value.count(")"):
        option.refuse(f"{option.value!r} is cut off: write lists in [], and text in quotes")
    return option.to_plain()
