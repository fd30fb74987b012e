"""Checks of single arguments. Each error names the argument and the value that was given."""

from __future__ import annotations

import math
import numbers
from typing import Any


def require_int(name: str, value: Any, least: float = -math.inf) -> int:
    """Returns `value` as an int, if it is a whole number that is not below `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return int(value)


def require_float(
    name: str, value: Any, *, above: float = -math.inf, least: float = -math.inf
) -> float:
    """Returns `value` as a float, if it is a finite number within the given bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {value!r}")
    if number <= above:
        raise ValueError(f"{name} must be above {above:g}, not {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least:g}, not {value!r}")
    return number


def require_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def require_fraction(name: str, value: Any, most: float = 1) -> float:
    """Returns `value` as a float, if it is a number from 0 to `most`."""
    if not 0 <= require_float(name, value) <= most:
        raise ValueError(f"{name} must be from 0 to {most:g}, not {value!r}")
    return float(value)


def require_one_of(name: str, value: Any, options: tuple[str, ...]) -> None:
    if value not in options:
        allowed = " or ".join(map(repr, options))
        raise ValueError(f"{name} must be {allowed}, not {value!r}")
