"""What the sequencer, the other servers and the workers have in common."""

from __future__ import annotations

from budwood.core.commands import Launch
from budwood.parallel.strategy import ParameterServer
from budwood.trial.job import Job, Link
from budwood.trial.session import Session


class ProcessSession(Session):
    def __init__(self, job: Job, launch: Launch, link: Link, host: str, folder: str) -> None:
        super().__init__(job, launch, link, host)
        assert isinstance(job.strategy, ParameterServer)
        self.strategy = job.strategy
        self.addresses = [
            f"{folder}/{launch.trial}-{launch.attempt}-{n}" for n in range(job.strategy.servers)
        ]
        self._set_up()

    def _set_up(self) -> None:
        raise NotImplementedError
