"""Running trials in the driver's own process, one at a time, where a debugger can reach them."""

from __future__ import annotations

import bdb
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from budwood.backends import logs
from budwood.backends.base import Backend, Deliver, Notice, Worker, WorkerNews
from budwood.backends.inline_output import TrialLog, copying_to
from budwood.backends.isolation.switches import library_switches_preserved
from budwood.backends.isolation.user_memory import UserMemory
from budwood.backends.threads import ThreadPools, environment_preserved
from budwood.protocol.commands import Abort, Command, Launch, Recall, ToAttempt
from budwood.protocol.events import AttemptEnded, AttemptStarted, Event
from budwood.protocol.records import ProcessRecord
from budwood.strategies.launch import open_single_process
from budwood.system import gpus
from budwood.trial.function_process import FunctionProcess
from budwood.trial.job import Job
from budwood.trial.state import rng


class _DriverError(BaseException):
    """Carries an error of the driver's through the trial, whose stack it happens to be on."""


_NOT_THE_TRIALS = (KeyboardInterrupt, bdb.BdbQuit, _DriverError)
"""These exceptions end the run, and not only the attempt."""


class InlineBackend(Backend):
    """Runs each attempt inside `wait`. The attempt's events call the driver directly."""

    def __init__(self, job: Job, gpu_names: Sequence[str]) -> None:
        self._job = job
        self._gpu_names = gpu_names
        self._worker = Worker(0, socket.gethostname(), os.getpid())
        self._memory = UserMemory(job)
        self._pools = ThreadPools()
        self._inbox: list[ToAttempt] = []
        self._attempt: FunctionProcess | None = None
        self._undo_changes: ExitStack | None = None
        """Gives the user's process back as it was found. It is None until the first attempt."""

    def wait_until_ready(self) -> None:
        pass

    def wake(self) -> None:
        pass

    def send(self, command: ToAttempt) -> None:
        if isinstance(command, Recall):
            return  # An inline attempt always asks.
        if not isinstance(command, Abort):
            self._inbox.append(command)
        elif self._attempt is not None:
            self._attempt.exit_state.note_order_to_end()

    def wait(self, timeout: float, deliver: Deliver) -> None:
        launch = self._inbox.pop()
        assert isinstance(launch, Launch)
        if self._undo_changes is None:
            self._become_a_worker()
            deliver([WorkerNews(self._worker, started=True)])
        self._pools.resize(launch.resources.cpus)
        if launch.gpus:
            gpus.show_only([self._gpu_names[index] for index in launch.gpus])
        process = ProcessRecord(self._worker.host, self._worker.pid)
        deliver([AttemptStarted(launch.trial, launch.attempt, 0, 0, (process,))])
        deliver([self._run(launch, deliver)])

    def close(self) -> list[WorkerNews]:
        undo_changes = self._undo_changes
        if undo_changes is None:
            return []
        self._undo_changes = None
        undo_changes.close()
        return [WorkerNews(self._worker, started=False)]

    def _become_a_worker(self) -> None:
        self._undo_changes = ExitStack()
        self._undo_changes.enter_context(rng.preserved())
        self._undo_changes.enter_context(environment_preserved(*gpus.VARIABLES))
        if self._job.close_worker:
            self._undo_changes.callback(self._job.close_worker)

    def _run(self, launch: Launch, deliver: Deliver) -> AttemptEnded:
        log = TrialLog(self._job.layout.log(launch.trial))
        link = _DirectLink(deliver, self._inbox, log)
        self._attempt = open_single_process(self._job, launch, link, self._worker.host)
        warnings: list[str] = []
        try:
            with copying_to(log), library_switches_preserved(self._memory, warnings.append):
                ended = self._attempt.run(passes=_NOT_THE_TRIALS).event
        except _DriverError as carrier:
            raise carrier.args[0] from None
        for warning in warnings:
            deliver([Notice(warning)])
        logs.limit_size(log.path)
        if ended.outcome == "error":
            logs.add_tail(ended, self._job.layout)
        return ended


class _DirectLink:
    """The `Link` of an inline attempt. The driver's reply is in the inbox once `send` returns."""

    def __init__(self, deliver: Deliver, inbox: list[ToAttempt], log: TrialLog) -> None:
        self._deliver = deliver
        self._inbox = inbox
        self._log = log

    def send(self, event: Event) -> None:
        self._log.muted = True  # What the driver prints does not belong in the trial's log.
        try:
            self._deliver([event])
        except Exception as error:
            raise _DriverError(error) from None
        finally:
            self._log.muted = False

    def ask(self, event: Event) -> Command:
        self.send(event)
        return self._inbox.pop()

    def take_recall(self) -> bool:
        """The driver runs only when it is called, so the attempt asks whenever it can."""
        return True
