"""The backend for a cluster, whichever engine reaches its hosts."""

from __future__ import annotations

import itertools
import random
import time

from budwood.backends import host
from budwood.backends.base import Backend, Deliver, News, WorkerNews, end_of, process_key
from budwood.backends.cluster import user_modules
from budwood.backends.cluster.driver_side.capacity import CapacityManager
from budwood.backends.cluster.driver_side.host_handle import HostHandle
from budwood.backends.cluster.driver_side.host_manager import HostManager
from budwood.backends.cluster.engines.base import Engine
from budwood.backends.cluster.messages import JOB_FILE, JOB_FOLDER
from budwood.backends.inspection_timer import INSPECTION_INTERVAL, InspectionTimer
from budwood.backends.local.job_pickling import pack
from budwood.backends.local.setup import Setup
from budwood.errors import BudwoodError, StorageError
from budwood.protocol.commands import Launch, Place, ToAttempt
from budwood.protocol.events import DriverStalled
from budwood.store.schema import storage_errors
from budwood.trial.job import Job

_SECONDS_TO_CLOSE = 10
_MASTER_PORTS = range(20_000, 32_000)
"""These ports are below those that the system hands out, and so are likely free on any host."""


class ClusterBackend(Backend):
    """Runs attempts on the hosts of an engine, with an agent on each host.

    `HostManager` looks after the agents, and `CapacityManager` decides which hosts have agents.
    This class routes the core's commands, and gives those two their turns.
    """

    def __init__(self, engine: Engine, job: Job, setup: Setup, has_groups: bool) -> None:
        self._engine = engine
        self._job = job
        self._is_local = setup.is_local
        self._news: list[News] = []
        self._hosts = HostManager(engine, job.layout, setup, self._news, has_groups)
        self._capacity = CapacityManager(engine, self._hosts, self._news)
        self._inspections = InspectionTimer()
        # The ports begin at random, so that two runs on one cluster rarely choose the same.
        self._port_indexes = itertools.count(random.SystemRandom().randrange(len(_MASTER_PORTS)))
        self._master = (host.LOOPBACK, 0)
        self._is_closed = False

    def wait_until_ready(self) -> None:
        self._write_job_folder()
        while self._hosts.missing_fixed_hosts() - self._hosts.network.set_aside:
            self._run_once(INSPECTION_INTERVAL)
            if (failure := self._hosts.failure) is not None:
                error_type = StorageError if failure.by_storage else BudwoodError
                raise error_type(failure.reason)

    def _write_job_folder(self) -> None:
        """Put the pickled job and the user's modules into the folder that each host is sent."""
        layout = self._job.layout
        folder = layout.root / JOB_FOLDER
        with storage_errors(layout, "write to"):
            folder.mkdir(parents=True)
            self._hosts.module_roots = user_modules.collect(folder)
            with open(folder / JOB_FILE, "wb") as file:
                pack(self._job, file, is_local=self._is_local)

    def wake(self) -> None:
        self._engine.wake()

    def send(self, command: ToAttempt) -> None:
        if isinstance(command, Launch):
            self._launch(command)
        elif (handle := self._hosts.running.get(process_key(command))) is not None:
            self._hosts.queue(handle, command)

    def flush(self) -> None:
        """Each host gets all its commands in one write."""
        self._hosts.flush()

    def _launch(self, launch: Launch) -> None:
        handle = self._hosts.handles.get(launch.host)
        if handle is None or handle.offered is None:
            # The core chose this host just before it heard of the host's loss.
            ended = end_of(launch, "lost", f"its host {launch.host} was lost")
            ended.by_network = launch.host in self._hosts.network.set_aside
            self._news.append(ended)
            return
        self._hosts.note_launch(handle, launch)
        if launch.place is not None:
            # A group's first launches come together, with the leader first.
            if launch.process_number == 0:
                self._master = self._new_master_address(handle, launch.place)
            launch.place.master = self._master
        self._hosts.queue(handle, launch)

    def _new_master_address(self, leader_host: HostHandle, place: Place) -> tuple[str, int]:
        """Returns the address and the port at which the ranks of a new group meet."""
        spans_hosts = len(set(place.hosts)) > 1
        address = leader_host.address if spans_hosts else host.LOOPBACK
        port = _MASTER_PORTS[next(self._port_indexes) % len(_MASTER_PORTS)]
        return address, port

    def discard(self, checkpoint_id: str) -> None:
        self._hosts.discard_copies(checkpoint_id)

    def wait(self, timeout: float, deliver: Deliver) -> None:
        self._run_once(0 if self._news else min(timeout, INSPECTION_INTERVAL))
        news = self._news.copy()
        self._news.clear()
        deliver(news)
        self.flush()

    def _run_once(self, timeout: float) -> None:
        """Do whatever is due, and wait at most `timeout` seconds for the hosts."""
        if not self._is_closed:
            timeout = min(timeout, self._update_capacity())
        self._hosts.exchange(timeout)
        if self._inspections.is_due():
            self._inspect()

    def _update_capacity(self) -> float:
        """Update the capacity if that is due. Returns the most seconds to wait afterwards."""
        seconds_until_update = self._capacity.seconds_until_update()
        # A core that has not heard all the news would state its demand for other hosts.
        if seconds_until_update > 0 or self._has_news_for_core():
            return seconds_until_update
        self._capacity.update(None if self.demand is None else self.demand())
        return 0 if self._has_news_for_core() else INSPECTION_INTERVAL

    def _has_news_for_core(self) -> bool:
        core_exists = self.demand is not None
        return core_exists and bool(self._news)

    def _inspect(self) -> None:
        now = time.monotonic()
        stalled_seconds = self._inspections.stalled_seconds
        if stalled_seconds and self._hosts.running:
            self._news.insert(0, DriverStalled(stalled_seconds))
        self._hosts.check_silence(now, stalled_seconds)
        if not self._is_closed:
            self._hosts.check_network(now)
            self.flush()  # A ping that waited for the driver's next round might look late.

    def close(self) -> list[WorkerNews]:
        if self._is_closed:
            return []
        self._is_closed = True
        handles = self._hosts.handles
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        try:
            for handle in list(handles.values()):
                self._hosts.dismiss(handle)
                if not handle.is_ready:  # This agent has no workers, and may be slow to start.
                    self._hosts.give_up(handle, "the run is over")
            while handles and time.monotonic() < deadline:
                self._run_once(INSPECTION_INTERVAL)
        finally:
            for handle in list(handles.values()):
                self._hosts.give_up(handle, "the run is over")
            self._engine.close()
        return [item for item in self._news if isinstance(item, WorkerNews)]
