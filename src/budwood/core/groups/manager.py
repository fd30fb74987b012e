"""The groups of a run: routing their events and commands, and giving each group its size.

A trial's slot holds the least number of workers. Any more workers are *on loan*, and a trial that
is due to run gets their room back.
"""

from __future__ import annotations

import math
from collections import Counter
from functools import partial

from budwood.core.groups.allreduce import AllReduceGroup
from budwood.core.groups.autoscale import Autoscaler, SizeFindings
from budwood.core.groups.base import Group
from budwood.core.groups.census import Census, GroupFacts
from budwood.core.groups.parameter_server import ParameterServerGroup
from budwood.core.resources.pool import Placement, Pool
from budwood.core.retention.policy import Retention
from budwood.core.state import RunState
from budwood.core.trials.steps import StepHandler
from budwood.protocol.commands import Command, HeartbeatReply, Launch, ToAttempt
from budwood.protocol.events import AttemptEnded, AttemptEvent, Heartbeat, RankReported
from budwood.protocol.records import CheckpointRecord, Resources


class GroupManager:
    """Stands between the driver and the rest of the core, in a run whose trials are groups."""

    def __init__(
        self, state: RunState, pool: Pool, retention: Retention, steps: StepHandler
    ) -> None:
        self._state = state
        self._settings = settings = state.settings
        self._pool = pool
        self._retention = retention
        self._steps = steps
        self._least = settings.least_workers
        self._most = settings.most_workers
        self._common_size = None if settings.measures_growth else self._most
        """The size for every group. With None, each group's autoscaler finds its size."""
        self.live: dict[int, Group] = {}
        """The group of each live attempt, by the id of its trial."""
        self._autoscalers: dict[int, Autoscaler] = {}
        self._size_findings = SizeFindings(self._least)
        self._pinned: dict[int, CheckpointRecord] = {}
        """The checkpoint that each group starts from, if retention could otherwise remove it."""
        self._routed: list[Command] = []
        """The commands for the driver. Each `ToAttempt` here is addressed to one process."""

        self._census = Census()
        self._feed = state.new_feed()
        """Tells which groups have changed since the census saw them."""
        self._unadjusted: set[int] = set()
        """The groups that have had an event or a command since the last call of `adjust`."""
        self._may_have_requests: dict[int, Group] = {}

    @property
    def deadline(self) -> float:
        """When `adjust` must be called next."""
        return self._current_census().by_deadline.lowest_key(default=math.inf)

    @property
    def processes(self) -> int:
        return self._current_census().processes

    def _note_change(self, group: Group) -> None:
        group.trial.touch()
        self._unadjusted.add(group.trial.id)
        self._may_have_requests[group.trial.id] = group

    # Events go up.

    def receive(self, event: AttemptEvent, now: float) -> AttemptEvent | None:
        """Take in a process's event. Returns the attempt's event that follows from it, if any."""
        group = self.live.get(event.trial)
        if group is None:
            return None
        passed_on = group.receive(event, now)
        if not isinstance(event, RankReported):  # Such a report is only recorded.
            self._note_change(group)
        if isinstance(event, AttemptEnded):
            self._return_vacant_loans(group)
        if isinstance(passed_on, Heartbeat):
            self._autoscalers[event.trial].note_heartbeat(group.ranks, passed_on)
        elif isinstance(passed_on, AttemptEnded):
            self._remove_group(event.trial)
        return passed_on

    def next_request(self) -> AttemptEvent | None:
        """Returns a step or a call of `bw.suggest` that the core is to answer now, if any."""
        for trial_id, group in list(self._may_have_requests.items()):
            if (request := group.next_request()) is not None:
                return request
            del self._may_have_requests[trial_id]
        return None

    def _remove_group(self, trial_id: int) -> None:
        del self.live[trial_id]
        del self._autoscalers[trial_id]
        self._census.remove(trial_id)
        self._unadjusted.discard(trial_id)
        if trial_id in self._pinned:
            self._retention.release(self._pinned.pop(trial_id))

    # Commands go down.

    def route_commands(self, now: float) -> None:
        """Give each command that the core has addressed to an attempt to that attempt's group."""
        for command in self._state.outbox.drain():
            if isinstance(command, Launch):
                self._start_group(command)
            elif not isinstance(command, ToAttempt):
                self._routed.append(command)
            elif command.trial in self.live:
                group = self.live[command.trial]
                if isinstance(command, HeartbeatReply) and self._common_size is None:
                    command.again |= self._autoscalers[command.trial].needs_heartbeats(group.ranks)
                group.pass_down(command, now)
                self._note_change(group)

    def drain(self) -> list[Command]:
        """Returns all the commands for the driver that have been collected since the last call."""
        commands = self._routed + self._state.outbox.drain()
        self._routed.clear()  # The groups append to this very list.
        return commands

    def _start_group(self, launch: Launch) -> None:
        trial = self._state.trials[launch.trial]
        allocation = self._pool.allocation_of(trial.id)
        size = self._starting_size()
        while len(allocation.workers) < size:
            if not self._pool.grow(trial.id):
                break
        if launch.checkpoint and (launch.own_checkpoint or trial.parent is not None):
            # The leader waits for nobody. It may have saved newer checkpoints before another rank
            # has read this one.
            self._retention.pin(launch.checkpoint)
            self._pinned[trial.id] = launch.checkpoint

        group_class = ParameterServerGroup if self._settings.servers else AllReduceGroup
        keep_checkpoint = partial(self._steps.checkpoint_saved, trial)
        group = group_class(self._state, launch, self._routed.append, keep_checkpoint)
        group.start(allocation)
        self.live[trial.id] = group
        self._autoscalers[trial.id] = self._new_autoscaler(size)
        self._note_change(group)

    # Sizes.

    @property
    def initial_size(self) -> int:
        """The number of workers that a new group asks an engine for."""
        return self._common_size or self._least

    def _starting_size(self) -> int:
        """Returns the number of workers with which a new group starts, if there is room."""
        if self._common_size is not None or self._state.queue:
            return self.initial_size
        return self._size_findings.next_starting_size()

    def _new_autoscaler(self, size: int) -> Autoscaler:
        """A group that has started with fewer workers than `size` takes them on as they come."""
        # A size that came from measuring time would make an ordered run unrepeatable.
        most = self._least if self._settings.ordered else self._most
        # Only a group that starts small finds out whether each of its workers pays.
        return Autoscaler(size, most, self._size_findings if size == self._least else None)

    @property
    def workers_on_loan(self) -> int:
        """The number of workers that would make way for a trial that is due to run."""
        if self._common_size is not None:
            return 0
        return self._current_census().workers_on_loan

    def wanted_workers(self, may_try_more: bool) -> list[Resources]:
        """Returns the needs of the workers that the running groups would take on."""
        return self._current_census().wanted_workers(may_try_more)

    def resize(self, workers: int) -> None:
        """Give every group this size from now on, as far as the run's range of sizes allows."""
        self._common_size = min(max(workers, self._least), self._most)
        reason = f"{self._common_size} workers were asked for"
        self._state.outbox.log_decision(None, "resize", reason)
        for group in self.live.values():
            self._note_change(group)

    def adjust(self, now: float, awaits_a_trial: bool) -> None:
        """Bring each group nearer to its size, and abort the processes whose time has come.

        With `awaits_a_trial`, the searcher is choosing a trial for the free room, so none is lent.
        """
        state = self._state
        lacks_room = bool(state.queue) and len(state.allocated) < self._settings.parallel
        if lacks_room and self._common_size is None:
            self._recall_one_worker()
        for trial_id in sorted(self._unadjusted):
            group = self.live[trial_id]
            if group.is_open and state.ending is None:
                self._resize_group(group, now, may_borrow=False)
            group.trial.touch()
        self._unadjusted.clear()
        if state.ending is None and not (lacks_room or awaits_a_trial):
            self._lend_free_room(now)
        if now >= self.deadline:
            for trial_id in self._census.by_deadline.ids_up_to(now):
                self.live[trial_id].enforce_limits(now)
                self._note_change(self.live[trial_id])

    def _recall_one_worker(self) -> None:
        """Shrink the worst group that has a worker on loan, unless a worker is leaving already."""
        census = self._current_census()
        if census.lenders and not census.groups_with_a_worker_leaving:
            _, trial_id = census.lenders[-1]
            group = self.live[trial_id]
            self._autoscalers[trial_id].shrink_to(len(group.staying) - 1)
            self._note_change(group)

    def _lend_free_room(self, now: float) -> None:
        """Each group in turn either gets all the workers that it wants, or uses the room up."""
        while (trial_id := self._current_census().best_borrower(self._pool.room_for)) is not None:
            self._resize_group(self.live[trial_id], now, may_borrow=True)
            self.live[trial_id].trial.touch()

    def _resize_group(self, group: Group, now: float, may_borrow: bool) -> None:
        trial_id = group.trial.id
        autoscaler = self._autoscalers[trial_id]
        if may_borrow and self._is_ready_to_grow(group):
            autoscaler.grow()

        size = self._common_size or autoscaler.size
        staying = group.staying
        for number in staying[size:]:
            group.abort_process(number, now)
        if not group.may_try_a_new_worker:
            return
        for _ in range(size - len(staying)):
            if may_borrow and not self._vacant_placements(group):
                self._pool.grow(trial_id)
            vacant = self._vacant_placements(group)
            if not vacant:
                break
            group.add_worker(vacant[0])

    def _is_ready_to_grow(self, group: Group) -> bool:
        autoscaler = self._autoscalers[group.trial.id]
        if self._common_size is not None or not autoscaler.wants_more:
            return False
        return len(group.ranks) == len(group.workers) == autoscaler.size

    def _vacant_placements(self, group: Group) -> list[Placement]:
        """Returns the room for workers that the group's trial holds and no process uses."""
        held = Counter(self._pool.allocation_of(group.trial.id).workers)
        used = Counter(process.placement for process in group.workers.values())
        return list((held - used).elements())

    def _return_vacant_loans(self, group: Group) -> None:
        trial_id = group.trial.id
        on_loan = len(self._pool.allocation_of(trial_id).workers) - self._least
        if on_loan > 0:
            for placement in self._vacant_placements(group)[:on_loan]:
                self._pool.give_back(trial_id, placement)

    # The census.

    def _current_census(self) -> Census:
        for trial in self._feed.take():
            if trial.id in self.live:
                self._census.update(trial.id, self._facts_of(self.live[trial.id]))
        return self._census

    def _facts_of(self, group: Group) -> GroupFacts:
        trial = group.trial
        autoscaler = self._autoscalers[trial.id]
        allocation = self._pool.allocation_of(trial.id)
        size = self._common_size or autoscaler.size
        workers = len(group.workers)
        staying = len(group.staying)
        is_open = group.is_open
        takes_workers = is_open and group.may_try_a_new_worker
        is_short = takes_workers and staying < size
        lacking = size - len(allocation.workers)
        wants_more = self._common_size is None and autoscaler.wants_more
        return GroupFacts(
            need=(allocation.need.cpus, allocation.need.gpus),
            processes=len(group.processes),
            deadline=group.deadline,
            loss=self._state.loss(trial),
            workers_on_loan=max(workers - self._least, 0),
            can_spare_a_worker=is_open and staying > self._least,
            has_a_worker_leaving=staying < workers,
            would_borrow=is_short or (is_open and self._is_ready_to_grow(group)),
            workers_lacking=max(lacking, 0) if takes_workers else 0,
            would_try_one_more=takes_workers and wants_more and lacking >= 0,
        )
