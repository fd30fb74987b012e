"""The fork server: a process that holds the imports and the job, forks workers and reaps them.

The fork server is a fork of the driver where that is safe, and a new interpreter otherwise. If
loading the job leaves the fork server unsafe to fork in turn, then each worker is a new
interpreter that loads the job itself. That is always so on macOS.
"""

from __future__ import annotations

import atexit
import importlib
import json
import mmap
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from msgspec.structs import asdict

from budwood import garbage
from budwood.backends.isolation.user_memory import UserMemory
from budwood.backends.local import forking
from budwood.backends.local.channel import TO_FORK_SERVER, Channel, JobLoaded, WorkerExited
from budwood.backends.local.job_pickling import pack, unpack
from budwood.backends.local.setup import Setup
from budwood.backends.local.worker import WorkerLoop
from budwood.backends.threads import ThreadPools, thread_count_variables
from budwood.layout import Layout
from budwood.system import forks, gpus, processes
from budwood.system.disk import anonymous_file
from budwood.trial.found import finder
from budwood.trial.job import Job

if TYPE_CHECKING:
    from budwood.backends.isolation.script_effects import ScriptEffects

_BOOT_SCRIPT = (
    "import json, sys; setup = json.loads(sys.argv[1]); sys.path[:] = setup['sys_path']; "
    "from budwood.backends.local.forkserver import {main}; {main}(setup, *map(int, sys.argv[2:]))"
)


class WorkerDescriptors(NamedTuple):
    """The open files that the agent gives to a new worker."""

    channel: int
    lifeline: int
    """The reading end of a pipe. The worker is killed when the agent's end closes."""
    stack_dump: int
    """The file to which faulthandler writes if the worker crashes or is aborted."""


def write_job_file(job: Job) -> IO[bytes]:
    """Returns an anonymous file that holds the pickled job, for a new interpreter to load."""
    file = anonymous_file()
    pack(job, file, is_local=True)
    return file


def _read_job_file(descriptor: int, setup: Setup) -> tuple[Job, ScriptEffects]:
    """Load the job in a new interpreter, and make that as like a fork of the driver as can be."""
    variables = dict(os.environ)
    # Several processes may share the descriptor, and a memory map leaves its offset alone.
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
        job, effects = unpack(data)
    if setup.is_local:  # An import may have set a variable that the driver went on to change.
        os.environ.update(variables)
    effects.apply()
    return replace(job, layout=Layout(Path(setup.root))), effects


def command_line(
    main: Literal["fork_server_main", "worker_main"], setup: Setup, descriptors: Sequence[int]
) -> list[str]:
    """Returns the command that calls a main function of this module in a new interpreter."""
    script = _BOOT_SCRIPT.format(main=main)
    flags = ["-O"] * sys.flags.optimize
    return [sys.executable, *flags, "-c", script, json.dumps(asdict(setup)), *map(str, descriptors)]


def _set_up_interpreter(setup_fields: dict[str, Any], descriptors: Sequence[int]) -> Setup:
    setup = Setup(**setup_fields)
    sys.argv[:] = setup.argv
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return setup


def fork_server_main(setup_fields: dict[str, Any], job_file: int, channel: int) -> NoReturn:
    """Run a fork server in a new interpreter."""
    setup = _set_up_interpreter(setup_fields, [job_file, channel])
    forking.run_and_exit(lambda: ForkServer(setup, channel).serve(job_file))


def worker_main(
    setup_fields: dict[str, Any], job_file: int, channel: int, lifeline: int, stack_dump: int
) -> NoReturn:
    """Run a worker in a new interpreter."""
    setup = _set_up_interpreter(setup_fields, [job_file, channel, lifeline, stack_dump])

    def serve() -> None:
        processes.die_with(lifeline)
        job, effects = _read_job_file(job_file, setup)
        memory = UserMemory(job) if setup.reuse else None
        WorkerLoop(job, effects, memory, setup, channel, stack_dump, ThreadPools()).serve()

    forking.run_and_exit(serve)


