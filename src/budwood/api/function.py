"""Checking that the user's function can be called as a trial."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from budwood.trial.model import Model


def check_function(fn: Any, args: Any) -> dict[str, Any]:
    """Returns `args` as a dict."""
    if isinstance(fn, Model):
        raise TypeError(f"pass the class {type(fn).__name__} itself, not an instance of it")
    if not callable(fn):
        raise TypeError(
            f"the first argument must be a function, not {type(fn).__name__}: "
            "pass the function itself, without calling it"
        )
    if not isinstance(args, Mapping | None) or not all(isinstance(key, str) for key in args or ()):
        raise TypeError(f"args must be a dict of keyword arguments, not {type(args).__name__}")
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    if isinstance(fn, type) and not issubclass(fn, Model):
        raise TypeError(
            f"{name} is a class; derive it from bw.Model, or pass a function or a callable instance"
        )
    if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{name} is async; pass lambda config: asyncio.run({name}(config))")
    keywords: dict[str, Any] = dict(args or {})
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # Some built-in functions have none.
        return keywords
    try:
        signature.bind({}, **keywords)
    except TypeError as error:
        call = ", ".join(["config", *(f"{key}=..." for key in keywords)])
        raise TypeError(
            f"{name}{signature} cannot be called as {name}({call}): {error}. A trial's function "
            "takes the configuration, a dict, as its first argument, and any others from args="
        ) from None
    return keywords


def check_wrap(wrap: Any) -> None:
    if wrap is None:
        return
    try:
        if hasattr(wrap, "__enter__") and not inspect.isclass(wrap):
            raise TypeError("it is a context manager itself")
        inspect.signature(wrap).bind({})
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"wrap must take the configuration and return a context manager: {error}"
        ) from None
