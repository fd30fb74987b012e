"""The host agent: it gives attempts to workers, and reports what they say and how they die."""

from __future__ import annotations

import math
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from budwood.backends import host, logs, open_files
from budwood.backends.base import Backend, Deliver, News, Rounds, Worker, WorkerNews, end_of
from budwood.backends.local import exit_causes, processes
from budwood.backends.local.channel import Exited, Leaving, Ready
from budwood.backends.local.handles import ForkServerHandle, WorkerHandle
from budwood.backends.local.setup import Setup
from budwood.errors import BudwoodError
from budwood.layout import Layout
from budwood.protocol.commands import Abort, Launch, ToAttempt
from budwood.protocol.events import (
    FROM_OUTSIDE,
    AttemptEnded,
    AttemptStarted,
    DriverStalled,
    Event,
    Outcome,
)
from budwood.protocol.records import ProcessRecord
from budwood.trial.job import Job

_STOPPED_FOR = 5
_SECONDS_TO_EXIT = 6
_DONT_WAIT = int(socket.MSG_DONTWAIT)


class Agent(Backend):
    def __init__(self, job: Job | Path, setup: Setup, gpus: Sequence[str] = ()) -> None:
        self._job, self._setup, self._layout = job, setup, Layout(Path(setup.root))
        self._gpus, self._withdrawn = gpus, set[int]()
        self._template: ForkServerHandle | None = ForkServerHandle(job, setup, may_fork=True)
        self._host, self._memory = setup.host, setup.memory
        self._workers: dict[int, WorkerHandle] = {}
        self._busy: dict[tuple[int, int], WorkerHandle] = {}
        """By trial and member."""
        self._port = 0
        self._waiting: list[Launch] = []
        self._news: list[News] = []
        self._started = 0
        self._closed = False
        self._rounds = Rounds()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._poller = select.poll()
        self._listeners: dict[int, Callable[[], object]] = {}
        self.listen(self._woken, partial(self._woken.recv, 4096))
        self.listen(self._template.channel.socket, partial(self._hear_template, self._template))

    @property
    def is_ready(self) -> bool:
        return self._template is None or self._template.loaded

    def wait_until_ready(self) -> None:
        while not self.is_ready:
            self._poll(60)

    def set_gpus(self, gpus: Sequence[str], withdrawn: Sequence[int]) -> None:
        """No idle worker stays on one that is withdrawn, as others will want its memory."""
        self._gpus, self._withdrawn = gpus, set(withdrawn)

    def wake(self) -> None:
        with suppress(OSError):
            self._waker.send(b"!")

    def send(self, command: ToAttempt) -> None:
        if isinstance(command, Launch):
            if command.place is not None and not command.place.master[1]:
                # A group's launches come together, with rank 0 first.
                self._port = self._port if command.process_number else host.free_port()
                command.place.master = host.LOOPBACK, self._port
            self._waiting.append(command)
            self._place_waiting()
        elif isinstance(command, Abort):
            self._abort(command)
        elif (worker := self._busy.get(_address(command))) is not None:
            self._tell(worker, command)

    def wait(self, timeout: float, deliver: Deliver) -> None:
        if not self._news:
            self._poll(min(timeout, Rounds.interval))
        if self._rounds.is_due():
            if self._busy and self._rounds.stalled:
                self._news.insert(0, DriverStalled(self._rounds.stalled))
            self._inspect()
        news, self._news = self._news, []
        deliver(news)

    def close(self) -> list[WorkerNews]:
        """Idle workers exit in their own time, so that their `atexit` functions run."""
        if self._closed:
            return []
        self._closed = True
        self._waiting.clear()
        try:
            for worker in self._workers.values():
                worker.dismiss()
                if worker.launch is not None:
                    worker.signal(signal.SIGKILL)
            deadline = time.monotonic() + _SECONDS_TO_EXIT
            while any(w.pid for w in self._workers.values()) and time.monotonic() < deadline:
                self._poll(deadline - time.monotonic())
        finally:
            if self._template is not None:
                self._template.close()
                self._template.remove_sockets()
                self._template = None
            for worker in list(self._workers.values()):
                self._forget(worker)
            self._woken.close()
            self._waker.close()
        news, self._news = self._news, []
        return [item for item in news if isinstance(item, WorkerNews)]

    def _place_waiting(self) -> None:
        self._waiting = [launch for launch in self._waiting if not self._place(launch)]

    def _place(self, launch: Launch) -> bool:
        idle = [worker for worker in self._workers.values() if worker.launch is None]
        # An idle worker still holds memory on its GPUs, which are handed on only once it is gone.
        in_the_way = [
            worker
            for worker in idle
            if set(worker.gpus) & set(launch.gpus) and (worker.leaving or not worker.suits(launch))
        ]
        for worker in in_the_way:
            worker.dismiss()
        if in_the_way:
            return False
        for worker in sorted(idle, key=lambda worker: worker.seat != launch.slot):
            if worker.suits(launch) and not worker.leaving:
                worker.launch, worker.seat, self._busy[_address(launch)] = (
                    launch,
                    launch.slot,
                    worker,
                )
                self._begin(worker)
                return True
        self._start_worker(launch)
        return True

    def _start_worker(self, launch: Launch) -> None:
        if self._template is None:
            self._template = template = ForkServerHandle(self._job, self._setup, may_fork=False)
            self.listen(template.channel.socket, partial(self._hear_template, template))
        open_files.raise_limit_for(len(self._workers) + 1)
        gpus = ",".join(self._gpus[index] for index in launch.gpus)
        worker = WorkerHandle(self._started, launch, gpus, self._template)
        self._started += 1
        self._workers[worker.id] = self._busy[_address(launch)] = worker
        self.listen(worker.channel.socket, partial(self._hear_worker, worker))

    def _begin(self, worker: WorkerHandle) -> None:
        if (launch := worker.launch) is not None and worker.pid is not None:
            self._tell(worker, launch)
            members = (ProcessRecord(self._host, worker.pid),)
            self._news.append(
                AttemptStarted(launch.trial, launch.attempt, launch.process_number, 0, members)
            )

    def _tell(self, worker: WorkerHandle, command: ToAttempt) -> None:
        try:
            worker.channel.send(command)
        except OSError:
            worker.leaving = True  # It has died, which the template is about to tell us.

    def _abort(self, abort: Abort) -> None:
        worker = self._busy.get(_address(abort))
        if worker is not None and worker.pid is not None:
            worker.leaving = True
            worker.signal(signal.SIGKILL) if abort.kill else worker.abort()
            return
        for launch in [*self._waiting, worker and worker.launch]:  # It has not begun.
            if launch and _address(launch) == _address(abort):
                self._news.append(end_of(launch, "obeyed", None))
        self._waiting = [launch for launch in self._waiting if _address(launch) != _address(abort)]
        if worker is not None:
            self._release(worker)
            worker.dismiss()

    def _release(self, worker: WorkerHandle) -> None:
        if worker.launch is not None:
            del self._busy[_address(worker.launch)]
            worker.launch = None

    def listen(self, sock: socket.socket, listener: Callable[[], object]) -> None:
        self._listeners[sock.fileno()] = listener
        self._poller.register(sock, select.POLLIN)

    def stop_listening(self, sock: socket.socket) -> None:
        if self._listeners.pop(sock.fileno(), None):
            self._poller.unregister(sock)

    def _poll(self, seconds: float) -> None:
        for descriptor, _ in self._poller.poll(seconds * 1000 if seconds > 0 else 0):
            if listener := self._listeners.get(descriptor):
                listener()

    def _hear_worker(self, worker: WorkerHandle) -> bool:
        """Returns whether there may be more to hear."""
        try:
            messages = worker.channel.receive(_DONT_WAIT)
        except BlockingIOError:
            return False
        except EOFError:
            worker.leaving = True
            self.stop_listening(worker.channel.socket)
            return False
        for message in messages:
            if isinstance(message, Event) and not isinstance(message, AttemptEnded):
                self._news.append(message)
            elif isinstance(message, Ready):
                worker.pid = message.pid
                self._news.append(WorkerNews(Worker(worker.id, self._host, worker.pid), True))
                self._begin(worker)
            elif isinstance(message, Leaving):
                worker.leaving = True
            elif worker.leaving:
                worker.last_word = message
            else:
                self._news.append(message)
                self._release(worker)
        return True

    def _hear_template(self, template: ForkServerHandle) -> None:
        try:
            messages = template.channel.receive(_DONT_WAIT)
        except BlockingIOError:
            return
        except EOFError:
            self._lose_template(template)
            return
        for message in messages:
            if isinstance(message, Exited):
                self._bury(self._workers[message.worker], *exit_causes.cause(message.code))
            elif message.error is not None:
                raise BudwoodError(f"a worker could not load the function:\n\n{message.error}")
            else:
                template.loaded = True
        self._place_waiting()

    def _lose_template(self, template: ForkServerHandle) -> None:
        """Nobody else could tell us how its workers end, so they go with it."""
        self.stop_listening(template.channel.socket)
        self._template = None
        outcome, reason = exit_causes.cause(template.close())
        workers = list(self._workers.values())
        # All are frozen first. A worker that saw its peer die would report that as its own error.
        for worker in workers:
            worker.leaving = True
            while self._hear_worker(worker):
                pass
            worker.signal(signal.SIGSTOP)
        for worker in workers:
            if worker.pid is not None:
                processes.kill_tree(worker.pid)
            self._bury(worker, "lost", "the template of its worker was killed")
        template.remove_sockets()
        if not template.loaded and outcome != "lost":
            raise BudwoodError(f"a worker could not load the function: {reason}")
        self._place_waiting()

    def _bury(self, worker: WorkerHandle, outcome: Outcome, reason: str) -> None:
        while self._hear_worker(worker):
            pass
        ended = worker.last_word
        if worker.launch is not None and (ended is None or ended.sequence == FROM_OUTSIDE):
            ended = ended or end_of(worker.launch, outcome, reason)
            ended.error = exit_causes.readable_stacks(worker.read_stacks())
            logs.add_tail(ended, self._layout)
        if ended is not None:
            self._news.append(ended)
        self._forget(worker)

    def _forget(self, worker: WorkerHandle) -> None:
        self._release(worker)
        del self._workers[worker.id]
        self.stop_listening(worker.channel.socket)
        worker.close()
        if worker.pid is not None:
            self._news.append(WorkerNews(Worker(worker.id, self._host, worker.pid), False))

    def _inspect(self) -> None:
        """Sizes and stops are the things that no socket tells of."""
        for worker in self._workers.values() if self._withdrawn else ():
            if worker.launch is None and self._withdrawn.intersection(worker.gpus):
                worker.dismiss()
        for address, worker in self._busy.items():
            logs.limit_size(self._layout.log(*address))
            if time.monotonic() >= worker.kill_at:
                worker.signal(signal.SIGKILL)
            if worker.pid and worker.launch and not worker.leaving:
                worker.last_word = self._find_fault(worker, worker.pid, worker.launch)
                if worker.last_word is not None:
                    worker.abort()
                    worker.kill_at = time.monotonic() + Rounds.interval / 2

    def _find_fault(self, worker: WorkerHandle, pid: int, launch: Launch) -> AttemptEnded | None:
        if launch.place is not None:
            worker.stopped_for = worker.stopped_for + 1 if processes.is_stopped(pid) else 0
            if worker.stopped_for >= _STOPPED_FOR:
                return end_of(launch, "lost", "its process was stopped by a signal")
        if (
            self._memory < math.inf
            and (used := processes.memory_of_tree(pid, self._memory)) > self._memory
        ):
            reason = f"it used {used / 1e6:,.0f} MB, over memory={self._memory / 1e6:,.0f} MB"
            return end_of(launch, "error", reason)
        return None


def _address(command: ToAttempt) -> tuple[int, int]:
    return command.trial, command.process_number
