"""Sending everything that a worker prints or logs to the log of its current trial."""

from __future__ import annotations

import logging
import os
import sys
from typing import TextIO

from budwood import limits
from budwood.backends import logs
from budwood.backends.local.forking import flush_output

_STDIN = 0
_STDOUT = 1
_STDERR = 2


def _open_line_buffered(descriptor: int) -> TextIO:
    return open(
        descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False
    )


def _stream_of(handler: logging.Handler) -> object:
    """Returns the stream that the handler stores, and not one that a property computes."""
    return vars(handler).get("stream")


class WorkerOutput:
    """Redirects descriptors 1 and 2, and so also catches native code and child processes."""

    def __init__(self, log_level: int) -> None:
        """Point Python's streams and logging at descriptors 1 and 2, whatever the driver had."""
        self._stdout = _open_line_buffered(_STDOUT)
        self._stderr = _open_line_buffered(_STDERR)
        self._redirect_log_handlers()
        self._log_to_stderr(log_level)
        sys.stdin = open(_STDIN, closefd=False)  # noqa: SIM115
        sys.stdout = self._stdout
        sys.stderr = self._stderr

    def _redirect_log_handlers(self) -> None:
        """Give the new streams to the handlers that hold on to the streams of the driver."""
        replacements = {
            id(sys.stdout): self._stdout,
            id(sys.stderr): self._stderr,
            id(sys.__stdout__): self._stdout,
            id(sys.__stderr__): self._stderr,
        }
        root_logger = logging.getLogger()
        for logger in (root_logger, *root_logger.manager.loggerDict.values()):
            for handler in getattr(logger, "handlers", ()):  # A placeholder has no handlers.
                stream = _stream_of(handler)
                if stream is not None and id(stream) in replacements:
                    handler.stream = replacements[id(stream)]

    def _log_to_stderr(self, log_level: int) -> None:
        """Make sure that messages of level INFO and above reach the trial's log."""
        root_logger = logging.getLogger()
        root_logger.setLevel(min(log_level, logging.INFO))
        handler = logging.StreamHandler(self._stderr)
        handler.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
        # On the root logger, the handler would keep logging.basicConfig from having any effect.
        logging.lastResort = handler
        streams = [_stream_of(existing) for existing in root_logger.handlers]
        if streams and self._stdout not in streams and self._stderr not in streams:
            root_logger.addHandler(handler)

    def begin(self, path: str) -> None:
        """Append all output from here on to the log at `path`."""
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, _STDOUT)
        os.dup2(log, _STDERR)
        os.close(log)
        # The previous trial may have closed or replaced the streams.
        if self._stdout.closed or self._stderr.closed:
            self._stdout = _open_line_buffered(_STDOUT)
            self._stderr = _open_line_buffered(_STDERR)
        sys.stdout = self._stdout
        sys.stderr = self._stderr

    def end(self, path: str) -> None:
        """Finish the log. An empty log is removed, as a run may have 100,000 silent trials."""
        flush_output()
        try:
            size = os.stat(path).st_size
            if size == 0:
                os.unlink(path)
        except OSError:
            return
        if size > limits.LOG_BYTES:
            logs.limit_size(path)
