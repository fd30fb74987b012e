"""The agent's ends of the template and of a worker."""

from __future__ import annotations

import json
import math
import os
import shutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from budwood.backends.local import forking, forkserver, processes
from budwood.backends.local.channel import FROM_TEMPLATE, FROM_WORKER, Channel
from budwood.backends.local.setup import Setup
from budwood.backends.local.worker import ABORT
from budwood.backends.threads import VARIABLES
from budwood.files import anonymous_file
from budwood.protocol.commands import Launch
from budwood.protocol.events import AttemptEnded
from budwood.trial import calls
from budwood.trial.job import Job

if TYPE_CHECKING:
    from subprocess import Popen


class ForkServerHandle:
    def __init__(self, job: Job | Path, setup: Setup, may_fork: bool) -> None:
        """A path is that of a job which has been packed."""
        # Only Linux lets us see all that a process holds, which the proof of safety needs.
        may_fork = may_fork and sys.platform == "linux" and calls.current() is None
        may_fork = may_fork and isinstance(job, Job) and forking.make_safe()
        self._sockets = setup.sockets
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, FROM_TEMPLATE)
        self.loaded = False
        self._process: Popen[bytes] | None = None
        with theirs:
            if isinstance(job, Path) or not may_fork:
                self._process = _spawn(job, setup, theirs.fileno())
                self.pid = self._process.pid
            elif pid := forking.fork():
                self.pid = pid
            else:
                ours.close()
                forkserver.run_and_exit(
                    lambda: forkserver.ForkServer(setup, theirs.detach()).serve(job)
                )

    def request(self, worker: int, gpus: str, descriptors: list[int]) -> None:
        request = json.dumps([worker, gpus]).encode().ljust(forkserver.REQUEST_BYTES)
        with suppress(ConnectionError):  # Its death is noticed at the next wait.
            socket.send_fds(self.channel.socket, [request], descriptors)

    def close(self) -> int:
        """It kills whatever workers are left, and exits. Returns its exit code."""
        self.channel.socket.close()
        if not self.loaded:
            processes.send_signal(self.pid, signal.SIGKILL)
        try:
            if self._process is not None:
                return self._process.wait()
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:
            return -signal.SIGKILL

    def remove_sockets(self) -> None:
        """Call this only once its workers are gone, or they would fail for want of the folder."""
        shutil.rmtree(self._sockets, ignore_errors=True)


def _spawn(job: Job | Path, setup: Setup, control: int) -> Popen[bytes]:
    from subprocess import Popen

    with open(job, "rb") if isinstance(job, Path) else forkserver.packed(job) as payload:
        descriptors = payload.fileno(), control
        environment = {**os.environ, **dict.fromkeys(VARIABLES, "1")}
        arguments = forkserver.command(setup, *descriptors)
        return Popen(arguments, env=environment, pass_fds=descriptors, start_new_session=True)


class WorkerHandle:
    def __init__(self, worker_id: int, launch: Launch, gpus: str, parent: ForkServerHandle) -> None:
        self.id, self.gpus, self.gpu_share = worker_id, launch.gpus, launch.resources.gpus
        self.launch: Launch | None = launch
        """The attempt that it runs, or will once it is ready."""
        self.seat = launch.slot
        self.stopped_for = 0
        """How many inspections in a row have found it stopped by a signal."""
        self.pid: int | None = None
        self.leaving = False
        self.kill_at = math.inf
        self.last_word: AttemptEnded | None = None
        """How its attempt ended; held back until the process and its children are gone."""
        self.stacks = anonymous_file()
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self.channel = Channel(ours, FROM_WORKER)
        with theirs:
            parent.request(worker_id, gpus, [theirs.fileno(), lifeline, self.stacks.fileno()])
        os.close(lifeline)

    def suits(self, launch: Launch) -> bool:
        """CUDA reads its devices once, so a worker keeps the GPUs that it began with."""
        return (self.gpus, self.gpu_share) == (launch.gpus, launch.resources.gpus)

    def dismiss(self) -> None:
        """An idle worker exits when its channel ends."""
        self.leaving = True
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def signal(self, number: int) -> None:
        if self.pid is not None:
            processes.send_signal(self.pid, number)

    def abort(self) -> None:
        """Have it dump its stack and end, even if it is stopped."""
        self.leaving = True
        self.signal(ABORT)
        self.signal(signal.SIGCONT)

    def read_stacks(self) -> str:
        return os.pread(self.stacks.fileno(), 1 << 18, 0).decode(errors="replace")

    def close(self) -> None:
        self.channel.socket.close()
        self.stacks.close()
        os.close(self._lifeline)
