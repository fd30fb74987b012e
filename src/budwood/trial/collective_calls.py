"""The calls by which the ranks of a group work together, in any framework."""

from __future__ import annotations

from typing import Any, TypeVar

from budwood.data.sources import Source
from budwood.errors import UnsupportedByParameterServer
from budwood.transport.communicator import Communicator
from budwood.trial import calls
from budwood.trial.session import Session
from budwood.trial.step_replay import StepReplay

T = TypeVar("T")


def shard(data: Any) -> Any:
    """This rank's part of the data: every `world_size`-th sample, starting at its rank.

    It is for a group of fixed size. The parts may differ in length by one.

    >>> shard([1, 2, 3])
    [1, 2, 3]
    """
    session, _, team = _stage("bw.shard")
    if session and session.launch.place and not session.launch.place.fixed:
        raise ValueError(
            "bw.shard is for a fixed number of workers, but this run has a range: "
            "give one number as workers=, or use bw.batches"
        )
    return Source(data).shard(slice(team.rank, None, team.size))


def barrier() -> None:
    """Wait until every rank has come here.

    >>> barrier()
    """
    _from_rank_0("bw.barrier", None)


def broadcast(value: T) -> T:
    """Rank 0's `value`, on every rank. It may be anything that can be pickled.

    >>> broadcast({"name": "first"})
    {'name': 'first'}
    """
    result: T = _from_rank_0("bw.broadcast", value)
    return result


def _stage(call: str) -> tuple[Session | None, StepReplay, Communicator]:
    session, course, team = calls.stage(call)
    if session is not None and session.dealer is not None:
        raise UnsupportedByParameterServer(f"{call} cannot work", "its workers come and go freely")
    return session, course, team


def _from_rank_0(call: str, value: Any) -> Any:
    session, course, team = _stage(call)

    def operation() -> Any:
        return team.gather(call, None if team.rank else value)[0]

    if session is not None and session.loop == "not yet":
        return session.above_the_loop(lambda: team.run(operation))
    return course.recorded(lambda: team.run(operation))
