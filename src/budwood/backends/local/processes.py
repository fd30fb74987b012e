"""Process trees: keeping hold of every descendant, measuring them, and ending them all.

psutil is imported inside the functions, because it is slow to import and most runs never need it.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from budwood.backends.local.forking import libc

if TYPE_CHECKING:
    from psutil import Process

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_DIE = 5


def _prctl(option: int, value: int) -> None:
    """Set an option of this process. Only Linux has these options."""
    if sys.platform == "linux":
        libc.prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """Make every descendant whose parent dies a child of this process, so that none can hide."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(lifeline: int) -> None:
    """Have the kernel kill this process group when the other end of the pipe `lifeline` closes.

    No code of ours has to run for this. So it works in a hung process, and also when the driver
    and the fork server are killed together.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


@contextmanager
def dying_with_parent() -> Iterator[None]:
    """Inside this block, the kernel kills this process if its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        yield
    finally:
        _prctl(_PR_SET_PDEATHSIG, 0)


def ignore_signals(*numbers: int) -> None:
    """Ignore the signals in this process alone. Programs that it starts would inherit SIG_IGN."""
    for number in numbers:
        signal.signal(number, lambda *_: None)


def children() -> set[int]:
    """Returns the process ids of this process's children."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as listing:
            return set(map(int, listing.read().split()))
    except OSError:  # This file is far quicker than psutil, but only some kernels have it.
        import psutil

        return {child.pid for child in psutil.Process().children()}


def send_signal(pid: int, number: int) -> None:
    """Signal a process, if it is still there."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def signal_group(leader_pid: int, number: int) -> None:
    """Signal all the processes that are left of a process group."""
    send_signal(-leader_pid, number)


def _tree(pid: int) -> list[Process]:
    """Returns a process and all its descendants, or nothing if the process is gone."""
    import psutil

    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def kill_tree(pid: int) -> None:
    """Kill a worker and its descendants, and wait until they are gone.

    The agent does this itself only if the fork server has died.
    """
    import psutil

    signal_group(pid, signal.SIGSTOP)
    tree = _tree(pid)
    for process in tree:
        send_signal(process.pid, signal.SIGKILL)
    signal_group(pid, signal.SIGKILL)
    deadline = time.monotonic() + _SECONDS_TO_DIE
    for process in tree:
        # The processes are not children of this one, so `os.waitpid` cannot wait for them.
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.001)


def memory_of_tree(pid: int, limit: float) -> int:
    """Returns the bytes that a process and its descendants use.

    A quick measure counts a shared page once for each process. Only if that measure is over
    `limit` is the exact one taken, which splits each page among the processes that share it.
    """
    import psutil

    tree = _tree(pid)
    resident_bytes = 0
    for process in tree:
        with suppress(psutil.Error):
            resident_bytes += process.memory_info().rss
    if resident_bytes <= limit:
        return resident_bytes
    proportional_bytes = 0
    for process in tree:
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            proportional_bytes += getattr(memory, "pss", memory.rss)  # Only Linux has `pss`.
    return proportional_bytes


def is_stopped(pid: int) -> bool:
    """Returns whether a signal such as SIGSTOP has stopped the process."""
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
