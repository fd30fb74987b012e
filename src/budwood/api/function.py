"""Checking that the user's function can be called as a trial."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from budwood.system.instructions import instructions_of
from budwood.trial.model import Model


def unwrap_partial(fn: Callable[..., Any]) -> Any:
    """Returns the function inside a `functools.partial`, or else `fn` itself."""
    return getattr(fn, "func", fn)


def returns_a_value(fn: Any) -> bool:
    """Returns True if the function calls `report`, and returns something other than a constant.

    A function that does not report by itself may be a wrapper, which passes on a result of None.
    """
    code = getattr(unwrap_partial(fn), "__code__", None)
    if code is None or "report" not in code.co_names:
        return False
    pairs = pairwise(instructions_of(code))
    returned = [before for before, each in pairs if each.opname == "RETURN_VALUE"]
    return any(each.opname != "LOAD_CONST" for each in returned)


def check_function(fn: Any, args: Mapping[str, Any] | None) -> dict[str, Any]:
    """Raise unless a trial can call `fn(config, **args)`. Returns `args` as a dict."""
    if isinstance(fn, Model):
        raise TypeError(f"pass the class {type(fn).__name__} itself, not an instance of it")
    if not callable(fn):
        raise TypeError(
            f"the first argument must be a function, not {type(fn).__name__}: "
            "pass the function itself, without calling it"
        )
    keywords = _check_args(args)
    name = getattr(unwrap_partial(fn), "__name__", type(fn).__name__)
    if isinstance(fn, type) and not issubclass(fn, Model):
        raise TypeError(
            f"{name} is a class; derive it from bw.Model, or pass a function or a callable instance"
        )
    if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{name} is async; pass lambda config: asyncio.run({name}(config))")
    _check_signature(fn, name, keywords)
    return keywords


def _check_args(args: Mapping[str, Any] | None) -> dict[str, Any]:
    if args is None:
        return {}
    if not isinstance(args, Mapping) or not all(isinstance(key, str) for key in args):
        raise TypeError(f"args must be a dict of keyword arguments, not {type(args).__name__}")
    return dict(args)


def _check_signature(fn: Callable[..., Any], name: str, keywords: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # Some built-in functions have no signature.
        return
    try:
        signature.bind({}, **keywords)
    except TypeError as error:
        arguments = ", ".join(["config", *(f"{key}=..." for key in keywords)])
        raise TypeError(
            f"{name}{signature} cannot be called as {name}({arguments}): {error}. A trial's "
            "function must take the configuration as its first argument. Any further arguments "
            "must be given in args={...}"
        ) from None


def check_wrap(wrap: Any) -> None:
    """Raise unless a trial can call `wrap(config)`."""
    if wrap is None:
        return
    rule = "wrap must take the configuration and return a context manager"
    if hasattr(wrap, "__enter__") and not inspect.isclass(wrap):
        raise TypeError(f"{rule}: it is a context manager itself")
    try:
        inspect.signature(wrap).bind({})
    except (TypeError, ValueError) as error:
        raise TypeError(f"{rule}: {error}") from None
