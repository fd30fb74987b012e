"""Waiting for a peer that is likely to answer within microseconds."""

from __future__ import annotations

import math
import os
import select
from time import monotonic

_SPIN_SECONDS = 0.002
"""Peers tend to arrive together, and waking a sleeping core takes longer than most waits."""


def spin_then_poll(poller: select.poll, seconds: float = math.inf) -> list[tuple[int, int]]:
    """Like `poller.poll`, but with the timeout in seconds, and awake for the first moments."""
    spin_until = monotonic() + _SPIN_SECONDS
    ready = poller.poll(0)
    while not ready and monotonic() < spin_until:
        os.sched_yield()
        ready = poller.poll(0)
    if ready:
        return ready
    return poller.poll(None if seconds == math.inf else seconds * 1000)
