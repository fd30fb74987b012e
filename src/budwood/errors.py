"""The exceptions that Budwood raises, and helpers for wording them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from budwood.minimums import install_command, shortfall

_Error = TypeVar("_Error", bound=Exception)


class BudwoodError(Exception):
    """The base class of Budwood's own errors.

    Bad arguments raise the ordinary `TypeError` or `ValueError` instead.
    """


class StorageError(BudwoodError):
    """A run folder or a checkpoint cannot be read or written."""


class RunFailed(BudwoodError):
    """A job has failed, or so many trials of a search have failed that the search was ended.

    Attributes:
        run: A `bw.Run` with the results so far.
    """

    def __init__(self, message: str, run: Any = None) -> None:
        super().__init__(message)
        self.run = run


class UnsupportedByParameterServer(BudwoodError):
    """The function does something that has no meaning under a parameter server."""

    def __init__(self, what: str, why: str) -> None:
        super().__init__(f"under bw.ParameterServer, {what}: {why}")


class RemoteError(BudwoodError):
    """An error that happened in another process. `details` holds its traceback as text."""

    def __init__(self, message: str, details: str | None) -> None:
        super().__init__(message)
        self.details = details


class TrialEnded(BaseException):
    """Unwinds a trial that is to end. `except Exception` lets it pass, and `finally` blocks run."""


class MissingExtra(BudwoodError, ImportError):
    """An optional library is not installed, or is too old."""


def about_argument(name: str, error: _Error) -> _Error:
    """Returns `error`, marked as being about the argument `name`.

    The command line reads the mark to show the line of a file that gave the argument. A mark is
    used and not a subclass, so that users see a plain `TypeError` or `ValueError`.
    """
    vars(error)["argument"] = name
    return error


def argument_of(error: Exception) -> str | None:
    """Returns the name of the argument that `error` is about, if the error has such a mark."""
    return vars(error).get("argument")


@contextmanager
def needs(extra: str, feature: str) -> Iterator[None]:
    """Wrap the import of an optional library, and name the extra if that is missing or old.

    An old library that can be imported gets only a warning, as a program may have worked with it.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        _blame_an_old_library(extra, feature)
        is_our_module = error.name is not None and error.name.startswith("budwood")
        if is_our_module:  # No extra would bring this module.
            raise
        message = f"{feature} needs {error.name}. To install it, run: {install_command(extra)}"
        raise MissingExtra(message, name=error.name) from None
    except (ImportError, AttributeError):  # An old version may lack what is imported from it.
        _blame_an_old_library(extra, feature)
        raise
    warn_if_old(extra, feature)


def warn_if_old(extra: str, feature: str) -> None:
    """Warn if an imported library of the extra is older than its minimum."""
    if lacking := shortfall(extra):
        message = f"{feature} needs {lacking}, so it may fail or give wrong results"
        warnings.warn(f"{message}. To upgrade, run: {install_command(extra)}", stacklevel=2)


def _blame_an_old_library(extra: str, feature: str) -> None:
    """Raise if an imported library of the extra is older than its minimum."""
    if lacking := shortfall(extra):
        message = f"{feature} needs {lacking}. To upgrade, run: {install_command(extra)}"
        raise MissingExtra(message) from None


def did_you_mean(word: str, candidates: Iterable[str], form: str = "{!r}") -> str:
    """Returns a sentence that offers the candidate closest to `word`, or "" if none is close.

    The sentence begins with a space. `form` is the format in which the candidate is shown.

    >>> did_you_mean("los", ["loss", "accuracy"])
    " Did you mean 'loss'?"
    """
    import difflib

    candidates = list(candidates)
    matches = difflib.get_close_matches(word, candidates, n=1, cutoff=0.5)
    if word and not matches:
        matches = [other for other in candidates if other in word or word in other]
    if not matches:
        return ""
    return f" Did you mean {form.format(matches[0])}?"
