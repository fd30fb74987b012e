"""A worker process: it runs one attempt after another, for as long as it is healthy."""

from __future__ import annotations

import atexit
import faulthandler
import os
import signal
import socket
import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from budwood.backends import logs
from budwood.backends.isolation.worker_isolation import WorkerIsolation
from budwood.backends.local import gpu_advice
from budwood.backends.local.channel import TO_WORKER, Channel, ChannelLink, Leaving, Ready
from budwood.backends.local.forking import flush_output
from budwood.backends.local.setup import Setup
from budwood.backends.local.torchrun import Torchrun
from budwood.backends.local.worker_output import WorkerOutput
from budwood.backends.threads import ThreadPools
from budwood.errors import TrialEnded
from budwood.protocol.commands import Launch
from budwood.protocol.events import UNORDERED, AttemptEnded, Outcome, WarningIssued
from budwood.strategies.launch import open_process
from budwood.system import gpus, launchers, processes
from budwood.system.signals import abort_signal
from budwood.transport.sockets import Sockets
from budwood.trial.job import Job
from budwood.trial.process import AttemptProcess, AttemptResult
from budwood.trial.state.import_hooks import with_module

if TYPE_CHECKING:
    from budwood.backends.isolation.script_effects import ScriptEffects
    from budwood.backends.isolation.user_memory import UserMemory

ABORT = abort_signal()
"""The signal that ends an attempt."""
_SECONDS_TO_EXIT = 5
"""The user's exit functions may take this long."""


