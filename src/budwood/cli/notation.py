"""A space as text: `loguniform(1e-4, 1)`, `choice(adam, sgd)`, and plain values."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from budwood.cli.document import Entry, folded, from_yaml, scalar
from budwood.errors import did_you_mean
from budwood.space import distributions

_OF_NUMBERS = ("uniform", "loguniform", "integer", "normal")
_OF_OPTIONS = ("choice", "grid")
_CALL = re.compile(r"\s*(?:bw\.)?([A-Za-z][\w-]*)\s*\((.*?)(\)?)\s*", re.DOTALL)


def _of_numbers(name: str, arguments: list[Entry]) -> Any:
    make: Callable[..., Any] = getattr(distributions, name)
    parameters = inspect.signature(make).parameters
    known, given = [key for key in parameters if key != "mutable"], {}
    for position, argument in enumerate(arguments):
        key, is_named, text = argument.text.rpartition("=")
        if not is_named and position > 1:
            argument.refuse(f"{name} takes two numbers, and then options as in step={text}")
        key = argument.word(f"argument of {name}", known, key) if is_named else known[position]
        value = scalar(text.strip())
        is_whole = name == "integer" and isinstance(value, float) and value.is_integer()
        given[key] = int(value) if is_whole else value
    if not given.keys() >= set(known[:2]):
        raise ValueError(f"{name} takes two numbers: {name}({known[0]}, {known[1]})")
    return make(**given)


def _call(entry: Entry, given: str, inside: str) -> Any:
    if (name := folded(given).replace("_", "")) not in (*_OF_NUMBERS, *_OF_OPTIONS):
        hint = did_you_mean(name, (*_OF_NUMBERS, *_OF_OPTIONS))
        entry.refuse(f'there is no distribution {given!r}.{hint} For text, write choice("...").')
    inside = inside.strip().replace(",\N{NO-BREAK SPACE}", ", ")  # As pasted from a web page.
    arguments = from_yaml(f"[{inside}]", entry.place, has_lines=False).listed
    with entry.blamed():
        if name in _OF_NUMBERS:
            return _of_numbers(name, arguments)
        options = arguments[0].listed if len(arguments) == 1 else arguments
        return getattr(distributions, name)(list(map(_option, options)))


def _option(entry: Entry) -> Any:
    if isinstance(entry.value, str) and entry.value.count("(") != entry.value.count(")"):
        entry.refuse(f"{entry.value!r} is cut off: write lists in [], and text in quotes")
    return to_space(entry) if isinstance(entry.value, dict) else entry.plain


def to_space(entry: Entry) -> Any:
    """A mapping is a group; or if its one key is `choice` or `grid`, a list of branches."""
    if isinstance(entry.value, list):
        items = ", ".join(str(item) for item in entry.plain)
        entry.refuse(f"write choice({items}) to try these, or put the list in quotes to pass it")
    if isinstance(entry.value, dict):
        keys = list(map(folded, entry.named))
        if len(keys) == 1 and keys[0] in _OF_OPTIONS:
            (options,) = entry.named.values()
            with entry.blamed():
                return getattr(distributions, keys[0])(list(map(to_space, options.listed)))
        if "values" in keys or "distribution" in keys or {"min", "max"} <= {*keys}:
            entry.refuse(
                "this is W&B's notation, which belongs under parameters in a sweep file. "
                "In a space, write it like uniform(0, 1) or choice(a, b)"
            )
        return {key: to_space(item) for key, item in entry.named.items()}
    if entry.written == "" and entry.value is None:
        entry.refuse("a value is missing")
    if not (isinstance(entry.value, str) and (call := _CALL.fullmatch(entry.value))):
        return entry.value
    if not call[3] and ")" in call[2]:
        return entry.value
    if not call[3]:
        entry.refuse(f"{entry.value!r} does not end in ')'; inside {{}} or [], it needs quotes")
    return _call(entry, call[1], call[2])


def _pairs(texts: Iterable[str]) -> Iterator[tuple[str, Entry]]:
    seen = set()
    for text in texts:
        name, has_value, value = (part.strip() for part in text.partition("="))
        entry = Entry(scalar(value) if value else "", f"--param {text}", value)
        if not (name and has_value):
            entry.refuse("write it as NAME=VALUE")
        if name in seen:
            entry.refuse(f"{name} is given twice")
        seen.add(name)
        if "," in value and all(type(scalar(v.strip())) in (int, float) for v in value.split(",")):
            entry.refuse(f'write choice({value}) to try these, [{value}] for a list, or "{value}"')
        is_yaml = value.startswith(("[", "{", '"', "'"))
        yield name, from_yaml(value, entry.place, has_lines=False) if is_yaml else entry


def add_to_space(space: dict[str, Any], texts: Iterable[str]) -> None:
    """Take in flags of the form NAME=VALUE. A dotted name leads into a group that exists."""
    for name, entry in _pairs(texts):
        group = space
        while "." in name and isinstance(inner := group.get(name.partition(".")[0]), dict):
            group, name = inner, name.partition(".")[2]
        group[name] = to_space(entry)


def to_config(texts: Iterable[str]) -> dict[str, Any]:
    """For a function, so dots make groups, and None and tuples are Python's."""
    config: dict[str, Any] = {}
    for name, entry in _pairs(texts):
        *groups, key = name.split(".")
        group, value = config, entry.plain
        for part in groups:
            if not isinstance(group := group.setdefault(part, {}), dict):
                entry.refuse(f"{part} is given twice")
        if isinstance(value, str) and value.partition("(")[0] in (*_OF_NUMBERS, *_OF_OPTIONS):
            if "(" in value:
                entry.refuse("a job takes plain values; to search, use budwood run or bw.tune")
        elif isinstance(value, str) and (value == "None" or value.startswith("(")):
            with suppress(ValueError, SyntaxError):
                value = ast.literal_eval(value)
        group[key] = value
    return config
