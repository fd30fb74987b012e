"""Training with parameter servers: the processes of such a trial, seen from inside."""

from __future__ import annotations

from budwood.core.commands import Launch
from budwood.parallel.sockets import Sockets
from budwood.servers.sequencer import SequencerSession
from budwood.servers.shard_server import ShardSession
from budwood.servers.worker import WorkerSession
from budwood.trial.job import Job, Link
from budwood.trial.session import Session


def open_session(job: Job, launch: Launch, link: Link, sockets: Sockets) -> Session:
    place = launch.place
    assert place is not None
    kind = (
        WorkerSession if not place.is_server else ShardSession if place.rank else SequencerSession
    )
    return kind(job, launch, link, sockets)
