"""Starting and ending a fork server, from the agent's side."""

from __future__ import annotations

import os
import shutil
import signal
import socket
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from budwood.backends.local import forking, forkserver
from budwood.backends.local.channel import FROM_FORK_SERVER, Channel, StartWorker
from budwood.backends.local.forkserver import WorkerDescriptors
from budwood.backends.local.setup import Setup
from budwood.backends.threads import thread_count_variables
from budwood.system import processes
from budwood.trial import calls
from budwood.trial.job import Job

if TYPE_CHECKING:
    from subprocess import Popen


class ForkServerHandle:
    """The agent's end of a fork server."""

    def __init__(self, job: Job | Path, setup: Setup, may_fork: bool) -> None:
        """Start a fork server for a job, or for the file that holds a pickled job.

        The fork server is a fork of this process if `may_fork` is true and forking is safe.
        Otherwise it is a new interpreter.
        """
        # This comes before the socket pair, as any open socket counts as unsafe.
        job_to_inherit = job if may_fork and isinstance(job, Job) and _prepare_to_fork() else None
        agent_end, server_end = socket.socketpair()
        self.channel = Channel(agent_end, FROM_FORK_SERVER)
        self.has_loaded_job = False
        self._socket_folder = setup.sockets
        self._spawned_process: Popen[bytes] | None = None
        with server_end:
            if job_to_inherit is None:
                self._spawned_process = _spawn(job, setup, server_end)
                self.pid = self._spawned_process.pid
            else:
                self.pid = _fork(job_to_inherit, setup, agent_end, server_end)

    def request_worker(self, request: StartWorker, descriptors: WorkerDescriptors) -> None:
        with suppress(ConnectionError):  # The agent notices the fork server's death when it polls.
            self.channel.send_with_descriptors(request, list(descriptors))

    def close(self) -> int:
        """Have the fork server kill any workers that are left, and exit. Returns its exit code."""
        self.channel.socket.close()
        if not self.has_loaded_job:  # The fork server does not read its channel while it loads.
            processes.send_signal(self.pid, signal.SIGKILL)
        try:
            if self._spawned_process is not None:
                return self._spawned_process.wait()
            _, status = os.waitpid(self.pid, 0)
            return os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return -signal.SIGKILL

    def remove_sockets(self) -> None:
        """Remove the folder for the workers' sockets. A worker that is still alive would fail."""
        shutil.rmtree(self._socket_folder, ignore_errors=True)


def _prepare_to_fork() -> bool:
    """Returns whether this process can become a fork server by forking."""
    is_inside_trial = calls.current() is not None
    return not is_inside_trial and forking.make_safe()


def _fork(job: Job, setup: Setup, agent_end: socket.socket, server_end: socket.socket) -> int:
    """Start the fork server as a fork of this process. Returns its process id."""
    pid = forking.fork()
    if pid == 0:
        agent_end.close()
        forking.run_and_exit(lambda: forkserver.ForkServer(setup, server_end.detach()).serve(job))
    return pid


def _open_job_file(job: Job | Path) -> IO[bytes]:
    if isinstance(job, Path):
        return open(job, "rb")
    return forkserver.write_job_file(job)


def _spawn(job: Job | Path, setup: Setup, server_end: socket.socket) -> Popen[bytes]:
    """Start the fork server as a new interpreter."""
    from subprocess import Popen  # A run that forks is spared this import.

    with _open_job_file(job) as job_file:
        descriptors = [job_file.fileno(), server_end.fileno()]
        return Popen(
            forkserver.command_line("fork_server_main", setup, descriptors),
            env=os.environ | thread_count_variables(1),
            pass_fds=descriptors,
            start_new_session=True,
        )
