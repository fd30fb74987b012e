"""Making sure that a process may open enough files for its workers."""

from __future__ import annotations

import os
import resource
from contextlib import suppress

_FOR_EACH_WORKER = 4
"""Its socket, its lifeline, the file for its stacks, and one to spare for a worker that leaves."""
_FOR_THE_REST = 64


def raise_limit(wanted: int) -> int:
    """Raise the soft limit on open files towards `wanted`. Returns the limit that then holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(ValueError, OSError):  # macOS has a ceiling of its own, below the hard limit.
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _needed_for(workers: int) -> int:
    return _FOR_THE_REST + _FOR_EACH_WORKER * workers


def raise_limit_for(workers: int) -> None:
    """For a host that cannot know ahead how many workers it will have."""
    raise_limit(_needed_for(workers))


def require_room_for(workers: int) -> None:
    """Raises ValueError if this process cannot have the files that so many workers need."""
    needed = len(os.listdir("/dev/fd")) + _needed_for(workers)
    if (limit := raise_limit(needed)) < needed:
        raise ValueError(
            f"{workers} worker processes at once need about {needed} open files, but this process "
            f"may have only {limit}. Raise the hard limit (ulimit -Hn), or give a lower parallel "
            "or workers"
        )
