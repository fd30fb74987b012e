"""A worker process: it runs one trial after another, for as long as it is healthy."""

from __future__ import annotations

import atexit
import faulthandler
import os
import signal
import socket
import threading
from contextlib import suppress
from typing import Any

from budwood.backends import logs
from budwood.backends.host import VISIBLE_GPUS
from budwood.backends.local import processes
from budwood.backends.local.channel import TO_WORKER, Channel, Leaving, Ready
from budwood.backends.local.forking import flush_output
from budwood.backends.local.setup import Setup
from budwood.backends.local.torchrun import Torchrun
from budwood.backends.local.worker_output import WorkerOutput
from budwood.backends.threads import ThreadPools
from budwood.errors import TrialEnded
from budwood.protocol.commands import Command, Launch
from budwood.protocol.events import AttemptEnded, Event
from budwood.strategies.settings import ParameterServer
from budwood.transport.sockets import Sockets
from budwood.trial.job import Job
from budwood.trial.runner import run_attempt
from budwood.trial.session import Session
from budwood.trial.state.import_hooks import with_module

ABORT = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
"""Not SIGUSR1 where there is a choice: training frameworks take that for Slurm's warning."""
_HANDLED = (ABORT, signal.SIGTERM, signal.SIGINT)
_SECONDS_TO_EXIT = 5


class Worker:
    def __init__(
        self, job: Job, setup: Setup, channel: int, stacks: int, pools: ThreadPools
    ) -> None:
        self._job, self._setup, self._stacks = job, setup, stacks
        self._channel = Channel(socket.socket(fileno=channel), TO_WORKER)
        self._session: Session | None = None
        self._aborted = self._has_run = False
        self._pools, self._sending = pools, threading.Lock()
        self._pid, self._folder = os.getpid(), os.getcwd()
        self._sockets = Sockets(setup.host, setup.sockets, setup.tunnel)

    def send(self, event: Event) -> None:
        with self._sending:  # A thread that has written a checkpoint sends too.
            self._channel.send(event)

    def ask(self, event: Event) -> Command:
        self.send(event)
        reply: Command = self._channel.receive_one()
        return reply

    def serve(self) -> None:
        self._output = WorkerOutput(self._setup.log_level)
        with_module("multiprocessing.process", self._keep_sockets_together)
        with suppress(EOFError, ConnectionError, TrialEnded):
            self._handle_signals()
            self._channel.send(Ready(self._pid))
            while self._run(self._channel.receive_one()):
                pass
        self._session = None
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_TO_EXIT)
        if os.getpid() == self._pid:
            if self._has_run and self._job.close_worker:
                atexit.register(self._job.close_worker)
            atexit._run_exitfuncs()
        flush_output()

    def _keep_sockets_together(self, module: Any) -> None:
        """Data loaders pass tensors through socket files, which a kill would leave behind."""
        module.current_process()._config["tempdir"] = self._setup.sockets

    def _handle_signals(self) -> None:
        for number in _HANDLED:
            signal.signal(number, self._abort if number == ABORT else self._terminate)
        faulthandler.enable(self._stacks)
        faulthandler.register(ABORT, self._stacks, chain=True)
        os.register_at_fork(after_in_child=_default_signals)

    def _abort(self, number: int, frame: Any) -> None:
        self._aborted = True
        if self._session is not None:
            self._session.told_to_end = True
        raise TrialEnded

    def _terminate(self, number: int, frame: Any) -> None:
        """Batch systems signal every process of a job at once; a trial with state saves first."""
        if self._session is not None and self._session.resumable:
            self._session.leave_soon = True
        else:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    def _open(self, launch: Launch) -> Session:
        if launch.place is None:
            return Session(self._job, launch, self, self._setup.host)
        if isinstance(self._job.strategy, ParameterServer):
            from budwood.strategies.parameter_server import open_session

            return open_session(self._job, launch, self, self._sockets)
        from budwood.strategies.allreduce import MemberSession

        return MemberSession(self._job, launch, self, self._sockets)

    def _run(self, launch: Launch) -> bool:
        """Returns whether this process is fit for another trial."""
        log = self._job.layout.log(launch.trial, launch.process_number)
        threads = threading.active_count()
        session = self._session = self._open(launch)
        try:
            self._output.begin(log)
        except OSError as error:
            self._channel.send(
                AttemptEnded(*session.stamp(), "storage", f"cannot write a log: {error}")
            )
            return True
        self._pools.resize(launch.resources.cpus)
        os.chdir(self._folder)
        self._has_run = True
        if torchrun := launch.place and Torchrun(launch, launch.place, self._setup.sockets):
            torchrun.set_up()
        ended, raised = run_attempt(session)
        self._session = None
        if self._aborted or os.getpid() != self._pid:
            return False  # The signal may have cut a message short, so the agent speaks for us.
        self._output.end(log)
        if ended.outcome == "error":
            logs.add_tail(ended, self._job.layout)
        fit = self._setup.reuse and not (session.leave_soon or (torchrun and torchrun.was_used))
        fit = fit and not _in_doubt(ended, raised, threads, bool(os.environ.get(VISIBLE_GPUS)))
        if not fit:
            self._channel.send(Leaving())
        self._channel.send(ended)
        return fit


def _in_doubt(
    ended: AttemptEnded, error: BaseException | None, threads: int, has_gpu: bool
) -> bool:
    """Could something of this trial linger, and harm the next?"""
    if error is not None and (has_gpu or not isinstance(error, Exception)):
        return True
    if isinstance(error, MemoryError | RecursionError) or ended.outcome == "unreadable checkpoint":
        return True
    if ended.outcome == "returned" and not has_gpu:
        return False  # What it left running, such as a pool of helpers, it left on purpose.
    left_threads = ended.outcome == "error" and threading.active_count() > threads
    return left_threads or bool(processes.children())


def _default_signals() -> None:
    faulthandler.unregister(ABORT)
    with suppress(ValueError):
        for number in _HANDLED:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
