"""Loading something once in each worker."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

from budwood.trial.state import rng

P = ParamSpec("P")
T = TypeVar("T")
_results: dict[Hashable, Any] = {}


def _identity(value: Any, within: tuple[Any, ...] = ()) -> tuple[Any, ...]:
    """A function that is defined anew in each trial is still the same, if all that it uses is."""
    if isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords, *value.keywords.values()]
        return tuple(_identity(item, within) for item in held)
    if not isinstance(value, FunctionType):
        return type(value), value
    if value in within:
        return ()
    held = [cell.cell_contents for cell in value.__closure__ or ()]
    held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    used = map(value.__globals__.get, value.__code__.co_names)
    held += [item for item in used if isinstance(item, str | int | float | os.PathLike)]
    return value.__code__, *(_identity(item, (*within, value)) for item in held)


def _call(fn: Any, mark: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    key = tuple(map(_identity, (mark or fn, *args, *kwargs.values()))), tuple(kwargs)
    try:
        is_known = key in _results
    except TypeError as error:
        raise TypeError(
            f"bw.once cannot tell the calls of {getattr(fn, '__name__', fn)} apart ({error}): "
            "pass it only numbers, text, paths or tuples, and let it capture nothing else"
        ) from None
    if not is_known:
        with rng.as_from(0):
            _results[key] = fn(*args, **kwargs)
    return _results[key]


def once(fn: Callable[P, T]) -> Callable[P, T]:
    """Make a function run once in each worker, for each set of arguments.

    Later trials, and trials that are continued, get the same object, so they must not change it.
    The function has random streams of its own: it gives the same in every worker, and a trial
    draws the same whether or not it was the one that called first.

    >>> @once
    ... def load(name):
    ...     print("loading", name)
    ...     return [1, 2, 3]
    >>> load("digits") is load("digits")
    loading digits
    True
    """
    if not callable(fn):
        raise TypeError(f"bw.once takes a function, as in @bw.once above its def; not {fn!r}")

    # One that is defined once goes by a mark, which travels with it to the workers.
    is_top_level = isinstance(fn, FunctionType) and "<" not in fn.__qualname__
    mark = os.urandom(8) if is_top_level else None

    @functools.wraps(fn)
    def cached(*args: P.args, **kwargs: P.kwargs) -> T:
        result: T = _call(fn, mark, args, kwargs)
        return result

    return cached
