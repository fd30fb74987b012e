"""Loading something once in each worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

from budwood.trial import streams

P = ParamSpec("P")
T = TypeVar("T")
_results: dict[Hashable, Any] = {}


def _identity(value: Any) -> tuple[Any, ...]:
    """A function that is defined anew in each trial is still the same, if all that it holds is."""
    if not isinstance(value, FunctionType):
        return type(value), value
    held = [cell.cell_contents for cell in value.__closure__ or ()]
    held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return (
        value.__code__,
        value.__module__,
        *(_identity(item) for item in held if item is not value),
    )


def _call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    key = tuple(map(_identity, (fn, *args, *kwargs.values()))), tuple(kwargs)
    try:
        is_known = key in _results
    except TypeError as error:
        raise TypeError(
            f"bw.once cannot tell the calls of {getattr(fn, '__name__', fn)} apart ({error}): "
            "pass it only numbers, text, paths or tuples, and let it capture nothing else"
        ) from None
    if not is_known:
        with streams.as_from(0):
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

    @functools.wraps(fn)
    def cached(*args: P.args, **kwargs: P.kwargs) -> T:
        result: T = _call(fn, args, kwargs)
        return result

    return cached
