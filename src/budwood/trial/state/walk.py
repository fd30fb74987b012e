"""Looking through the objects that a trial has handed over, as far as is cheap."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_DEPTH = 8
_ITEMS = 1000
"""A longer container is data, and holds no settings."""
_OPAQUE = (str, bytes, type, types.FunctionType, types.MethodType, types.ModuleType)


def parts(value: Any) -> list[tuple[Any, Any]]:
    """Its items, or else its attributes."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, _OPAQUE) or hasattr(type(value), "shape"):
        return []
    return list(getattr(value, "__dict__", {}).items())


def everywhere(value: Any) -> bool:
    return True


def walk(
    roots: Mapping[str, Any], enter: Callable[[Any], bool] = everywhere
) -> Iterator[tuple[str, Any]]:
    """Every value under `roots` with its dotted path, nearest first, and each object only once."""
    level: list[tuple[str, Any]] = list(roots.items())
    seen: dict[int, Any] = {}
    for _ in range(_DEPTH):
        below: list[tuple[str, Any]] = []
        for path, value in level:
            if id(value) in seen:
                continue
            yield path, value
            is_long = isinstance(value, Mapping | list | tuple) and len(value) > _ITEMS
            if not is_long and (inside := parts(value)):
                seen[id(value)] = value
                named = ((k, item) for k, item in inside if isinstance(k, str | int))
                below += ((f"{path}.{k}", item) for k, item in named) if enter(value) else ()
        level = below
