"""Ctrl-C, SIGTERM and SIGHUP: the first winds the run down, and a Ctrl-C after it ends it."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

_AN_ECHO = 0.1


class Signals:
    def __init__(self, wake: Callable[[], None], notice: Callable[[], None]) -> None:
        self.received: signal.Signals | None = None
        self._wake, self._notice, self._when = wake, notice, 0.0
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            hangup = getattr(signal, "SIGHUP", None)  # Under nohup it stays ignored.
            hangups = [hangup] if hangup and signal.getsignal(hangup) == signal.SIG_DFL else []
            for number in (signal.SIGINT, signal.SIGTERM, *hangups):
                if signal.getsignal(number) is not None:  # None: set by C code, and not restorable.
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, previous in self._previous.items():
            signal.signal(number, previous)

    def _handle(self, number: int, frame: Any) -> None:
        if self.received is None:
            self.received, self._when = signal.Signals(number), time.monotonic()
            self._notice()
            self._wake()
        # Batch systems and wrappers send a signal twice: to the process, and to its group.
        elif number == signal.SIGINT and time.monotonic() > self._when + _AN_ECHO:
            raise KeyboardInterrupt

    def exception(self) -> BaseException:
        """What the signal would have done to the program, had the run not held it up."""
        if self.received in (None, signal.SIGINT):
            return KeyboardInterrupt()
        return SystemExit(128 + (self.received or 0))
