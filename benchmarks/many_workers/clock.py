"""The virtual time of a simulation."""

import threading
import time
from contextlib import contextmanager


class DriverClock:
    """Stands in for `time.monotonic`. It runs while the driver works, and jumps while it idles.

    The processor time of the driver's other threads counts too, as if they held the driver up.
    """

    def __init__(self, timer, profiler=None):
        """`timer` is a real clock. `profiler` sees only the driver, and not the virtual hosts."""
        self._timer = timer
        self._profiler = profiler
        self._thread = threading.get_ident()
        self._other_threads_seconds = time.process_time() - time.thread_time()
        self._now = 0.0
        self._resumed_at = timer()
        self._is_running = True

    def __call__(self):
        if self._is_running and threading.get_ident() == self._thread:
            return self._now + self._timer() - self._resumed_at
        return self._now

    def advance(self, seconds):
        self._now += seconds

    @contextmanager
    def stopped(self):
        """Inside this block, the work of the main thread is no cost of the driver's."""
        if self._profiler is not None:
            self._profiler.disable()
        self._now = self()
        self._is_running = False
        self._charge_other_threads()
        try:
            yield
        finally:
            self._is_running = True
            self._resumed_at = self._timer()
            if self._profiler is not None:
                self._profiler.enable()

    def _charge_other_threads(self):
        seconds = time.process_time() - time.thread_time()
        if seconds > self._other_threads_seconds:
            self._now += seconds - self._other_threads_seconds
            self._other_threads_seconds = seconds
