"""`bw.once`: loading something once in each worker."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

from budwood.trial import worker_setup
from budwood.trial.state import functions, rng

P = ParamSpec("P")
T = TypeVar("T")
_results: dict[Hashable, Any] = {}
_MOST_ITEMS = 100
"""A result with more items is data, and too long to look through in every trial."""


def once(fn: Callable[P, T]) -> Callable[P, T]:
    """Decorate `fn` so that it runs only once in each worker for each set of arguments.

    Use this for slow setup, such as loading the data. Later trials and resumed trials get the same
    object, so they must not change it. The function has random number generators of its own. It
    therefore gives the same result in every worker, and a trial draws the same random numbers
    whether or not that trial was the first to call the function.

    >>> import budwood as bw
    >>> @bw.once
    ... def load(name):
    ...     print("loading", name)
    ...     return [1, 2, 3]
    >>> load("digits") is load("digits")
    loading digits
    True
    """
    if not callable(fn):
        raise TypeError(f"bw.once takes a function, as in @bw.once above its def; not {fn!r}")

    # A top-level function is defined only once, so a random token can stand for it. The token is
    # pickled with the function, and so is the same in every trial of a worker.
    is_top_level = isinstance(fn, FunctionType) and "<" not in fn.__qualname__
    token = os.urandom(8) if is_top_level else None

    # This wrapper passes for the user's code, so its bytecode is part of stored fingerprints.
    @functools.wraps(fn)
    def cached(*args: P.args, **kwargs: P.kwargs) -> T:
        result: T = _call(fn, token, args, kwargs)
        return result

    return cached


def kept_ids() -> set[int]:
    """Returns the ids of the results that later trials will get, and of those results' items."""
    ids = set()
    for result in _results.values():
        ids.add(id(result))
        if isinstance(result, tuple | list | dict) and len(result) <= _MOST_ITEMS:
            items = result.values() if isinstance(result, dict) else result
            ids.update(map(id, items))
    return ids


def _call(fn: Any, token: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the result of the call, and makes the call only if this process has not made it."""
    key = (
        token or _cache_key(fn),
        tuple(_cache_key(argument) for argument in args),
        tuple((name, _cache_key(argument)) for name, argument in kwargs.items()),
    )
    try:
        is_cached = key in _results
    except TypeError as error:
        raise TypeError(
            f"bw.once cannot tell the calls of {getattr(fn, '__name__', fn)} apart ({error}): "
            "pass it only numbers, text, paths or tuples, and let it capture nothing else"
        ) from None
    if not is_cached:
        with worker_setup.observed_by(worker_setup.around_once), rng.temporarily_seeded(0):
            _results[key] = fn(*args, **kwargs)
    return _results[key]


def _cache_key(value: Any, enclosing: tuple[FunctionType, ...] = ()) -> tuple[Any, ...]:
    """Returns a key that stands for the value.

    A function that each trial defines anew gets the same key if its code and its variables are
    the same. `enclosing` holds the functions whose keys are being made, to end a recursion.
    """
    if isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.keys(), *value.keywords.values()]
        return tuple(_cache_key(item, enclosing) for item in held)
    if not isinstance(value, FunctionType):
        return type(value), value
    if value in enclosing:
        return ()
    variables = functions.closure_variables(value) + functions.defaults(value)
    for variable in functions.global_variables(value):
        if isinstance(variable.value, str | int | float | os.PathLike):
            variables.append(variable)
    enclosing = (*enclosing, value)
    return value.__code__, *((each.name, _cache_key(each.value, enclosing)) for each in variables)
