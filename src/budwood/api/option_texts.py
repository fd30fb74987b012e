"""The options of a call as short texts, which the record keeps so that runs can be compared."""

from __future__ import annotations

import dataclasses
from numbers import Number
from typing import Any

from budwood.api.options import Options

_OPTIONS_OF_A_SEARCH = (
    "searcher",
    "scheduler",
    "trials",
    "total_steps",
    "repeats",
    "confirm",
    "warm_start",
    "ordered",
    "parallel",
)
_OPTIONS_OF_ANY_RUN = ("seconds", "max_steps", "backend", "workers", "strategy", "cpus", "gpus")
"""`args` and `checkpoint_url` must not join these, as they may hold data or passwords."""


def describe_options(options: Options, is_job: bool) -> dict[str, str]:
    """Return the text of each option that shapes a run's results or its speed."""
    names = _OPTIONS_OF_ANY_RUN if is_job else _OPTIONS_OF_A_SEARCH + _OPTIONS_OF_ANY_RUN
    return {name: _describe(getattr(options, name)) for name in names}


def _describe(value: Any) -> str:
    """Give any unknown object by its name, as its `repr` may hold an address, or raise."""
    if value is None or isinstance(value, str | Number):
        return str(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    cls = type(value)
    if not cls.__module__.startswith("budwood."):
        return str(getattr(value, "__name__", cls.__name__))
    if not dataclasses.is_dataclass(value):
        return repr(value) if "__repr__" in vars(cls) else cls.__name__
    arguments = [
        f"{field.name}={_describe(getattr(value, field.name))}"
        for field in dataclasses.fields(value)
        if field.repr and getattr(value, field.name) != field.default
    ]
    return f"{cls.__name__}({', '.join(arguments)})"
