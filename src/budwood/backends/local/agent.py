"""The agent of one host. For a local run, it is the whole backend."""

from __future__ import annotations

import itertools
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from budwood.backends import host, logs
from budwood.backends.base import (
    Backend,
    Deliver,
    News,
    ProcessKey,
    Worker,
    WorkerNews,
    end_of,
    process_key,
)
from budwood.backends.inspection_timer import INSPECTION_INTERVAL, InspectionTimer
from budwood.backends.local import exit_causes
from budwood.backends.local.channel import Leaving, Ready, WorkerExited
from budwood.backends.local.exit_causes import ExitCause
from budwood.backends.local.forkserver_handle import ForkServerHandle
from budwood.backends.local.setup import Setup
from budwood.backends.local.torchrun import own_gpus
from budwood.backends.local.worker_handle import WorkerHandle
from budwood.backends.local.worker_limits import enforce_limits
from budwood.backends.waker import Waker
from budwood.errors import BudwoodError
from budwood.layout import Layout
from budwood.protocol.commands import Abort, Launch, ToAttempt
from budwood.protocol.events import FROM_OUTSIDE, AttemptEnded, AttemptStarted, DriverStalled, Event
from budwood.protocol.records import ProcessRecord
from budwood.system import open_files, processes
from budwood.system.gpus import is_slice
from budwood.system.sockets import DONT_WAIT
from budwood.trial.job import Job

_SECONDS_TO_EXIT = 6
"""How long the agent waits for idle workers to run their exit functions."""
_FORK_SERVER_KILLED = ExitCause("lost", "the fork server of its worker was killed")


