"""A digest of the user's code, to point out that it has changed since a run began.

It covers the function, and the user's own functions, classes and plain values that it refers to.
Comments, blank lines and the file's place do not count.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any

_MOST_ITEMS = 100


def _is_users(module_name: Any) -> bool:
    file = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    top = str(module_name).partition(".")[0]
    return top not in (*sys.stdlib_module_names, "budwood") and "-packages" not in file


def _code_pieces(code: types.CodeType, names: list[str]) -> Iterator[object]:
    names += code.co_names
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_pieces(constant, names)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _is_plain(value: Any) -> bool:
    """A list is left out: it is more often a collection of results than a setting."""
    if type(value) in (dict, tuple) and len(value) <= _MOST_ITEMS:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return all(isinstance(item, int | float | str | None) for item in items)
    return isinstance(value, int | float | str)


def _pieces(value: Any, seen: set[int], top: bool = False) -> Iterator[object]:
    if _is_plain(value):
        yield value
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: list[Any] = []
    if isinstance(value, functools.partial | types.MethodType):
        yield from _pieces(
            value.func if isinstance(value, functools.partial) else value.__func__, seen, top
        )
        inner = [*getattr(value, "args", ()), *getattr(value, "keywords", {}).values()]
    elif isinstance(value, types.FunctionType) and (top or _is_users(value.__module__)):
        names: list[str] = []
        yield from _code_pieces(value.__code__, names)
        inner = [value.__globals__.get(name) for name in names if not name.startswith("__")]
        for module in [
            m for m in inner if isinstance(m, types.ModuleType) and _is_users(m.__name__)
        ]:
            inner += [vars(module).get(name) for name in names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It has not been assigned yet.
                inner += [cell.cell_contents] if callable(cell.cell_contents) else []
        inner += [*(value.__defaults__ or ()), getattr(value, "__wrapped__", None)]
    elif isinstance(value, type) and _is_users(value.__module__):
        inner = [item for name, item in vars(value).items() if callable(item) or name[0] != "_"]
    elif top and isinstance(getattr(value, "func", None), type):
        inner = list(value.func.__mro__)
    elif top:
        inner = [type(value)]
    for item in inner:
        yield from _pieces(item, seen)


def fingerprint(fn: Any, args: dict[str, Any]) -> str:
    pieces = [*_pieces(fn, set(), top=True), *(a for a in args.items() if _is_plain(a[1]))]
    digest = blake2b(repr(pieces).encode(errors="replace"), digest_size=8)
    return f"python{sys.version_info[0]}.{sys.version_info[1]}:{digest.hexdigest()}"


def has_changed(old: str, new: str) -> bool:
    """Digests from different versions of Python cannot be compared."""
    return old != new and old.partition(":")[0] == new.partition(":")[0]
