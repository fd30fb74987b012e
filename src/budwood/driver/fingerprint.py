"""The digest of the user's code by which runs from before revisions were recorded know it.

It is taken only to continue such a run. So whatever goes into it, and in which order, must stay as
it is. It covers the function, and the user's functions, classes and constants that it refers to.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

from budwood.identity.places import may_name_users_module
from budwood.trial.state import functions

_LONGEST_CONSTANT = 100
"""The most items that a dict or a tuple may have to count as a constant."""


def fingerprint(fn: Any, args: dict[str, Any]) -> str:
    """Returns the digest of a trial's function and its `args`, after the version of Python."""
    pieces = list(_pieces(fn, visited=set(), is_trial_function=True))
    pieces += [(name, value) for name, value in args.items() if _is_constant(value)]
    digest = blake2b(repr(pieces).encode(errors="replace"), digest_size=8)
    return f"python{sys.version_info.major}.{sys.version_info.minor}:{digest.hexdigest()}"


def has_changed(old: str, new: str) -> bool:
    """Compare two fingerprints. Those of different versions of Python count as unchanged."""
    old_python = old.partition(":")[0]
    new_python = new.partition(":")[0]
    return old_python == new_python and old != new


def _pieces(value: Any, visited: set[int], is_trial_function: bool = False) -> Iterator[object]:
    """Yield the constants and the bytecode that stand for the value and all that it refers to."""
    if _is_constant(value):
        yield value
        return
    if id(value) in visited:
        return
    visited.add(id(value))

    referents: list[Any] = []
    if isinstance(value, functools.partial):
        yield from _pieces(value.func, visited, is_trial_function)
        referents = [*value.args, *value.keywords.values()]
    elif isinstance(value, types.MethodType):
        yield from _pieces(value.__func__, visited, is_trial_function)
        # The method may have been made from a partial, whose attributes it then shows.
        referents = [*getattr(value, "args", ()), *getattr(value, "keywords", {}).values()]
    elif isinstance(value, types.FunctionType):
        if is_trial_function or _is_covered(value.__module__):
            yield from _code_pieces(value.__code__)
            referents = _referents_of_function(value)
    elif isinstance(value, type) and _is_covered(value.__module__):
        referents = _referents_of_class(value)
    elif is_trial_function:
        # The function that runs a `bw.Model` has the user's class as its `func`.
        model_class = getattr(value, "func", None)
        referents = list(model_class.__mro__) if isinstance(model_class, type) else [type(value)]
    for referent in referents:
        yield from _pieces(referent, visited)


def _code_pieces(code: types.CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_pieces(constant)
        elif isinstance(constant, frozenset):
            yield sorted(map(repr, constant))  # A set's own order differs between processes.
        else:
            yield constant


def _referents_of_function(function: types.FunctionType) -> list[Any]:
    global_values = [
        variable.value
        for variable in functions.global_variables(function)
        if not variable.name.startswith("__")
    ]
    referents = list(global_values)
    for value in global_values:
        if isinstance(value, types.ModuleType) and _is_covered(value.__name__):
            # Any name in the code may be an attribute of this module.
            referents += [vars(value).get(name) for name in functions.names_in(function.__code__)]
    for variable in functions.closure_variables(function):
        if callable(variable.value):
            referents.append(variable.value)
    referents += [variable.value for variable in functions.positional_defaults(function)]
    referents.append(getattr(function, "__wrapped__", None))
    return referents


def _referents_of_class(cls: type) -> list[Any]:
    return [item for name, item in vars(cls).items() if callable(item) or not name.startswith("_")]


def _is_constant(value: Any) -> bool:
    """A list never counts: it is more often a collection of results than a setting."""
    if type(value) in (dict, tuple) and len(value) <= _LONGEST_CONSTANT:
        items = [*value.keys(), *value.values()] if isinstance(value, dict) else value
        return all(isinstance(item, int | float | str | None) for item in items)
    return isinstance(value, int | float | str)


def _is_covered(module_name: object) -> bool:
    """Stored fingerprints also leave out the user's code in a folder such as `my-packages`."""
    file = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return may_name_users_module(module_name) and "-packages" not in file