class Agent(Backend):
    """Gives attempts to workers, and reports what the workers send and how they die."""

    def __init__(self, job: Job | Path, setup: Setup, gpus: Sequence[str] = ()) -> None:
        """`job` may be the path of a pickled job. `gpus` are this host's, as CUDA names them."""
        self._job = job
        self._setup = setup
        self._layout = Layout(Path(setup.root))
        self._gpus = gpus
        self._withdrawn_gpus: set[int] = set()
        # This comes before the waker, whose sockets would make this process unsafe to fork.
        self._fork_server: ForkServerHandle | None = ForkServerHandle(job, setup, may_fork=True)
        self._worker_ids = itertools.count()
        self._workers: dict[int, WorkerHandle] = {}
        self._busy_workers: dict[ProcessKey, WorkerHandle] = {}
        self._waiting_launches: list[Launch] = []
        """The launches whose GPUs are still held by a worker that is leaving."""
        self._master_port = 0
        self._news: list[News] = []
        self._is_closed = False
        self._inspections = InspectionTimer()
        self._waker = Waker()
        self._poller = select.poll()
        self._on_readable: dict[int, Callable[[], object]] = {}
        self.listen(self._waker.socket, self._waker.reset)
        self._listen_to_fork_server(self._fork_server)

    @property
    def is_ready(self) -> bool:
        """False while the fork server is loading the job."""
        return self._fork_server is None or self._fork_server.has_loaded_job

    def wait_until_ready(self) -> None:
        while not self.is_ready:
            self._poll(60)

    def set_gpus(self, gpus: Sequence[str], withdrawn: Sequence[int]) -> None:
        """Update the host's GPUs. `withdrawn` are the indexes of those that the run gives back."""
        self._gpus = gpus
        self._withdrawn_gpus = set(withdrawn)

    def wake(self) -> None:
        self._waker.wake()

    def send(self, command: ToAttempt) -> None:
        if isinstance(command, Launch):
            self._choose_master(command)
            self._waiting_launches.append(command)
            self._assign_waiting_launches()
        elif isinstance(command, Abort):
            self._abort(command)
        elif (worker := self._busy_workers.get(process_key(command))) is not None:
            self._send_to_worker(worker, command)

    def wait(self, timeout: float, deliver: Deliver) -> None:
        # News that is there already, as of an attempt's start, shares its round with what has come.
        self._poll(0 if self._news else min(timeout, INSPECTION_INTERVAL))
        if self._inspections.is_due():
            self._inspect()
        news = self._news
        self._news = []
        deliver(news)

    def close(self) -> list[WorkerNews]:
        if self._is_closed:
            return []
        self._is_closed = True
        self._waiting_launches.clear()
        try:
            self._end_all_workers()
        finally:
            if self._fork_server is not None:
                self._fork_server.close()
                self._fork_server.remove_sockets()
                self._fork_server = None
            for worker in list(self._workers.values()):
                self._forget(worker)
            self._waker.close()
        worker_news = [news for news in self._news if isinstance(news, WorkerNews)]
        self._news = []
        return worker_news

    def _end_all_workers(self) -> None:
        """Kill the busy workers. Idle workers exit by themselves, so their exit functions run."""
        for worker in self._workers.values():
            worker.dismiss()
            if worker.launch is not None:
                worker.kill()
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while any(worker.pid for worker in self._workers.values()) and time.monotonic() < deadline:
            self._poll(deadline - time.monotonic())

    # Giving attempts to workers

    def _choose_master(self, launch: Launch) -> None:
        """Give a group the address at which its ranks meet, unless a cluster has done so."""
        if launch.place is None:
            return
        _, port = launch.place.master
        if port:
            return
        if launch.process_number == 0:  # A group's launches come together, with the leader first.
            self._master_port = host.free_port()
        launch.place.master = (host.LOOPBACK, self._master_port)

    def _assign_waiting_launches(self) -> None:
        still_waiting = []
        for launch in self._waiting_launches:
            if not self._try_to_assign(launch):
                still_waiting.append(launch)
        self._waiting_launches = still_waiting

    def _try_to_assign(self, launch: Launch) -> bool:
        """Give the launch to an idle worker or to a new worker. Returns False if it must wait."""
        self._hide_slices_of_other_ranks(launch)
        idle = [worker for worker in self._workers.values() if worker.launch is None]
        if launch.gpus and (in_the_way := _holders_of_its_gpus(launch, idle)):
            for worker in in_the_way:
                worker.dismiss()
            return False
        if len(idle) > 1:
            idle.sort(key=lambda worker: worker.slot != launch.slot)
        for worker in idle:
            if worker.can_take(launch):
                worker.launch = launch
                worker.slot = launch.slot
                self._busy_workers[process_key(launch)] = worker
                self._begin_attempt(worker)
                return True
        self._start_worker(launch)
        return True

    def _hide_slices_of_other_ranks(self, launch: Launch) -> None:
        """A rank that saw all of its group's MIG slices could use only the first of them."""
        place = launch.place
        if place is None or place.device is None:
            return
        if any(is_slice(self._gpus[index]) for index in launch.gpus):
            launch.gpus = tuple(launch.gpus[index] for index in own_gpus(launch, place.device))
            place.device = None

    def _start_worker(self, launch: Launch) -> None:
        if self._fork_server is None:
            self._fork_server = ForkServerHandle(self._job, self._setup, may_fork=False)
            self._listen_to_fork_server(self._fork_server)
        open_files.raise_limit_for(len(self._workers) + 1)
        visible_gpus = [self._gpus[index] for index in launch.gpus]
        worker = WorkerHandle(next(self._worker_ids), launch, visible_gpus, self._fork_server)
        self._workers[worker.id] = worker
        self._busy_workers[process_key(launch)] = worker
        self.listen(worker.channel.socket, partial(self._read_from_worker, worker))

    def _begin_attempt(self, worker: WorkerHandle) -> None:
        """Send the worker its launch, if it has a launch and is ready."""
        launch = worker.launch
        if launch is None or worker.pid is None:
            return
        self._send_to_worker(worker, launch)
        process = ProcessRecord(self._setup.host, worker.pid)
        self._news.append(
            AttemptStarted(launch.trial, launch.attempt, launch.process_number, 0, (process,))
        )

    def _send_to_worker(self, worker: WorkerHandle, command: ToAttempt) -> None:
        try:
            worker.channel.send(command)
        except OSError:
            worker.is_leaving = True  # The worker has died, and the fork server will report how.

    def _abort(self, abort: Abort) -> None:
        worker = self._busy_workers.get(process_key(abort))
        if worker is None or worker.pid is None:
            self._cancel_launch(process_key(abort))
        elif abort.kill:
            worker.kill()
        else:
            worker.abort()

    def _cancel_launch(self, key: ProcessKey) -> None:
        """End a process of an attempt that has not begun."""
        for launch in list(self._waiting_launches):
            if process_key(launch) == key:
                self._waiting_launches.remove(launch)
                self._news.append(end_of(launch, "obeyed", None))
        worker = self._busy_workers.get(key)
        if worker is not None and worker.launch is not None:
            self._news.append(end_of(worker.launch, "obeyed", None))
            self._make_idle(worker)
            worker.dismiss()

    def _make_idle(self, worker: WorkerHandle) -> None:
        if worker.launch is not None:
            del self._busy_workers[process_key(worker.launch)]
            worker.launch = None

    # Reading from the workers and the fork server

    def listen(self, sock: socket.socket, on_readable: Callable[[], object]) -> None:
        """Have `wait` call `on_readable` whenever the socket has something to read."""
        self._on_readable[sock.fileno()] = on_readable
        self._poller.register(sock, select.POLLIN)

    def stop_listening(self, sock: socket.socket) -> None:
        if self._on_readable.pop(sock.fileno(), None) is not None:
            self._poller.unregister(sock)

    def _listen_to_fork_server(self, fork_server: ForkServerHandle) -> None:
        self.listen(fork_server.channel.socket, partial(self._read_from_fork_server, fork_server))

    def _poll(self, seconds: float) -> None:
        milliseconds = seconds * 1000 if seconds > 0 else 0
        for descriptor, _ in self._poller.poll(milliseconds):
            # An earlier callback of this round may have stopped listening to the socket.
            if (on_readable := self._on_readable.get(descriptor)) is not None:
                on_readable()

    def _read_from_worker(self, worker: WorkerHandle) -> bool:
        """Read from the worker once. Returns whether there may be more to read."""
        try:
            messages = worker.channel.receive(DONT_WAIT)
        except BlockingIOError:
            return False
        except EOFError:
            worker.is_leaving = True
            self.stop_listening(worker.channel.socket)
            return False
        for message in messages:
            if isinstance(message, AttemptEnded):
                self._on_attempt_ended(worker, message)
            elif isinstance(message, Event):
                self._news.append(message)
            elif isinstance(message, Ready):
                worker.note_ready(message.pid)
                self._announce(worker, started=True)
                self._begin_attempt(worker)
            elif isinstance(message, Leaving):
                worker.is_leaving = True
        return True

    def _read_all_from_worker(self, worker: WorkerHandle) -> None:
        while self._read_from_worker(worker):
            pass

    def _on_attempt_ended(self, worker: WorkerHandle, ended: AttemptEnded) -> None:
        if worker.is_leaving:
            worker.pending_end = ended
        else:
            self._news.append(ended)
            self._make_idle(worker)

    def _announce(self, worker: WorkerHandle, started: bool) -> None:
        """Tell the driver that a worker has started or stopped, unless it never became ready."""
        if worker.pid is not None:
            self._news.append(WorkerNews(Worker(worker.id, self._setup.host, worker.pid), started))

    def _read_from_fork_server(self, fork_server: ForkServerHandle) -> None:
        try:
            messages = fork_server.channel.receive(DONT_WAIT)
        except BlockingIOError:
            return
        except EOFError:
            self._on_fork_server_died(fork_server)
            return
        for message in messages:
            if isinstance(message, WorkerExited):
                cause = exit_causes.cause_of(message.exit_code)
                self._on_worker_exited(self._workers[message.worker_id], cause)
            elif message.error is not None:
                raise BudwoodError(f"a worker could not load the function:\n\n{message.error}")
            else:
                fork_server.has_loaded_job = True
        self._assign_waiting_launches()

    # Processes that end

    def _on_fork_server_died(self, fork_server: ForkServerHandle) -> None:
        """Kill the fork server's workers, as no other process could report how they end."""
        self.stop_listening(fork_server.channel.socket)
        self._fork_server = None
        cause = exit_causes.cause_of(fork_server.close())
        workers = list(self._workers.values())
        # All are frozen first. A worker that saw its peer die would report that as its own error.
        for worker in workers:
            worker.is_leaving = True
            self._read_all_from_worker(worker)
            worker.send_signal(signal.SIGSTOP)
        for worker in workers:
            if worker.pid is not None:
                processes.kill_tree(worker.pid)
            self._on_worker_exited(worker, _FORK_SERVER_KILLED)
        fork_server.remove_sockets()
        if not fork_server.has_loaded_job and cause.outcome != "lost":
            raise BudwoodError(f"a worker could not load the function: {cause.reason}")
        self._assign_waiting_launches()

    def _on_worker_exited(self, worker: WorkerHandle, cause: ExitCause) -> None:
        self._read_all_from_worker(worker)
        ended = worker.pending_end
        if ended is None and worker.launch is not None:
            ended = end_of(worker.launch, cause.outcome, cause.reason)
        if ended is not None:
            if worker.launch is not None and ended.sequence == FROM_OUTSIDE:
                # The worker could not describe its own end, so its stacks and its log must do so.
                ended.error = exit_causes.readable_stacks(worker.read_stack_dump())
                logs.add_tail(ended, self._layout)
            self._news.append(ended)
        self._forget(worker)

    def _forget(self, worker: WorkerHandle) -> None:
        self._make_idle(worker)
        del self._workers[worker.id]
        self.stop_listening(worker.channel.socket)
        worker.close()
        self._announce(worker, started=False)

    def _inspect(self) -> None:
        """Check the things that no socket reports."""
        stalled_seconds = self._inspections.stalled_seconds
        if self._busy_workers and stalled_seconds:
            self._news.insert(0, DriverStalled(stalled_seconds))
        if self._withdrawn_gpus:
            # The next user of a withdrawn GPU needs the memory that an idle worker holds there.
            for worker in self._workers.values():
                if worker.launch is None and self._withdrawn_gpus.intersection(worker.gpus):
                    worker.dismiss()
        for (trial, process_number), worker in self._busy_workers.items():
            logs.limit_size(self._layout.log(trial, process_number))
            enforce_limits(worker, self._setup.memory)


def _holders_of_its_gpus(launch: Launch, idle: list[WorkerHandle]) -> list[WorkerHandle]:
    """An idle worker still holds memory on its GPUs, which are handed on only once it is gone."""
    return [
        worker
        for worker in idle
        if set(worker.gpus) & set(launch.gpus) and not worker.can_take(launch)
    ]
