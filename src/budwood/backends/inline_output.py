"""Copying what an inline trial prints or logs to the trial's log."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from typing import Any, TextIO


class TrialLog:
    def __init__(self, path: str) -> None:
        self.path = path
        self.muted = False

    def write(self, text: str) -> None:
        if text and not self.muted:
            with open(self.path, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)


class _Router:
    """Gives output to the log of the trial that it comes from.

    Runs in several threads share the process's streams. So the first trial to begin replaces the
    streams, and the last trial to end puts them back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._own_log: ContextVar[TrialLog | None] = ContextVar("budwood_log", default=None)
        self._open_logs: list[TrialLog] = []
        self._undo = ExitStack()

    def write(self, text: str) -> None:
        # A thread that a trial starts inherits no context, and is taken for the newest trial's.
        log = self._own_log.get() or next(reversed(self._open_logs), None)
        if log is not None:
            log.write(text)

    @contextmanager
    def copying_to(self, log: TrialLog) -> Iterator[None]:
        """Python's output and logging go to the log, and still go where they went."""
        with self._lock:
            if not self._open_logs:
                self._replace_streams()
            self._open_logs.append(log)
        token = self._own_log.set(log)
        try:
            yield
        finally:
            self._own_log.reset(token)
            with self._lock:
                self._open_logs.remove(log)
                if not self._open_logs:
                    self._undo.close()

    def _replace_streams(self) -> None:
        copy = _Copy(self)
        self._undo.callback(copy.stop)
        self._undo.enter_context(redirect_stdout(_Tee(sys.stdout, copy)))
        self._undo.enter_context(redirect_stderr(_Tee(sys.stderr, copy)))
        root = logging.getLogger()
        if root.handlers:  # With none, Python writes to sys.stderr, which is copied already.
            handler = logging.StreamHandler(copy)
            root.addHandler(handler)
            self._undo.callback(root.removeHandler, handler)


class _Copy:
    """Can be stopped, because a logging handler that a trial makes holds on to the tee."""

    def __init__(self, router: _Router) -> None:
        self._router: _Router | None = router

    def write(self, text: str) -> None:
        if router := self._router:
            router.write(text)

    def stop(self) -> None:
        self._router = None


class _Tee:
    def __init__(self, stream: TextIO, copy: _Copy) -> None:
        self._stream = stream
        self._copy = copy

    def write(self, text: str) -> int:
        self._copy.write(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


copying_to = _Router().copying_to
