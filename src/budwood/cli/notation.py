"""The notation for a space in run files and in `--param`.

A value is a constant, a group of values, or a call such as `loguniform(1e-4, 1)` or
`choice(adam, sgd)`. This module gives each its meaning, and `call_parser` has the syntax of calls.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from budwood.cli.call_parser import DistributionCall, parse_call
from budwood.cli.files.entry import Entry, normalize_keyword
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


def to_space(entry: Entry) -> Any:
    """Returns the constant, the group or the distribution that an entry stands for."""
    if isinstance(entry.value, list):
        items = ", ".join(str(item) for item in entry.to_plain())
        entry.refuse(f"write choice({items}) to try these, or put the list in quotes to pass it")
    if isinstance(entry.value, dict):
        return _from_mapping(entry)
    if entry.written == "" and entry.value is None:
        entry.refuse("a value is missing")

    call = parse_call(entry, DISTRIBUTION_NAMES)
    if call is None:
        return entry.value
    with entry.locating_errors():
        if call.name in _NUMERIC:
            return _numeric_distribution(call)
        return _categorical_distribution(call)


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


def _numeric_distribution(call: DistributionCall) -> Distribution:
    """Returns the distribution for a call with two numbers, and perhaps options such as step=2."""
    make = _NUMERIC[call.name]
    parameters = [name for name in inspect.signature(make).parameters if name != "mutable"]
    values = call.bind_numbers(parameters)
    if call.name == "integer":
        for name, value in values.items():
            if isinstance(value, float) and value.is_integer():
                values[name] = int(value)  # This allows integer(1, 1e3).
    return make(**values)


def _categorical_distribution(call: DistributionCall) -> Distribution:
    values = []
    for option in call.options():
        is_group = isinstance(option.value, dict)
        values.append(to_space(option) if is_group else option.to_plain())
    return _CATEGORICAL[call.name](values)
