"""Turning a `Launch` into the process that its strategy asks for."""

from __future__ import annotations

from importlib import import_module

from budwood.protocol.commands import Launch
from budwood.strategies.single_process import SingleProcess
from budwood.transport.sockets import Sockets
from budwood.trial.driver_client import Link
from budwood.trial.function_process import FunctionProcess
from budwood.trial.inherit.origins import with_warm_start
from budwood.trial.job import Job
from budwood.trial.parts import AttemptParts
from budwood.trial.process import AttemptProcess


def open_single_process(job: Job, launch: Launch, link: Link, host: str) -> FunctionProcess:
    parts = AttemptParts(job, with_warm_start(launch), link, host)
    return FunctionProcess(parts, SingleProcess(parts))


def open_process(job: Job, launch: Launch, link: Link, sockets: Sockets) -> AttemptProcess:
    """A process of a group is opened by the module that the strategy's settings name."""
    if launch.place is None:
        return open_single_process(job, launch, link, sockets.host)
    module = import_module(job.strategy.implementation)
    process: AttemptProcess = module.open_process(job, with_warm_start(launch), link, sockets)
    return process
