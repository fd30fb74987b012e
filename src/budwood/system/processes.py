"""Process trees: keeping hold of every descendant, and ending them all.

Only Linux and macOS import this module.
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

from budwood.system.libc import libc

if TYPE_CHECKING:
    from psutil import Process

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_DIE = 5
_WATCH_LIFELINE = """
trap '' HUP INT TERM
exec 3<&0
{ read -r line <&3; kill -s KILL -- "-$1"; } &
"""
"""A shell script that leaves a process behind, to kill the group `$1` at the end of its input."""


def _prctl(option: int, value: int) -> None:
    """Set an option of this process. Only Linux has these options."""
    if sys.platform == "linux":
        libc().prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """On Linux, make every descendant whose parent dies a child of this process."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(lifeline: int) -> None:
    """Have this process's own group killed when the other end of the pipe `lifeline` closes.

    No code of this process has to run for that. So it works in a hung process, and also when the
    driver and the fork server are killed together.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    else:
        # No other kernel sends a signal of our choice, so a small process in the group waits. It is
        # no child of this process, where it would pass for something that a trial has left.
        from subprocess import DEVNULL, run

        command = ["/bin/sh", "-c", _WATCH_LIFELINE, "budwood-lifeline", str(os.getpid())]
        run(command, stdin=lifeline, stdout=DEVNULL, stderr=DEVNULL, check=True)


@contextmanager
def dying_with_parent() -> Iterator[None]:
    """Inside this block, Linux kills this process if its parent dies."""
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


def tree_of(pid: int) -> list[Process]:
    """Returns a process and all its descendants, or nothing if the process is gone."""
    import psutil

    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def kill_with_descendants(pid: int) -> None:
    """Kill a worker, so that no descendant can survive by having left its process group.

    On Linux, the fork server adopts and kills them. Elsewhere they can only be found beforehand.
    """
    if sys.platform == "linux":
        send_signal(pid, signal.SIGKILL)
    else:
        kill_tree(pid)


def kill_descendants_before_exit() -> None:
    """Kill this worker's descendants, on a system where the fork server could not adopt them."""
    if sys.platform != "linux":
        descendants = tree_of(os.getpid())[1:]
        for process in descendants:
            send_signal(process.pid, signal.SIGKILL)
        _wait_until_dead(descendants)


def kill_tree(pid: int) -> None:
    """Kill a worker and its descendants without the fork server, and wait until they are gone."""
    signal_group(pid, signal.SIGSTOP)
    tree = tree_of(pid)
    for process in tree:
        send_signal(process.pid, signal.SIGKILL)
    signal_group(pid, signal.SIGKILL)
    _wait_until_dead(tree)


def _wait_until_dead(processes: list[Process]) -> None:
    """The processes need not be children of this one, so `os.waitpid` cannot wait for them."""
    import psutil

    deadline = time.monotonic() + _SECONDS_TO_DIE
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.001)


def is_stopped(pid: int) -> bool:
    """Returns whether a signal such as SIGSTOP has stopped the process."""
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
