"""Telling a backend when a trial runs *set-up*: an import, or a function under `bw.once`.

Set-up runs in only the first trial of a worker that needs it. So what it changes in the process
must last, while what the rest of a trial changes must not.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

Observer = Callable[[], AbstractContextManager[object]]
"""Gives the context manager in which one piece of set-up runs."""

around_imports: list[Observer] = []
around_once: list[Observer] = []

# Python looks up `_find_and_load` in this module whenever it lacks a module. An entry of
# `sys.meta_path` would see where an import begins, but not where it ends.
_import_system: Any = importlib._bootstrap


@contextmanager
def observed_by(observers: list[Observer]) -> Iterator[None]:
    """Run the block inside the observers, the first of which is the outermost."""
    with ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer())
        yield


def watch_imports() -> Callable[[], None]:
    """Run this thread's imports inside `around_imports`. Returns a function that ends this.

    The imports that a module makes in turn count as part of that module's import.
    """
    find_and_load = _import_system._find_and_load
    thread = threading.get_ident()

    def observed_import(name: str, *arguments: Any) -> Any:
        if threading.get_ident() != thread or name in sys.modules:
            return find_and_load(name, *arguments)
        stop_watching()
        try:
            with observed_by(around_imports):
                return find_and_load(name, *arguments)
        finally:
            _import_system._find_and_load = observed_import

    def stop_watching() -> None:
        _import_system._find_and_load = find_and_load

    _import_system._find_and_load = observed_import
    return stop_watching
