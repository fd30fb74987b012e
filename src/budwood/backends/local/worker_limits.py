"""Ending a busy worker that uses too much memory, or that holds up its group by being stopped."""

from __future__ import annotations

import math
import time

from budwood.backends.base import end_of
from budwood.backends.inspection_timer import INSPECTION_INTERVAL
from budwood.backends.local.worker_handle import WorkerHandle
from budwood.protocol.commands import Launch
from budwood.protocol.events import AttemptEnded
from budwood.system import processes
from budwood.system.memory import memory_of_tree

_MAX_TIMES_FOUND_STOPPED = 5
"""A rank is given up once this many inspections in a row have found it stopped by a signal."""


def enforce_limits(worker: WorkerHandle, memory_limit: float) -> None:
    """Inspect a busy worker, and abort it if it breaks a limit.

    The abort makes the worker dump its stacks. The next inspection kills it, if it is still there.
    """
    if time.monotonic() >= worker.kill_at:
        worker.kill()
    if worker.pid is None or worker.launch is None or worker.is_leaving:
        return
    worker.pending_end = _find_breach(worker, worker.pid, worker.launch, memory_limit)
    if worker.pending_end is not None:
        worker.abort()
        worker.kill_at = time.monotonic() + INSPECTION_INTERVAL / 2


def _find_breach(
    worker: WorkerHandle, pid: int, launch: Launch, memory_limit: float
) -> AttemptEnded | None:
    """Returns the end of the worker's attempt if the worker breaks a limit, and otherwise None."""
    is_in_group = launch.place is not None
    if is_in_group:
        if processes.is_stopped(pid):
            worker.times_found_stopped += 1
        else:
            worker.times_found_stopped = 0
        if worker.times_found_stopped >= _MAX_TIMES_FOUND_STOPPED:
            return end_of(launch, "lost", "its process was stopped by a signal")
    if memory_limit < math.inf:
        used = memory_of_tree(pid, memory_limit)
        if used > memory_limit:
            reason = f"it used {used / 1e6:,.0f} MB, over memory={memory_limit / 1e6:,.0f} MB"
            return end_of(launch, "error", reason)
    return None