class WorkerLoop:
    """The main loop of a worker process, with its signals, its log files and its exit."""

    def __init__(
        self,
        job: Job,
        effects: ScriptEffects | None,
        memory: UserMemory | None,
        setup: Setup,
        channel: int,
        stacks: int,
        pools: ThreadPools,
    ) -> None:
        """`channel` is a socket to the agent, and `stacks` is a file for the stacks of a crash."""
        self._job = job
        self._setup = setup
        for name in launchers.rank_variables():
            del os.environ[name]
        self._channel = Channel(socket.socket(fileno=channel), TO_WORKER)
        self._stacks = stacks
        self._pools = pools
        self._link = ChannelLink(self._channel)
        self._sockets = Sockets(setup.host, setup.sockets, setup.tunnel)
        self._output = WorkerOutput(setup.log_level)
        self._pid = os.getpid()
        self._isolation = WorkerIsolation(setup, job.layout, effects, memory, self._link.send)
        self._attempt: AttemptProcess | None = None
        self._was_aborted = False
        self._has_run_an_attempt = False

    def serve(self) -> None:
        with_module("multiprocessing.process", self._keep_sockets_together)
        with suppress(EOFError, ConnectionError, TrialEnded):
            self._handle_signals()
            self._channel.send(Ready(self._pid))
            while self._run(self._link.next_command()):
                pass
        self._attempt = None
        self._run_exit_functions()

    def _run(self, launch: Launch) -> bool:
        """Run one attempt. Returns whether this process is fit for another."""
        if len(launch.gpus) > 1 and any(map(gpus.is_slice, gpus.shown())):
            self._refuse(launch, gpu_advice.SEVERAL_SLICES, "error")
            return True
        threads_before = threading.active_count()
        attempt = open_process(self._job, launch, self._link, self._sockets)
        self._attempt = attempt
        log = self._job.layout.log(launch.trial, launch.process_number)
        try:
            self._output.begin(log)
        except OSError as error:
            self._refuse(launch, f"cannot write a log: {error}")
            return True
        try:
            self._isolation.begin(launch)
        except OSError as error:
            self._refuse(launch, f"cannot enter the working directory: {error}")
            return True
        torchrun = self._prepare_for(launch)
        result = attempt.run()
        self._attempt = None
        if self._was_aborted or os.getpid() != self._pid:
            return False  # The signal may have cut a message short, so the agent reports the end.

        # A trial that has failed may have taken a GPU by setting the variable itself.
        has_gpu = bool(launch.gpus or (result.error is not None and gpus.shown()))
        is_clean = self._isolation.end()
        self._output.end(log)
        if result.event.outcome == "error":
            logs.add_tail(result.event, self._job.layout)
            if not launch.resources.gpus:
                gpu_advice.add_cure(result.event)
        is_fit = (
            self._setup.reuse
            and is_clean
            and not attempt.exit_state.got_sigterm
            and not (torchrun is not None and torchrun.was_used)
            and not _may_harm_the_next(result, threads_before, has_gpu)
        )
        if not is_fit:
            self._channel.send(Leaving())
        self._channel.send(result.event)
        return is_fit

    def _refuse(self, launch: Launch, reason: str, outcome: Outcome = "storage") -> None:
        """End an attempt that cannot begin."""
        sender = launch.trial, launch.attempt, launch.process_number
        self._link.send(AttemptEnded(*sender, 1, outcome, reason))

    def _prepare_for(self, launch: Launch) -> Torchrun | None:
        """Size the thread pools for the attempt. A rank gets torchrun's variables."""
        is_resized = self._pools.resize(launch.resources.cpus)
        torchrun = None
        if launch.place is not None:
            torchrun = Torchrun(launch, launch.place, self._setup.sockets)
            torchrun.set_up()
        if is_resized or torchrun is not None or not self._has_run_an_attempt:
            self._isolation.accept_switches()
        is_server = launch.place is not None and launch.place.is_server
        if self._setup.has_gpus and not (launch.resources.gpus or is_server):
            with_module("torch.version", partial(self._warn_of_hidden_gpus, launch))
        self._has_run_an_attempt = True
        return torchrun

    def _warn_of_hidden_gpus(self, launch: Launch, torch_version: Any) -> None:
        """Code that takes a GPU only if it finds one would train on the CPU with no error."""
        is_the_worker = os.getpid() == self._pid
        if is_the_worker and gpu_advice.is_built_for_gpus(torch_version):
            sender = launch.trial, launch.attempt, launch.process_number
            self._link.send(WarningIssued(*sender, UNORDERED, gpu_advice.TORCH_WITHOUT_GPU))

    def _run_exit_functions(self) -> None:
        """A forked process ends by `os._exit`, which would skip them."""
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_TO_EXIT)
        if os.getpid() == self._pid:
            if self._has_run_an_attempt and self._job.close_worker:
                atexit.register(self._job.close_worker)
            atexit._run_exitfuncs()
            processes.kill_descendants_before_exit()
        flush_output()

    def _keep_sockets_together(self, multiprocessing_process: Any) -> None:
        """Data loaders pass tensors through socket files, which a kill would leave behind."""
        multiprocessing_process.current_process()._config["tempdir"] = self._setup.sockets

    def _handle_signals(self) -> None:
        signal.signal(ABORT, self._abort)
        signal.signal(signal.SIGTERM, self._terminate)
        signal.signal(signal.SIGINT, self._terminate)
        faulthandler.enable(self._stacks)
        faulthandler.register(ABORT, self._stacks, chain=True)
        os.register_at_fork(after_in_child=_restore_default_signals)

    def _abort(self, number: int, frame: Any) -> None:
        self._was_aborted = True
        if self._attempt is not None:
            self._attempt.exit_state.note_order_to_end()
        raise TrialEnded

    def _terminate(self, number: int, frame: Any) -> None:
        """Batch systems signal every process of a job at once. A trial with state saves first."""
        if self._attempt is not None and self._attempt.outlives_sigterm:
            self._attempt.exit_state.note_sigterm()
        else:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


def _may_harm_the_next(result: AttemptResult, threads_before: int, has_gpu: bool) -> bool:
    """Whether something of this attempt could linger in the process, and harm the next attempt."""
    error = result.error
    outcome = result.event.outcome
    if error is not None and (has_gpu or not isinstance(error, Exception)):
        return True
    if isinstance(error, (MemoryError, RecursionError)) or outcome == "unreadable checkpoint":
        return True
    if outcome == "returned" and not has_gpu:
        return False  # What it left running, such as a pool of helpers, it left on purpose.
    has_left_threads = outcome == "error" and threading.active_count() > threads_before
    return has_left_threads or bool(processes.children())


def _restore_default_signals() -> None:
    """A process that the function forks must not inherit the worker's handlers."""
    faulthandler.unregister(ABORT)
    with suppress(ValueError):  # Only a process's main thread may set a handler.
        signal.signal(ABORT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
