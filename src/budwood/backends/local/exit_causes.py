"""Putting the death of a worker into words."""

from __future__ import annotations

import linecache
import re
import signal
from typing import NamedTuple

from budwood.backends.local.worker import WorkerLoop
from budwood.protocol.events import Outcome
from budwood.trial.tracebacks import PACKAGE

_SIGNALS_FROM_OUTSIDE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_STACK_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_WORKER_MAIN_LOOP = WorkerLoop.serve.__code__


class ExitCause(NamedTuple):
    """The reason why a process ended, for the core and for the user."""

    outcome: Outcome
    reason: str


def cause_of(exit_code: int) -> ExitCause:
    """Explain an exit code, which is an exit status or the negated number of a signal."""
    if exit_code >= 0:
        return ExitCause("error", f"its process exited with status {exit_code} in mid-trial")
    number = -exit_code
    name = _signal_name(number)
    if number == signal.SIGKILL:
        reason = f"its process was killed by {name}, as happens when memory runs out"
        return ExitCause("lost", reason)
    if number in _SIGNALS_FROM_OUTSIDE:
        return ExitCause("lost", f"its process was killed by {name}")
    return ExitCause("error", f"its process crashed with {name}")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def readable_stacks(dump: str) -> str | None:
    """Turn a dump by faulthandler into tracebacks of the user's own code, one for each thread."""
    stacks = []
    for thread_dump in reversed(dump.split("\n\n")):
        frames = _user_frames(thread_dump)
        if frames:
            stacks.append("\n".join(["Stack (most recent call last):", *reversed(frames)]))
    return "\n\n".join(stacks) if stacks else None


def _user_frames(thread_dump: str) -> list[str]:
    """Returns the frames of the user's code with their source lines, most recent call first."""
    frames = []
    for file, line_number, function in _STACK_FRAME.findall(thread_dump):
        if not file.startswith(PACKAGE):
            source = linecache.getline(file, int(line_number)).strip()
            frame = f'  File "{file}", line {line_number}, in {function}\n    {source}'
            frames.append(frame.rstrip())
        elif file == _WORKER_MAIN_LOOP.co_filename and function == _WORKER_MAIN_LOOP.co_name:
            break  # The older frames are those of the processes that the worker was forked from.
    return frames