class ForkServer:
    """Forks a worker for each request of the agent, and tells the agent when a worker exits."""

    _job: Job
    _effects: ScriptEffects | None = None
    """What the script has done in the driver. A fork of the driver has that already."""
    _memory: UserMemory | None
    """It is noted here once, and each worker that will be reused inherits the notes."""
    _wakeup_reader: int
    """The reading end of a pipe to which each signal writes a byte, which ends a poll."""
    _wakeup_writer: int

    def __init__(self, setup: Setup, channel: int) -> None:
        self._setup = setup
        self._channel = Channel(socket.socket(fileno=channel), TO_FORK_SERVER)
        self._worker_ids_by_pid: dict[int, int] = {}
        self._thread_pools = ThreadPools()
        self._job_file: IO[bytes] | None = None
        """The pickled job, which is kept only if the workers must be new interpreters."""
        self._children_of_job: set[int] = set()
        """The processes that loading the job has started. They are there for all the workers."""

    def serve(self, job: Job | int) -> None:
        """Serve until the agent goes. `job` is the job, or the descriptor of the job's file."""
        self._detach_from_driver()
        try:
            # Imports can take minutes, during which nothing reads the channel to see it close.
            with processes.dying_with_parent():
                if self._is_agent_gone():  # The agent may have died before this block began.
                    return
                with garbage.few_collections():
                    self._load(job)
        except BaseException:
            with suppress(ConnectionError):
                self._channel.send(JobLoaded(error=traceback.format_exc()))
            return
        os.mkdir(self._setup.sockets, 0o700)
        try:
            self._serve_requests()
        finally:
            shutil.rmtree(self._setup.sockets, ignore_errors=True)
            if self._setup.has_trial_directories:
                from budwood.backends.isolation.trial_directory import unlink_neighbours

                unlink_neighbours(self._job.layout)

    def _detach_from_driver(self) -> None:
        """Shed the driver's terminal and signal handlers. The driver decides when this ends."""
        with suppress(PermissionError):  # A new interpreter has a session of its own already.
            os.setsid()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        processes.ignore_signals(signal.SIGTERM, signal.SIGINT)
        processes.adopt_orphans()
        null_device = os.open(os.devnull, os.O_RDWR)
        os.dup2(null_device, 0)
        os.dup2(null_device, 1)
        os.close(null_device)

    def _is_agent_gone(self) -> bool:
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLHUP)
        return bool(poller.poll(0))

    def _load(self, job: Job | int) -> None:
        """Load the job and the heavy imports, and find out whether workers can be forked."""
        os.environ.update(thread_count_variables(1))
        if isinstance(job, int):
            self._job, self._effects = _read_job_file(job, self._setup)
        else:
            self._job = job
        if forks.FORKS_CAN_RUN_ON:  # No other worker would inherit the modules.
            for name in self._setup.preload:
                with suppress(ImportError):
                    importlib.import_module(name)
        finder.import_if_needed(self._job)
        if self._effects is not None:
            self._effects.apply()
        self._memory = UserMemory(self._job) if self._setup.reuse else None
        self._thread_pools.resize(1)
        if forking.make_safe(own_socket=self._channel.socket.fileno()):
            if isinstance(job, int):
                os.close(job)
        elif isinstance(job, int):
            self._job_file = os.fdopen(job, "rb")
        else:
            self._job_file = write_job_file(job)
        self._children_of_job = processes.children()
        garbage.freeze()  # A collection in a worker would otherwise copy every page that it shares.

    def _serve_requests(self) -> None:
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        os.set_blocking(self._wakeup_writer, False)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Only a handled signal writes to the pipe.
        poller = select.poll()
        poller.register(self._wakeup_reader, select.POLLIN)
        poller.register(self._channel.socket, select.POLLIN)
        try:
            self._channel.send(JobLoaded())
            while True:
                for descriptor, _ in poller.poll():
                    if descriptor == self._wakeup_reader:
                        self._reap_workers()
                    else:
                        self._start_worker()
        except (EOFError, ConnectionError):
            pass  # The agent has finished, or has died.
        finally:
            for pid in self._worker_ids_by_pid:
                processes.kill_with_descendants(pid)
                processes.signal_group(pid, signal.SIGKILL)
            self._worker_ids_by_pid.clear()
            self._kill_orphans()

    def _start_worker(self) -> None:
        request, received = self._channel.receive_with_descriptors(len(WorkerDescriptors._fields))
        descriptors = WorkerDescriptors(*received)
        pid = forking.fork()
        if pid == 0:
            forking.run_and_exit(lambda: self._become_worker(request.visible_gpus, descriptors))
        self._worker_ids_by_pid[pid] = request.worker_id
        for descriptor in descriptors:
            os.close(descriptor)

    def _become_worker(self, visible_gpus: list[str], descriptors: WorkerDescriptors) -> None:
        """Turn a child that has just been forked into a worker, and serve as that worker."""
        os.setsid()
        processes.adopt_orphans()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        self._channel.socket.close()
        os.close(self._wakeup_reader)
        os.close(self._wakeup_writer)
        gpus.show_only(visible_gpus)
        if self._job_file is not None:
            self._exec_worker(self._job_file.fileno(), descriptors)
        processes.die_with(descriptors.lifeline)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        atexit._clear()  # The inherited exit functions are the driver's to run.
        forks.unshare_read_positions()
        worker = WorkerLoop(
            self._job,
            self._effects,
            self._memory,
            self._setup,
            descriptors.channel,
            descriptors.stack_dump,
            self._thread_pools,
        )
        worker.serve()

    def _exec_worker(self, job_file: int, descriptors: WorkerDescriptors) -> NoReturn:
        """Replace this process with a new interpreter that runs a worker."""
        for descriptor in (job_file, *descriptors):
            os.set_inheritable(descriptor, True)
        arguments = [job_file, *descriptors]
        os.execv(sys.executable, command_line("worker_main", self._setup, arguments))

    def _reap_workers(self) -> None:
        """Report each worker that has exited, after killing the processes that it left behind."""
        os.read(self._wakeup_reader, 4096)
        while self._worker_ids_by_pid:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if (worker_id := self._worker_ids_by_pid.pop(pid, None)) is not None:
                processes.signal_group(pid, signal.SIGKILL)
                self._kill_orphans(spared=self._children_of_job)
                self._channel.send(WorkerExited(worker_id, os.waitstatus_to_exitcode(status)))

    def _kill_orphans(self, spared: Set[int] = frozenset()) -> None:
        """Kill every child of this process that is neither a living worker nor in `spared`.

        This process adopts the children of a dead worker. It adopts their children in turn when
        they die, so the search is repeated until it finds nothing.
        """
        while orphans := processes.children() - self._worker_ids_by_pid.keys() - spared:
            for pid in orphans:
                processes.send_signal(pid, signal.SIGKILL)
            for pid in orphans:
                with suppress(ChildProcessError):
                    os.waitpid(pid, 0)
