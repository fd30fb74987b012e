"""Checks of single arguments. Each error names the argument and the value that was given."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from budwood.errors import about_argument

_MEMORY_SIZE = re.compile(r"\s*(?P<number>\d+(?:\.\d+)?)\s*(?P<prefix>[MGT])(?P<binary>I?)B?\s*")
_EXPONENT_OF_PREFIX = {"M": 2, "G": 3, "T": 4}
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def require_int(name: str, value: Any, least: float = -math.inf) -> int:
    """Returns `value` as an int, if it is a whole number that is not below `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _wrong_type(name, "a whole number", value)
    if int(value) < least:
        raise _wrong_value(name, f"at least {least}", value)
    return int(value)


def require_float(
    name: str, value: Any, *, above: float = -math.inf, least: float = -math.inf
) -> float:
    """Returns `value` as a float, if it is a finite number within the given bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _wrong_type(name, "a number", value)
    number = float(value)
    if not math.isfinite(number):
        raise _wrong_value(name, "finite", value)
    if number <= above:
        raise _wrong_value(name, f"above {above:g}", value)
    if number < least:
        raise _wrong_value(name, f"at least {least:g}", value)
    return number


def require_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _wrong_type(name, "True or False", value)
    return value


def require_fraction(name: str, value: Any, most: float = 1) -> float:
    """Returns `value` as a float, if it is a number from 0 to `most`."""
    if not 0 <= require_float(name, value) <= most:
        raise _wrong_value(name, f"from 0 to {most:g}", value)
    return float(value)


def require_memory_size(name: str, value: Any) -> float:
    """Returns the bytes in `value`, which is their number or a size such as "500MB" or "4GiB"."""
    if isinstance(value, str):
        match = _MEMORY_SIZE.fullmatch(value.upper())
        if match is None:
            raise _wrong_value(name, 'a number of bytes, or like "500MB" or "4GiB"', value)
        base = 1024 if match["binary"] else 1000
        value = float(match["number"]) * base ** _EXPONENT_OF_PREFIX[match["prefix"]]
    try:
        return require_float(f"{name} (in bytes)", value, least=1e6)
    except ValueError as error:
        about_argument(name, error)
        raise


def require_one_of(name: str, value: Any, options: tuple[str, ...]) -> None:
    if value not in options:
        allowed = " or ".join(map(repr, options))
        raise _wrong_value(name, allowed, value)


def _wrong_type(name: str, expected: str, value: Any) -> TypeError:
    return about_argument(name, TypeError(f"{name} must be {expected}, not {value!r}"))


def _wrong_value(name: str, expected: str, value: Any) -> ValueError:
    return about_argument(name, ValueError(f"{name} must be {expected}, not {value!r}"))


def checked_by(
    check: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], None],
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Let `check` see a function's arguments before Python can refuse them without any advice.

    `check` gets the function, the positional arguments and the keywords. Editors, type checkers
    and `help` still see the function's own signature.
    """

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @wraps(function)
        def checked(*positional: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            check(function, positional, keywords)
            return function(*positional, **keywords)

        return checked

    return decorate
