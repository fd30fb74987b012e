"""Opening the three kinds of process that a trial has under a parameter server."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from budwood.protocol.commands import Launch
from budwood.strategies.parameter_server.coordinator.coordinator import Coordinator
from budwood.strategies.parameter_server.network import Network
from budwood.strategies.parameter_server.shard.server import ShardServer
from budwood.strategies.parameter_server.worker.worker_strategy import ParameterServerStrategy
from budwood.strategies.settings import ParameterServer
from budwood.transport.sockets import Sockets
from budwood.trial.driver_client import Link
from budwood.trial.function_process import FunctionProcess
from budwood.trial.job import Job
from budwood.trial.parts import AttemptParts
from budwood.trial.process import AttemptProcess


def open_process(job: Job, launch: Launch, link: Link, sockets: Sockets) -> AttemptProcess:
    assert isinstance(job.strategy, ParameterServer)
    build_parts = partial(AttemptParts, job, launch, link, sockets.host)
    return build_process(launch, job.strategy, Network(launch, sockets), build_parts)


def build_process(
    launch: Launch,
    settings: ParameterServer,
    network: Network,
    build_parts: Callable[[], AttemptParts],
) -> AttemptProcess:
    """The simulator gives its own network and parts."""
    place = launch.place
    assert place is not None
    if place.is_server and place.rank > 0:
        return ShardServer(launch, settings, network)
    parts = build_parts()
    if place.is_server:
        return Coordinator(parts, settings, network)
    return FunctionProcess(parts, ParameterServerStrategy(parts, settings, network))
