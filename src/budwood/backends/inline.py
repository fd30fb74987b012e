"""Running trials in the driver's own process, one at a time, where a debugger can reach them."""

from __future__ import annotations

import bdb
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from budwood.backends import logs
from budwood.backends.base import Backend, Deliver, Worker, WorkerNews
from budwood.backends.host import VISIBLE_GPUS
from budwood.backends.inline_output import TrialLog, copying_to
from budwood.backends.threads import ThreadPools, environment_preserved
from budwood.protocol.commands import Abort, Command, Launch, StepReply, ToAttempt
from budwood.protocol.events import AttemptStarted, Event
from budwood.protocol.records import ProcessRecord
from budwood.trial.job import Job
from budwood.trial.runner import run_attempt
from budwood.trial.session import Session
from budwood.trial.state import rng


class _DriverError(BaseException):
    """Carries an error of the driver's through the trial, whose stack it happens to be on."""


class InlineBackend(Backend):
    def __init__(self, job: Job, gpus: Sequence[str]) -> None:
        self._job, self._gpus = job, gpus
        self._worker = Worker(0, socket.gethostname(), os.getpid())
        self._borrowed: ExitStack | None = None
        self._pools = ThreadPools()
        self._inbox: list[ToAttempt] = []
        self._session: Session | None = None

    def wait_until_ready(self) -> None:
        pass

    def wake(self) -> None:
        pass

    def send(self, command: ToAttempt) -> None:
        if isinstance(command, StepReply):
            command.holds_until = 0  # Asking costs nothing here.
        if not isinstance(command, Abort):
            self._inbox.append(command)
        elif self._session is not None:
            self._session.told_to_end = True

    def wait(self, timeout: float, deliver: Deliver) -> None:
        launch = self._inbox.pop()
        assert isinstance(launch, Launch)
        if self._borrowed is None:
            self._borrowed = ExitStack()
            self._borrowed.enter_context(rng.preserved())
            self._borrowed.enter_context(environment_preserved(VISIBLE_GPUS))
            if self._job.close_worker:
                self._borrowed.callback(self._job.close_worker)
            deliver([WorkerNews(self._worker, started=True)])
        self._pools.resize(launch.resources.cpus)
        if launch.gpus:
            os.environ[VISIBLE_GPUS] = ",".join(self._gpus[index] for index in launch.gpus)
        member = ProcessRecord(self._worker.host, self._worker.pid)
        deliver([AttemptStarted(launch.trial, launch.attempt, 0, 0, (member,))])

        log = TrialLog(self._job.layout.log(launch.trial))
        link = _Link(deliver, self._inbox, log)
        self._session = Session(self._job, launch, link, self._worker.host)
        try:
            with copying_to(log):
                ended, _ = run_attempt(
                    self._session, (KeyboardInterrupt, bdb.BdbQuit, _DriverError)
                )
        except _DriverError as carrier:
            raise carrier.args[0] from None
        logs.limit_size(log.path)
        if ended.outcome == "error":
            logs.add_tail(ended, self._job.layout)
        deliver([ended])

    def close(self) -> list[WorkerNews]:
        borrowed, self._borrowed = self._borrowed, None
        if borrowed is None:
            return []
        borrowed.close()
        return [WorkerNews(self._worker, started=False)]


class _Link:
    def __init__(self, deliver: Deliver, inbox: list[ToAttempt], log: TrialLog) -> None:
        self._deliver, self._inbox, self._log = deliver, inbox, log

    def send(self, event: Event) -> None:
        self._log.muted = True
        try:
            self._deliver([event])
        except Exception as error:
            raise _DriverError(error) from None
        finally:
            self._log.muted = False

    def ask(self, event: Event) -> Command:
        self.send(event)
        return self._inbox.pop()
