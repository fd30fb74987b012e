"""Making one end of an attempt out of the ends of its processes."""

from __future__ import annotations

import re
from collections.abc import Callable

from msgspec.structs import replace

from budwood.protocol.events import FROM_OUTSIDE, AttemptEnded

_ECHO = re.compile(
    r"gloo|NCCL|Dist(Network|Backend|Store)Error|Connection (closed|reset)", re.IGNORECASE
)
"""What the others raise when one rank has gone."""
_DECISIVE = (
    "storage",
    "damaged checkpoint",
    "unreadable checkpoint",
    "unusable checkpoint",
    "misfit",
    "stateless",
)
"""The outcomes that explain whatever else happened to the other processes."""


def is_death(ended: AttemptEnded) -> bool:
    """Its process went, as opposed to its function having something to say."""
    return ended.sequence == FROM_OUTSIDE or ended.outcome == "lost"


def is_connection_error(ended: AttemptEnded) -> bool:
    """Whether the process ended because its connection to another rank failed."""
    return _ECHO.search(ended.reason or "") is not None


def _weight(rank: int, ended: AttemptEnded) -> int:
    if ended.outcome in _DECISIVE:
        return 6
    if ended.outcome in ("error", "lost"):
        return 1 if is_connection_error(ended) and not ended.by_network else 5
    if ended.outcome == "gave up":
        return 3 + (rank == 0)
    return -1 if rank else 2 if ended.outcome == "obeyed" else 0


def verdict(
    ends: list[tuple[int, AttemptEnded]],
    aborted: list[tuple[int, AttemptEnded]],
    name: Callable[[int], str],
) -> AttemptEnded:
    """`ends` came by themselves, in this order, and `aborted` were brought about."""
    if not ends or max(_weight(*end) for end in ends) < 0:
        stacks = (
            f"{name(rank).capitalize()}:\n{end.error}"
            for rank, end in sorted(aborted, key=lambda e: e[0])
            if end.error
        )
        return replace(
            (aborted or ends)[0][1],
            outcome="obeyed",
            report=None,
            error="\n\n".join(stacks) or None,
        )
    rank, cause = max(ends, key=lambda end: _weight(*end))
    if cause.outcome in ("error", "lost"):
        cause = replace(cause, reason=f"{name(rank)}: {cause.reason}")
    if rank == 0:
        return cause
    own = next((end.report for rank, end in ends if rank == 0), None)
    return replace(cause, report=own, checkpoint=None, returned_score=False)
