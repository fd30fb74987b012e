"""Training with parameter servers: the processes of such a trial, seen from inside."""

from __future__ import annotations

from budwood.protocol.commands import Launch
from budwood.strategies.parameter_server.coordinator.coordinator import SequencerSession
from budwood.strategies.parameter_server.shard.server import ShardSession
from budwood.strategies.parameter_server.worker.worker_strategy import WorkerSession
from budwood.transport.sockets import Sockets
from budwood.trial.job import Job, Link
from budwood.trial.session import Session


def open_session(job: Job, launch: Launch, link: Link, sockets: Sockets) -> Session:
    place = launch.place
    assert place is not None
    kind = (
        WorkerSession if not place.is_server else ShardSession if place.rank else SequencerSession
    )
    return kind(job, launch, link, sockets)
