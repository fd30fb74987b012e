"""Finding out with which status this program is about to exit.

MPI's abort needs that status, and Python does not tell it to the functions of `atexit`.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any

from budwood.system.instructions import running_opname

_STATUS_AFTER_CTRL_C = 130


class ExitStatus:
    """Works out the exit status from how the program's outermost frame has ended."""

    def __init__(self) -> None:
        main_thread_id = threading.main_thread().ident
        assert main_thread_id is not None
        frame = sys._current_frames()[main_thread_id]
        while frame.f_back is not None:
            frame = frame.f_back
        self._outermost_frame = frame
        self._last_exception: BaseException | None = None

    def watch(self) -> None:
        """Start noting what the program raises. This slows the program, so do it only at need."""
        if sys.gettrace() is None:  # Otherwise a debugger is at work.
            self._outermost_frame.f_trace_lines = False
            self._outermost_frame.f_trace = self._note_exception
            sys.settrace(_trace_no_other_frame)

    def stop_watching(self) -> None:
        if sys.gettrace() is _trace_no_other_frame:
            sys.settrace(None)
            self._last_exception = None

    def _note_exception(self, frame: FrameType, event: str, details: Any) -> Any:
        if event == "exception":
            _, self._last_exception, _ = details
        return self._note_exception

    def read(self) -> int:
        """Returns the status, at exit. A program that raised while unwatched counts as failed."""
        if running_opname(self._outermost_frame).startswith("RETURN_"):
            return 0
        if isinstance(self._last_exception, KeyboardInterrupt):
            return _STATUS_AFTER_CTRL_C
        if isinstance(self._last_exception, SystemExit):
            code = self._last_exception.code
            if code is None:
                return 0
            if isinstance(code, int):
                return code
        return 1


def _trace_no_other_frame(frame: FrameType, event: str, details: Any) -> None:
    """Python calls a frame's own trace function only while some global one is set."""
