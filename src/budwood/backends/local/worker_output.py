"""Sending everything that a worker prints or logs to its current trial's log."""

from __future__ import annotations

import logging
import os
import sys
from typing import TextIO

from budwood import limits
from budwood.backends import logs
from budwood.backends.local.forking import flush_output


def _stream(descriptor: int) -> TextIO:
    return open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)


class WorkerOutput:
    def __init__(self, log_level: int) -> None:
        """Point Python's streams and logging at descriptors 1 and 2, whatever the driver had."""
        self._out, self._err = _stream(1), _stream(2)
        new = {id(sys.stdout): self._out, id(sys.stderr): self._err}
        new |= {id(sys.__stdout__): self._out, id(sys.__stderr__): self._err}
        sys.stdin, sys.stdout, sys.stderr = open(0, closefd=False), self._out, self._err  # noqa: SIM115

        root = logging.getLogger()
        root.setLevel(min(log_level, logging.INFO))
        for logger in (root, *root.manager.loggerDict.values()):
            for handler in getattr(logger, "handlers", ()):
                if stream := new.get(id(vars(handler).get("stream", new))):
                    handler.stream = stream
        # As the last resort it leaves a call of logging.basicConfig in the function its effect.
        logging.lastResort = handler = logging.StreamHandler(self._err)
        handler.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
        streams = [vars(handler).get("stream") for handler in root.handlers]
        if streams and self._out not in streams and self._err not in streams:
            root.addHandler(handler)

    def begin(self, path: str) -> None:
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        if self._out.closed or self._err.closed:  # The last trial may have done anything to them.
            self._out, self._err = _stream(1), _stream(2)
        sys.stdout, sys.stderr = self._out, self._err

    def end(self, path: str) -> None:
        """An empty log is removed: a run may have a hundred thousand silent trials."""
        flush_output()
        try:
            if (size := os.stat(path).st_size) == 0:
                os.unlink(path)
        except OSError:
            return
        if size > limits.LOG_BYTES:
            logs.limit_size(path)
