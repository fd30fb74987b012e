"""The template process: it holds the imports and the job, forks workers, and buries them.

It is a fork of the driver where that is safe, and a new interpreter otherwise. If loading the job
leaves it unsafe to fork in turn, each worker is a new interpreter that loads the job itself.
"""

from __future__ import annotations

import atexit
import gc
import importlib
import json
import mmap
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, NoReturn

from budwood.backends.host import VISIBLE_GPUS
from budwood.backends.local import forking, processes
from budwood.backends.local.channel import TO_WORKER, Channel, Exited, Loaded
from budwood.backends.local.job_pickling import pack
from budwood.backends.local.setup import Setup
from budwood.backends.local.worker import Worker
from budwood.backends.threads import VARIABLES, ThreadPools
from budwood.files import anonymous_file
from budwood.layout import Layout
from budwood.trial.job import Job

REQUEST_BYTES = 2048
"""A request for a worker: padded JSON with its id and GPUs, and three descriptors."""

_BOOT = (
    "import json, sys; setup = json.loads(sys.argv[1]); sys.path[:] = setup['sys_path']; "
    "from budwood.backends.local.forkserver import boot; boot(setup, *map(int, sys.argv[2:]))"
)


def command(setup: Setup, *descriptors: int) -> list[str]:
    """Starts a template with a job's file and a socket; or a worker, with a file for stacks too."""
    return [sys.executable, "-c", _BOOT, json.dumps(asdict(setup)), *map(str, descriptors)]


def packed(job: Job) -> IO[bytes]:
    file = anonymous_file()
    pack(job, file)
    return file


def _unpack(descriptor: int, setup: Setup) -> Job:
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
        job: Job = pickle.load(data)
    return replace(job, layout=Layout(Path(setup.root)))


def run_and_exit(main: Callable[[], None]) -> NoReturn:
    """A forked process must never return into the code of its parent."""
    code = 1
    try:
        main()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def boot(fields: dict[str, object], payload: int, channel: int, stacks: int | None = None) -> None:
    setup = Setup(**fields)  # type: ignore[arg-type]
    sys.argv[:] = setup.argv
    for descriptor in (payload, channel, stacks or channel):
        os.set_inheritable(descriptor, False)
    if stacks is None:
        run_and_exit(lambda: ForkServer(setup, channel).serve(None, payload))
    run_and_exit(
        lambda: Worker(_unpack(payload, setup), setup, channel, stacks, ThreadPools()).serve()
    )


class ForkServer:
    def __init__(self, setup: Setup, control: int) -> None:
        self._setup = setup
        self._control = Channel(socket.socket(fileno=control), TO_WORKER)
        self._workers: dict[int, int] = {}
        """Ids by pid."""

    def serve(self, job: Job | None, payload: int | None = None) -> None:
        self._detach()
        try:
            with processes.dying_with_parent():  # Imports can take minutes, and hear nothing.
                if self._is_agent_gone():  # The agent may have died before this block began.
                    return
                self._load(job, payload)
        except BaseException:
            with suppress(ConnectionError):
                self._control.send(Loaded(traceback.format_exc()))
            return
        os.mkdir(self._setup.sockets, 0o700)
        try:
            self._serve()
        finally:
            shutil.rmtree(self._setup.sockets, ignore_errors=True)

    def _is_agent_gone(self) -> bool:
        poller = select.poll()
        poller.register(self._control.socket, select.POLLHUP)
        return bool(poller.poll(0))

    def _serve(self) -> None:
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        poller = select.poll()
        poller.register(self._woken, select.POLLIN)
        poller.register(self._control.socket, select.POLLIN)
        try:
            self._control.send(Loaded())
            while True:
                for descriptor, _ in poller.poll():
                    self._bury() if descriptor == self._woken else self._start_worker()
        except (EOFError, ConnectionError):
            pass  # The driver is done, or dead.
        finally:
            for pid in self._workers:
                processes.send_signal(-pid, signal.SIGKILL)
            self._workers.clear()
            self._kill_strays()

    def _detach(self) -> None:
        """Shed the driver's terminal and signal handlers: the driver decides when this ends."""
        with suppress(PermissionError):
            os.setsid()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        processes.adopt_orphans()
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        os.close(nothing)

    def _load(self, job: Job | None, payload: int | None) -> None:
        os.environ.update(dict.fromkeys(VARIABLES, "1"))
        if job is None:
            assert payload is not None
            job = _unpack(payload, self._setup)
        for name in self._setup.preload:
            with suppress(ImportError):
                importlib.import_module(name)
        self._job = job
        self._pools = ThreadPools()
        self._pools.resize(1)
        self._payload: IO[bytes] | None = None
        if not forking.make_safe(self._control.socket.fileno()):
            self._payload = packed(job) if payload is None else open(payload, "rb")  # noqa: SIM115
        elif payload is not None:
            os.close(payload)
        self._helpers = processes.children()
        gc.freeze()  # A collection in a worker would otherwise copy every page that it shares.

    def _start_worker(self) -> None:
        request, descriptors, _, _ = socket.recv_fds(
            self._control.socket, REQUEST_BYTES, 3, socket.MSG_WAITALL
        )
        if not request:
            raise EOFError
        worker, gpus = json.loads(request)
        if (pid := forking.fork()) == 0:
            run_and_exit(lambda: self._become_worker(gpus, *descriptors))
        self._workers[pid] = worker
        for descriptor in descriptors:
            os.close(descriptor)

    def _become_worker(self, gpus: str, channel: int, lifeline: int, stacks: int) -> None:
        os.setsid()
        processes.adopt_orphans()
        processes.die_with(lifeline)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        self._control.socket.close()
        os.close(self._woken)
        os.close(self._waker)
        os.environ[VISIBLE_GPUS] = gpus
        for descriptor in (channel, lifeline, stacks):
            os.set_inheritable(descriptor, self._payload is not None)
        if self._payload is not None:
            os.set_inheritable(self._payload.fileno(), True)
            os.execv(sys.executable, command(self._setup, self._payload.fileno(), channel, stacks))
        atexit._clear()  # Those are the driver's to run.
        forking.unshare_read_positions()
        Worker(self._job, self._setup, channel, stacks, self._pools).serve()

    def _bury(self) -> None:
        os.read(self._woken, 4096)
        while self._workers:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if (worker := self._workers.pop(pid, None)) is not None:
                processes.send_signal(-pid, signal.SIGKILL)
                self._kill_strays(spare=self._helpers)
                self._control.send(Exited(worker, os.waitstatus_to_exitcode(status)))

    def _kill_strays(self, spare: frozenset[int] | set[int] = frozenset()) -> None:
        """The children of a dead worker have become ours, and theirs do when they die in turn."""
        while strays := processes.children() - self._workers.keys() - spare:
            for pid in strays:
                processes.send_signal(pid, signal.SIGKILL)
            for pid in strays:
                with suppress(ChildProcessError):
                    os.waitpid(pid, 0)
