"""The calls by which the ranks of a group work together, in any framework."""

from __future__ import annotations

from typing import Any, TypeVar

from budwood.data.sources import Source
from budwood.trial import calls

T = TypeVar("T")


def shard(data: Any) -> Any:
    """Return this worker's part of `data`: every `world_size`-th sample, starting at its rank.

    This works only in a group with a fixed number of workers. The parts may differ in length by one
    sample.

    >>> import budwood as bw
    >>> bw.shard([1, 2, 3])
    [1, 2, 3]
    """
    session = calls.running_session("bw.shard")
    if session is None:
        return Source(data).shard(slice(0, None, 1))
    place = session.launch.place
    if place is not None and not place.fixed:
        raise ValueError(
            "bw.shard is for a fixed number of workers, but this run has a range: "
            "give one number as workers=, or use bw.batches"
        )
    communicator = session.strategy.communicator
    return Source(data).shard(slice(communicator.rank, None, communicator.size))


def barrier() -> None:
    """Wait until every worker of the group has reached this call.

    >>> import budwood as bw
    >>> bw.barrier()
    """
    _from_rank_0("bw.barrier", None)


def broadcast(value: T) -> T:
    """Return rank 0's `value` in every worker. The value may be anything that can be pickled.

    >>> import budwood as bw
    >>> bw.broadcast({"name": "first"})
    {'name': 'first'}
    """
    result: T = _from_rank_0("bw.broadcast", value)
    return result


def _from_rank_0(call: str, value: Any) -> Any:
    session = calls.running_session(call)
    if session is None:
        return value
    return session.strategy.broadcast(call, value)
