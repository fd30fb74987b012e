"""Process trees: keeping hold of every descendant, and ending them all."""

from __future__ import annotations

import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from budwood.backends.local.forking import libc

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Descendants whose parents die become this process's children, wherever they have hidden."""
    if sys.platform == "linux":
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(lifeline: int) -> None:
    """Have the kernel kill this process group when the other end of the pipe closes.

    No code of ours has to run for it, so it works in a hung process, and when the driver and the
    template are killed together.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


@contextmanager
def dying_with_parent() -> Iterator[None]:
    """Inside this block, the kernel kills this process if its parent dies."""
    if sys.platform == "linux":
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    try:
        yield
    finally:
        if sys.platform == "linux":
            libc.prctl(_PR_SET_PDEATHSIG, 0, 0, 0, 0)


def children() -> set[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as listing:
            return set(map(int, listing.read().split()))
    except OSError:
        import psutil

        return {child.pid for child in psutil.Process().children()}


def send_signal(pid: int, number: int) -> None:
    """A negative `pid` is a process group."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_tree(pid: int) -> None:
    """For when no template is left to do it. Returns once they are all gone."""
    import psutil

    send_signal(-pid, signal.SIGSTOP)
    tree = []
    with suppress(psutil.Error):
        tree = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for process in tree:
        send_signal(process.pid, signal.SIGKILL)
    send_signal(-pid, signal.SIGKILL)
    deadline = time.monotonic() + 5
    for process in tree:  # They are not our children, so there is nothing to wait on.
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.001)


def memory_of_tree(pid: int, limit: float) -> int:
    """Bytes in use. Above `limit` it is exact, with shared pages split among those who share."""
    import psutil

    def total(measure: str) -> int:
        used = 0
        for process in tree:
            with suppress(psutil.Error):
                info = process.memory_full_info() if measure == "pss" else process.memory_info()
                used += getattr(info, measure, info.rss)
        return used

    try:
        tree = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return 0
    resident = total("rss")
    return resident if resident <= limit else total("pss")


def is_stopped(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
