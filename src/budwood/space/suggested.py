"""A distribution given to `bw.suggest`, as text that can leave the worker."""

from __future__ import annotations

import json
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from budwood.space.distributions import Choice, Distribution, Normal, Numeric, Range
from budwood.space.values import ConfigCodec, bounded


def describe(distribution: Distribution) -> str:
    if isinstance(distribution, Range | Normal):
        kind = "range" if isinstance(distribution, Range) else "normal"
        return json.dumps({"kind": kind, **asdict(distribution)})
    assert isinstance(distribution, Choice)
    names = ConfigCodec()
    options = [names.dumps(option, learn=True) for option in distribution.options]
    if any(isinstance(value, Distribution) for value in names.objects.values()):
        raise TypeError("bw.suggest takes no branches: use an `if`, and call bw.suggest inside it")
    fields = {"options": options, "grid": distribution.grid, "mutable": distribution.mutable}
    return bounded(json.dumps({"kind": "choice", **fields}))


@lru_cache(maxsize=4096)
def rebuild(description: str) -> Distribution:
    """The distribution again. The options of a choice stay as their JSON text."""
    fields = json.loads(description)
    kind = fields.pop("kind")
    if kind == "choice":
        return Choice(**{**fields, "options": tuple(fields["options"])})
    return Range(**fields) if kind == "range" else Normal(**fields)


def text_at(rebuilt: Distribution, position: Any) -> str:
    return str(rebuilt.options[position]) if isinstance(rebuilt, Choice) else json.dumps(position)


def position_of(rebuilt: Distribution, text: str) -> Any:
    """The inverse of `text_at`; None if the distribution has no such value."""
    if isinstance(rebuilt, Numeric):
        return rebuilt.locate(_number(text))
    assert isinstance(rebuilt, Choice)
    return rebuilt.options.index(text) if text in rebuilt.options else None


def _number(text: str) -> float | None:
    try:
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        return None
