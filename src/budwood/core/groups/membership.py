"""The rule by which the processes of a group, all waiting, go on together.

Every collective operation needs a message from every rank, so no process is ever more than one
operation ahead of another. Whoever is behind gets that operation's result from a peer, and all
redo the next one.
"""

from __future__ import annotations

from dataclasses import dataclass

from budwood.protocol.events import MembershipRequest


@dataclass(frozen=True)
class Formation:
    members: tuple[int, ...]
    operations: int
    source: int
    behind: tuple[int, ...]
    newcomers: tuple[int, ...]


def form(waiting: list[MembershipRequest], least: int, lost_one: bool) -> Formation | str:
    """The next group, or why there can be none. `waiting` is in order of rank, newcomers last."""
    veterans = [w for w in waiting if w.operations is not None]
    if len(veterans) < least:
        return f"fewer than {least} workers are left" if veterans else "no worker has the state"
    if lost_one and not all(w.elastic for w in veterans):
        return "a worker was lost outside the loop"
    source = max(veterans, key=lambda w: (w.operations, w.at_gap))
    newcomers = tuple(w.process_number for w in waiting if w.operations is None and source.at_gap)
    return Formation(
        (*(w.process_number for w in veterans), *newcomers),
        source.operations or 0,
        source.process_number,
        tuple(w.process_number for w in veterans if w.operations != source.operations),
        newcomers,
    )
