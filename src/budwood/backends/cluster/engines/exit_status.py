"""Finding out with which status this program is about to exit.

MPI's abort needs that status, and Python does not tell it to the functions of `atexit`.
"""

from __future__ import annotations

import dis
import sys
import threading
from types import FrameType
from typing import Any


class ExitStatus:
    """Works out the exit status from how the program's outermost frame has ended."""

    def __init__(self) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        while frame.f_back is not None:
            frame = frame.f_back
        self._outermost = frame
        self._exception: BaseException | None = None

    def watch(self) -> None:
        """Notes from now on what the program raises. That slows it down, so do it only at need."""
        if sys.gettrace() is None:  # Otherwise a debugger is at work.
            self._outermost.f_trace_lines = False
            self._outermost.f_trace = self._note_exception
            sys.settrace(_trace_no_other_frame)

    def stop_watching(self) -> None:
        if sys.gettrace() is _trace_no_other_frame:
            sys.settrace(None)
            self._exception = None

    def _note_exception(self, frame: FrameType, event: str, details: Any) -> Any:
        if event == "exception":
            self._exception = details[1]
        return self._note_exception

    def read(self) -> int:
        """For use at exit. A program that raised while it was not watched counts as failed."""
        last_instruction = self._outermost.f_code.co_code[self._outermost.f_lasti]
        if dis.opname[last_instruction].startswith("RETURN_"):
            return 0
        if isinstance(self._exception, KeyboardInterrupt):
            return 130
        if isinstance(self._exception, SystemExit):
            code = self._exception.code
            if code is None:
                return 0
            if isinstance(code, int):
                return code
        return 1


def _trace_no_other_frame(frame: FrameType, event: str, details: Any) -> None:
    return None
