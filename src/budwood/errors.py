"""The exceptions that Budwood raises, and helpers for wording them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class BudwoodError(Exception):
    """The base of Budwood's own errors. Bad arguments raise `TypeError` or `ValueError`."""


class StorageError(BudwoodError):
    """A run folder or a checkpoint cannot be read or written."""


class RunFailed(BudwoodError):
    """The function fails whatever it is given. `run` holds the trials so far."""

    def __init__(self, message: str, run: Any = None) -> None:
        super().__init__(message)
        self.run = run


class Unworkable(BudwoodError):
    """The function does something that has no meaning under a parameter server."""

    def __init__(self, what: str, why: str) -> None:
        super().__init__(f"under bw.ParameterServer, {what}: {why}")


class Relayed(BudwoodError):
    """An error of another process, with its traceback as text."""

    def __init__(self, message: str, details: str | None) -> None:
        super().__init__(message)
        self.details = details


class MissingExtra(BudwoodError, ImportError):
    """An optional library is not installed."""


@contextmanager
def needs(extra: str, what: str) -> Iterator[None]:
    """Around the import of an optional library."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("budwood"):
            raise
        advice = f"pip install 'budwood[{extra}]'"
        raise MissingExtra(f"{what} needs {error.name}: {advice}", name=error.name) from None


def did_you_mean(word: str, known: Iterable[str], form: str = "{!r}") -> str:
    """A sentence that offers the closest known word, or nothing."""
    import difflib

    known = list(known)
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    close = close or [other for other in known if word and (other in word or word in other)]
    return f" Did you mean {form.format(close[0])}?" if close else ""


def whole(name: str, value: Any, least: float = -math.inf) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return int(value)


def finite(name: str, value: Any, *, above: float = -math.inf, least: float = -math.inf) -> float:
    """`value` as a finite float, or an error that names the argument."""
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


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def share(name: str, value: Any, most: float = 1) -> float:
    if not 0 <= finite(name, value) <= most:
        raise ValueError(f"{name} must be from 0 to {most:g}, not {value!r}")
    return float(value)


def one_of(name: str, value: Any, options: tuple[str, ...]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, not {value!r}")
