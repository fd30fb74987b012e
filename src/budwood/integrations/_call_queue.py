"""Making a tracker's calls in a thread, so that a tracker that hangs holds up nothing."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

_MOST_WAITING = 100_000


class CallQueue:
    """Makes calls in order. Its thread lasts only while there are any, so the driver can fork."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._last_success = 0.0

    def put(self, call: Callable[[], object]) -> bool:
        """Returns False, and drops the call, if too many are waiting."""
        with self._changed:
            if len(self._calls) >= _MOST_WAITING:
                return False
            self._calls.append(call)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._work, name="budwood-tracker", daemon=True
                )
                self._thread.start()
        return True

    def note_success(self) -> None:
        self._last_success = time.monotonic()

    def finish(self, patience: float) -> bool:
        """Wait for the calls until none has succeeded for `patience` seconds, and drop the rest.

        Returns whether all were made.
        """
        self.note_success()
        with self._changed:
            thread = self._thread
            while self._thread is not None:
                seconds_left = self._last_success + patience - time.monotonic()
                if seconds_left <= 0:
                    self._calls.clear()
                    return False
                self._changed.wait(seconds_left)
        if thread is not None:
            thread.join()
        return True

    def _work(self) -> None:
        while call := self._next():
            call()

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            if self._calls:
                return self._calls.popleft()
            self._thread = None
            self._changed.notify_all()
            return None
