"""Writing a large checkpoint from a copy in memory, while training goes on."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from budwood.checkpoints.tensor_set import TensorSet

_TOUCHED_AT_ONCE = 1 << 24


class CopyBuffer:
    """The memory that holds the copy. It is reused, as fresh memory is far slower to fill."""

    def __init__(self) -> None:
        self._bytes: Any = None
        self._size = 0
        self._thread: threading.Thread | None = None
        self._is_cancelled = False

    def holds(self, size: int) -> bool:
        return self._bytes is not None and len(self._bytes) >= size

    @property
    def is_being_prepared(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def prepare(self, size: int) -> None:
        """Have a thread touch every page of a new buffer, so that the first copy is quick too."""
        self._allocate(size)
        self._is_cancelled = False
        self._thread = threading.Thread(target=self._touch, name="budwood-buffer", daemon=True)
        self._thread.start()

    def take_copy(self, tensors: TensorSet) -> None:
        self._stop_preparing()
        if not self.holds(tensors.nbytes):
            self._allocate(tensors.nbytes)
        tensors.copy_into(self._bytes)

    def release(self) -> None:
        self._stop_preparing()
        self._bytes = None

    def _allocate(self, size: int) -> None:
        import numpy

        self.release()
        # The spare pages are for state that grows. They cost no memory until they are touched.
        self._bytes = numpy.empty(size + size // 8, "uint8")
        self._size = size

    def _touch(self) -> None:
        used = self._bytes[: self._size]
        for start in range(0, self._size, _TOUCHED_AT_ONCE):
            if self._is_cancelled:
                return
            used[start : start + _TOUCHED_AT_ONCE] = 0

    def _stop_preparing(self) -> None:
        if self._thread is not None:
            self._is_cancelled = True
            self._thread.join()
            self._thread = None


class BackgroundWriter:
    """Runs one write at a time in a thread, and passes any error of it to `on_error`."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._thread: threading.Thread | None = None
        self.seconds: float | None = None
        """How long the last write took."""

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, write: Callable[[], None]) -> None:
        self._thread = threading.Thread(
            target=self._run, args=[write], name="budwood-checkpoint", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None

    def _run(self, write: Callable[[], None]) -> None:
        began = time.monotonic()
        try:
            write()
        except Exception as error:
            self._on_error(error)
        self.seconds = time.monotonic() - began
