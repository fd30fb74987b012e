"""The exceptions that Budwood raises, and helpers for wording them."""

from __future__ import annotations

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


class UnsupportedByParameterServer(BudwoodError):
    """The function does something that has no meaning under a parameter server."""

    def __init__(self, what: str, why: str) -> None:
        super().__init__(f"under bw.ParameterServer, {what}: {why}")


class RemoteError(BudwoodError):
    """An error of another process, with its traceback as text."""

    def __init__(self, message: str, details: str | None) -> None:
        super().__init__(message)
        self.details = details


class TrialEnded(BaseException):
    """Unwinds a trial that is to end. `except Exception` lets it pass, and `finally` blocks run."""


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
