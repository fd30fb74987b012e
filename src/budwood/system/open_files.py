"""Making sure that a process may open enough files for its workers."""

from __future__ import annotations

import os
import resource
from contextlib import suppress

_FILES_PER_WORKER = 5
"""A worker takes a socket, a lifeline, a file for its stacks and, until it is ready, its own end of
the socket. One more is kept spare, as a worker may still be leaving when its successor starts."""
_OTHER_FILES = 64
_USUAL_LIMIT = 1024
"""A process starts with this limit on Linux. On macOS it starts with 256."""
_LOWEST_CEILING = 10_240
"""Every macOS grants this limit, which it calls OPEN_MAX."""


def raise_limit(wanted: int) -> int:
    """Raise the soft limit on open files towards `wanted`. Returns how much of it is granted."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= wanted:
        return wanted
    allowed = wanted if hard_limit == resource.RLIM_INFINITY else min(wanted, hard_limit)
    # macOS has a ceiling of its own, below the hard limit, and refuses all that lies above it.
    for limit in (allowed, min(allowed, max(soft_limit, _LOWEST_CEILING))):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
            break
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft_limit


def _files_needed_for(workers: int) -> int:
    return _OTHER_FILES + _FILES_PER_WORKER * workers


def raise_limit_for(workers: int) -> None:
    """Raise the limit as far as possible for so many workers. An agent does this as it grows."""
    raise_limit(_files_needed_for(workers))


def require_room_for(workers: int) -> None:
    """Raise the limit for so many workers. Raises ValueError if the limit cannot go that high."""
    already_open = len(os.listdir("/dev/fd"))
    needed = already_open + _files_needed_for(workers)
    # The workers inherit the limit, and need some of it for their peers and their data.
    limit = raise_limit(max(needed, _USUAL_LIMIT))
    if limit < needed:
        raise ValueError(
            f"{workers} worker processes at once need about {needed} open files, but this process "
            f"may have only {limit}. Raise the hard limit (ulimit -Hn), or give a lower parallel "
            "or workers"
        )
