"""Making one end of an attempt out of the ends of its processes."""

from __future__ import annotations

import re
from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple

from msgspec.structs import replace

from budwood.protocol.events import FROM_OUTSIDE, AttemptEnded

_CONNECTION_ERROR = re.compile(
    r"gloo|NCCL|Dist(Network|Backend|Store)Error|Connection (closed|reset)", re.IGNORECASE
)
"""Matches what torch raises in the other ranks when one rank has gone.

Torch raises a plain `RuntimeError` for most of these, so only the message tells them apart.
"""
_DECISIVE_OUTCOMES = (
    "storage",
    "damaged checkpoint",
    "unreadable checkpoint",
    "unusable checkpoint",
    "misfit",
    "stateless",
)
"""The outcomes that explain whatever else happened to the other processes."""


class ProcessEnd(NamedTuple):
    """How one process of a group ended."""

    rank: int
    event: AttemptEnded


class _Significance(IntEnum):
    """How much the end of one process says about the whole attempt, from least to most."""

    FOLLOWER_ENDED = auto()
    LEADER_RETURNED = auto()
    CONNECTION_ERROR = auto()
    LEADER_OBEYED = auto()
    FOLLOWER_GAVE_UP = auto()
    LEADER_GAVE_UP = auto()
    FAILURE = auto()
    DECISIVE = auto()


def is_death(ended: AttemptEnded) -> bool:
    """Returns True if the process itself is gone, rather than its function having ended."""
    return ended.sequence == FROM_OUTSIDE or ended.outcome == "lost"


def is_connection_error(ended: AttemptEnded) -> bool:
    """Returns True if the process ended because its connection to another rank failed."""
    return _CONNECTION_ERROR.search(ended.reason or "") is not None


def end_of_attempt(
    ends: list[ProcessEnd], aborted: list[ProcessEnd], name_of: Callable[[int], str]
) -> AttemptEnded:
    """Returns the first of the most significant ends, with the leader's last report.

    Args:
        ends: The ends that came by themselves, in the order in which they came.
        aborted: The ends that the group brought about.
        name_of: Returns what the user calls the process of a rank.
    """
    if all(_significance(end) is _Significance.FOLLOWER_ENDED for end in ends):
        first = (aborted or ends)[0].event
        return replace(first, outcome="obeyed", report=None, error=_stacks(aborted, name_of))

    rank, cause = max(ends, key=_significance)
    if cause.outcome in ("error", "lost"):
        cause = replace(cause, reason=f"{name_of(rank)}: {cause.reason}")
    if rank == 0:
        return cause
    leaders_report = next((end.event.report for end in ends if end.rank == 0), None)
    return replace(cause, report=leaders_report, checkpoint=None, returned_score=False)


def _significance(end: ProcessEnd) -> _Significance:
    event = end.event
    is_leader = end.rank == 0
    if event.outcome in _DECISIVE_OUTCOMES:
        return _Significance.DECISIVE
    if event.outcome in ("error", "lost"):
        if is_connection_error(event) and not event.by_network:
            return _Significance.CONNECTION_ERROR
        return _Significance.FAILURE
    if event.outcome == "gave up":
        return _Significance.LEADER_GAVE_UP if is_leader else _Significance.FOLLOWER_GAVE_UP
    if not is_leader:
        return _Significance.FOLLOWER_ENDED
    if event.outcome == "obeyed":
        return _Significance.LEADER_OBEYED
    return _Significance.LEADER_RETURNED


def _stacks(aborted: list[ProcessEnd], name_of: Callable[[int], str]) -> str | None:
    """Returns where each process was when it was aborted, in order of rank."""
    stacks = [
        f"{name_of(end.rank).capitalize()}:\n{end.event.error}"
        for end in sorted(aborted, key=lambda end: end.rank)
        if end.event.error
    ]
    return "\n\n".join(stacks) or None
