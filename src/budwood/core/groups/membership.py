"""The rule by which the processes of an all-reduce group, once they all wait, go on together.

Every collective operation needs a message from every rank, so no process is ever more than one
operation ahead of another. A process that is behind gets that operation's result from a peer, and
all processes redo the next operation.

A *veteran* is a process that has the state. A *newcomer* has yet to get the state from a peer.
"""

from __future__ import annotations

from typing import NamedTuple

from budwood.protocol.events import MembershipRequest


class NextMembership(NamedTuple):
    """Who goes on, and who helps whom. The command `Membership` explains the fields."""

    members: tuple[int, ...]
    operations: int
    source: int
    behind: tuple[int, ...]
    newcomers: tuple[int, ...]


def why_none_can_form(
    requests: list[MembershipRequest], least_workers: int, has_lost_a_rank: bool
) -> str | None:
    """Returns why the waiting processes cannot go on together, or None if they can."""
    veterans = _veterans(requests)
    if not veterans:
        return "no worker has the state"
    if len(veterans) < least_workers:
        return f"fewer than {least_workers} workers are left"
    if has_lost_a_rank and not all(veteran.elastic for veteran in veterans):
        return "a worker was lost outside the loop"
    return None


def next_membership(requests: list[MembershipRequest]) -> NextMembership:
    """The requests must be in order of rank, with those of newcomers last."""
    veterans = _veterans(requests)
    source = max(veterans, key=lambda veteran: (veteran.operations, veteran.at_gap))
    behind = [veteran for veteran in veterans if veteran.operations != source.operations]
    newcomers = []
    if source.at_gap:  # Only between two batches can the state be handed to a newcomer.
        newcomers = [request for request in requests if request.operations is None]
    return NextMembership(
        members=_process_numbers(veterans + newcomers),
        operations=source.operations or 0,
        source=source.process_number,
        behind=_process_numbers(behind),
        newcomers=_process_numbers(newcomers),
    )


def _veterans(requests: list[MembershipRequest]) -> list[MembershipRequest]:
    return [request for request in requests if request.operations is not None]


def _process_numbers(requests: list[MembershipRequest]) -> tuple[int, ...]:
    return tuple(request.process_number for request in requests)
