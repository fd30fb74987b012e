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
    """The log file of an inline trial."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.muted = False
        """True while the driver is at work in the trial's thread, as its output is no trial's."""

    def write(self, text: str) -> None:
        if text and not self.muted:
            with open(self.path, "ab") as file:
                file.write(text.encode(errors="backslashreplace"))


class _OutputRouter:
    """Gives output to the log of the trial that the output comes from.

    Runs in several threads share the process's streams. So the first trial to begin replaces the
    streams, and the last trial to end puts them back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._current_log: ContextVar[TrialLog | None] = ContextVar("budwood_log", default=None)
        self._open_logs: list[TrialLog] = []
        self._restore_streams = ExitStack()

    def write(self, text: str) -> None:
        log = self._current_log.get()
        if log is None:
            # A thread that a trial starts inherits no context, so it counts as the newest trial's.
            log = next(reversed(self._open_logs), None)
        if log is not None:
            log.write(text)

    @contextmanager
    def copying_to(self, log: TrialLog) -> Iterator[None]:
        """Inside this block, Python's output and logging also go to the log."""
        with self._lock:
            if not self._open_logs:
                self._replace_streams()
            self._open_logs.append(log)
        token = self._current_log.set(log)
        try:
            yield
        finally:
            self._current_log.reset(token)
            with self._lock:
                self._open_logs.remove(log)
                if not self._open_logs:
                    self._restore_streams.close()

    def _replace_streams(self) -> None:
        log_stream = _LogStream(self)
        self._restore_streams.callback(log_stream.disconnect)
        self._restore_streams.enter_context(redirect_stdout(_Tee(sys.stdout, log_stream)))
        self._restore_streams.enter_context(redirect_stderr(_Tee(sys.stderr, log_stream)))
        root_logger = logging.getLogger()
        # With no handler, Python logs to sys.stderr, which is copied already.
        if root_logger.handlers:
            handler = logging.StreamHandler(log_stream)
            root_logger.addHandler(handler)
            self._restore_streams.callback(root_logger.removeHandler, handler)


class _LogStream:
    """A stream that writes to the router until it is disconnected.

    A logging handler that a trial makes holds on to the tee after the streams are put back. Such
    a tee must stop copying, or later trials would get each line twice.
    """

    def __init__(self, router: _OutputRouter) -> None:
        self._router: _OutputRouter | None = router

    def write(self, text: str) -> None:
        if (router := self._router) is not None:
            router.write(text)

    def disconnect(self) -> None:
        self._router = None


class _Tee:
    """Stands in for a stream, and also writes everything to the trials' logs."""

    def __init__(self, stream: TextIO, log_stream: _LogStream) -> None:
        self._stream = stream
        self._log_stream = log_stream

    def write(self, text: str) -> int:
        self._log_stream.write(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


copying_to = _OutputRouter().copying_to
