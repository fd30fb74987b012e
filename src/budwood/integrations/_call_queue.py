"""Making a tracker's calls in a thread, so that a tracker that hangs holds up nothing."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

_MAX_WAITING_CALLS = 100_000


class CallQueue:
    """Makes calls in order, in a thread.

    The thread lasts only while calls are waiting, because the driver cannot fork beside a thread.
    """

    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._last_success = 0.0

    def put(self, call: Callable[[], object]) -> bool:
        """Queue a call. If too many are waiting, drop the call and return False."""
        with self._changed:
            if len(self._calls) >= _MAX_WAITING_CALLS:
                return False
            self._calls.append(call)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._work, name="budwood-tracker", daemon=True
                )
                self._thread.start()
        return True

    def note_success(self) -> None:
        """Note that the tracker is answering, so that `finish` goes on waiting."""
        self._last_success = time.monotonic()

    def finish(self, patience: float) -> bool:
        """Wait for the calls until none has succeeded for `patience` seconds, and drop the rest.

        Returns True if all the calls were made.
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
        while call := self._next_call():
            call()

    def _next_call(self) -> Callable[[], object] | None:
        """Take the next call. If there is none, mark the thread as ended, under the same lock."""
        with self._changed:
            if self._calls:
                return self._calls.popleft()
            self._thread = None
            self._changed.notify_all()
            return None
