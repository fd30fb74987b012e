"""Ctrl-C, SIGTERM and SIGHUP. The first signal winds the run down, and a later Ctrl-C ends it."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from budwood.system.signals import requests_to_end

_DUPLICATE_WITHIN = 0.1
"""A signal that follows the first within so many seconds counts as the same signal.

Batch systems and wrappers send a signal twice: to the process, and to its process group.
"""


class Signals:
    """Catches the signals that would end the program, for as long as its `with` block lasts."""

    def __init__(self, wake_driver: Callable[[], None], tell_user: Callable[[], None]) -> None:
        """Both functions are called inside the handler of the first signal."""
        self.received: signal.Signals | None = None
        """The first signal, once one has come."""
        self._received_at = 0.0
        self._wake_driver = wake_driver
        self._tell_user = tell_user
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _signals_to_catch():
                self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = signal.Signals(number)
            self._received_at = time.monotonic()
            self._tell_user()
            self._wake_driver()
        elif number == signal.SIGINT and time.monotonic() > self._received_at + _DUPLICATE_WITHIN:
            raise KeyboardInterrupt

    def exception(self) -> BaseException:
        """Returns what the signal would have done to the program, had the run not caught it."""
        if self.received is None or self.received == signal.SIGINT:
            return KeyboardInterrupt()
        return SystemExit(128 + self.received)


def _signals_to_catch() -> list[signal.Signals]:
    # Python sees a handler that C code has set as None, and could not restore that handler.
    return [number for number in requests_to_end() if signal.getsignal(number) is not None]
