"""A group with parameter servers. The servers hold the state, so workers come and go freely.

The first server is the coordinator, which speaks for the trial. The attempt ends with any server.
"""

from __future__ import annotations

from collections.abc import Callable

from budwood.core.groups import root_cause
from budwood.core.groups.base import SECONDS_TO_FOLLOW, Group, Process
from budwood.core.groups.root_cause import ProcessEnd
from budwood.core.resources.pool import Allocation, Placement
from budwood.core.state import RunState
from budwood.protocol.commands import Launch, Place, ToAttempt
from budwood.protocol.events import AttemptEnded, AttemptEvent, WorkersChanged
from budwood.protocol.records import CheckpointRecord

_COORDINATOR = 0
"""The servers start first, so a server's process number is its shard."""


class ParameterServerGroup(Group):
    """Starts the servers and the workers. The coordinator tells it which workers have joined."""

    def __init__(
        self,
        state: RunState,
        launch: Launch,
        send: Callable[[ToAttempt], None],
        keep_checkpoint: Callable[[CheckpointRecord], None],
    ) -> None:
        super().__init__(state, launch, send, keep_checkpoint)
        self._server_hosts: tuple[str, ...] = ()
        self._initial_workers = 0
        self._have_joined: set[int] = set()
        """The numbers of the workers that the coordinator has ever had."""

    def start(self, allocation: Allocation) -> None:
        hosts = tuple(placement.host for placement in allocation.servers)
        self._server_hosts = hosts
        self._initial_workers = len(allocation.workers)
        for shard, placement in enumerate(allocation.servers):
            # Only the coordinator reads the checkpoint. All others get their state from it.
            joining = shard != _COORDINATOR
            place = Place(
                shard, size=len(hosts), fixed=False, joining=joining, hosts=hosts, is_server=True
            )
            self._start_process(placement, place, visible_gpus=())
        for placement in allocation.workers:
            self.add_worker(placement)

    def add_worker(self, placement: Placement) -> None:
        rank = len(self.workers)
        size = max(rank + 1, self._initial_workers)
        place = Place(rank, size, fixed=False, joining=True, hosts=self._server_hosts)
        self._start_process(placement, place, placement.gpus)

    @property
    def is_open(self) -> bool:
        return not self._is_closing

    def _name_of(self, rank: int) -> str:
        is_server = rank < len(self._server_hosts)
        return f"server {rank}" if is_server else f"process {rank}"

    def _handle_event(self, event: AttemptEvent, process: Process, now: float) -> bool:
        if not isinstance(event, WorkersChanged):
            return True
        if not self._have_joined.issuperset(event.members):
            self._have_joined.update(event.members)
            self._failed_joins = 0
            self._has_network_fault = False
        self.ranks = [number for number in event.members if number in self.processes]
        for number in event.hung:
            if self._is_staying(number):
                self._abort_as_hung(number, now)
        return False

    def _process_ended(self, event: AttemptEnded, process: Process, now: float) -> None:
        number = event.process_number
        self.ranks = [other for other in self.ranks if other != number]
        was_dismissed = process.is_aborted and not process.is_hung
        if was_dismissed and (root_cause.is_death(event) or event.outcome == "obeyed"):
            if self._is_closing:
                self._aborted_ends.append(ProcessEnd(number, event))
        elif process.is_server:
            self._server_ended(event, now)
        elif self._has_ended_well(event):
            self._is_closing = True  # A worker ends well only once a server has gone.
        elif not self._is_closing:
            self._worker_failed(event, now)

    def _server_ended(self, event: AttemptEnded, now: float) -> None:
        self._ends.append(ProcessEnd(event.process_number, event))
        if event.process_number == _COORDINATOR and event.value:
            self._record_returned_value(0, event.value)
        self._close(now, 0 if root_cause.is_death(event) else SECONDS_TO_FOLLOW)

    def _has_ended_well(self, event: AttemptEnded) -> bool:
        if root_cause.is_death(event):
            return False
        if event.outcome == "gave up":  # The coordinator has heard of it only if the worker joined.
            return event.process_number in self._have_joined
        return event.outcome in ("returned", "obeyed")

    def _worker_failed(self, event: AttemptEnded, now: float) -> None:
        """The coordinator counts the failures that it has heard of. They come here as deaths."""
        number = event.process_number
        has_joined = number in self._have_joined
        if not (has_joined or event.by_network):
            self._failed_joins += 1
        is_initial_worker = number < len(self._server_hosts) + self._initial_workers
        is_an_error = not root_cause.is_death(event) and (has_joined or is_initial_worker)
        is_hopeless = not self.workers and not self.may_try_a_new_worker
        if is_an_error or is_hopeless:
            self._ends.append(ProcessEnd(number, event))
            self._close(now)
        else:
            consequence = "its work goes to others" if has_joined else "it had not yet joined"
            self._warn(f"{self._name_of(number)}: {event.reason}; {consequence}", event.error)
