"""The groups of a run: turning commands for attempts into commands for processes, and sizing them.

A trial's seat holds the least number of workers. Any more are on loan, and a trial that is due to
run gets them back.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

from budwood.core.groups.allreduce import AllReduceGroup
from budwood.core.groups.autoscale import Autoscaler
from budwood.core.groups.base import Group
from budwood.core.groups.parameter_server import ParameterServerGroup
from budwood.core.resources.pool import Share
from budwood.core.state import RunState
from budwood.core.trials.lifecycle import Lifecycle
from budwood.protocol.commands import Command, Launch, ToAttempt
from budwood.protocol.events import AttemptEnded, AttemptEvent, Heartbeat
from budwood.protocol.records import Resources


class GroupManager:
    def __init__(self, state: RunState, life: Lifecycle) -> None:
        self._state, self._life, self._pool = state, life, life.pool
        self._least, self._most = state.plan.workers or (1, 1)
        self._wanted = None if state.plan.measures_growth else self._most
        """The size for every group, unless each is to find its own."""
        self.live: dict[int, Group] = {}
        self._growth: dict[int, Autoscaler] = {}
        self._unpin: dict[int, Callable[[], None]] = {}
        self._ready: list[Command] = []

    def resize(self, workers: int) -> None:
        self._wanted = min(max(workers, self._least), self._most)
        self._state.decided(None, "resize", f"{self._wanted} workers were asked for")

    @property
    def deadline(self) -> float:
        return min((group.deadline for group in self.live.values()), default=math.inf)

    @property
    def on_loan(self) -> int:
        if self._wanted is not None:
            return 0
        return sum(max(len(group.workers) - self._least, 0) for group in self.live.values())

    @property
    def first_size(self) -> int:
        return self._wanted or self._least

    def wanted(self, has_no_other_use: bool) -> list[Resources]:
        """The workers that running groups would take on."""
        needs = []
        for trial, group in self.live.items():
            growth, holding = self._growth[trial], self._pool.held(trial)
            size = self._wanted or growth.size + (has_no_other_use and growth.wants_more)
            if group.is_open and group.failed_joins <= self._state.plan.restarts:
                needs += [holding.need] * (size - len(holding.workers))
        return needs

    def receive(self, event: AttemptEvent, now: float) -> AttemptEvent | None:
        """Returns what the rest of the core is to hear of a process's event."""
        if (group := self.live.get(event.trial)) is None:
            return None
        heard = self._apart(partial(group.receive, event, now))
        if isinstance(heard, Heartbeat):
            self._growth[event.trial].note(group.ranks, heard)
        if isinstance(event, AttemptEnded):
            on_loan = len(self._pool.held(event.trial).workers) - self._least
            for share in self._vacant(group)[: max(on_loan, 0)]:
                self._pool.give_back(event.trial, share)
        if isinstance(heard, AttemptEnded):
            del self.live[event.trial], self._growth[event.trial]
            self._unpin.pop(event.trial, lambda: None)()
        return heard

    def _vacant(self, group: Group) -> list[Share]:
        used = Counter(process.share for process in group.workers.values())
        return list((Counter(self._pool.held(group.trial.id).workers) - used).elements())

    def _apart(self, action: Callable[[], AttemptEvent | None]) -> AttemptEvent | None:
        """What a group emits is addressed already, so it must not come back to the group."""
        heard = action()
        self._ready += self._state.drain()
        return heard

    def route(self, now: float) -> AttemptEvent | None:
        """Pass on what the core has emitted. Returns the next question for the core, if any."""
        for command in self._state.drain():
            if isinstance(command, Launch):
                self._launch(command)
            elif not isinstance(command, ToAttempt):
                self._ready.append(command)
            elif group := self.live.get(command.trial):
                group.pass_down(command, now)
            self._ready += self._state.drain()
        for group in self.live.values():
            if question := self._apart(group.next_question):
                return question
        return None

    def _launch(self, launch: Launch) -> None:
        trial, holding = self._state.trials[launch.trial], self._pool.held(launch.trial)
        while len(holding.workers) < self.first_size and self._pool.grow(trial.id):
            pass
        if launch.checkpoint and (launch.own_checkpoint or trial.parent is not None):
            # Rank 0 waits for nobody, and may be far ahead before another has read it.
            self._unpin[trial.id] = self._life.retention.pin(trial, launch.checkpoint)
        kind = ParameterServerGroup if self._state.plan.servers else AllReduceGroup
        self.live[trial.id] = kind(self._state, launch, holding, partial(self._life.saved, trial))
        self._growth[trial.id] = Autoscaler(
            self._least, self._least if self._state.plan.ordered else self._most
        )

    def finish(self, now: float) -> list[Command]:
        """Resize the groups, enforce their limits, and give all the commands."""
        state = self._state
        is_wanted_back = bool(state.queue) and len(state.seated) < state.plan.parallel
        leaders = sorted(self.live.values(), key=lambda g: (state.loss(g.trial), g.trial.id))
        if is_wanted_back and self._wanted is None:
            self._recall(leaders)
        for group in leaders:
            if group.is_open and not self._life.ending:
                self._size(group, now, may_take=not is_wanted_back)
            group.enforce_limits(now)
        ready, self._ready = self._ready + state.drain(), []
        return ready

    def _recall(self, leaders: list[Group]) -> None:
        if all(len(group.staying) == len(group.workers) for group in leaders):
            for group in reversed(leaders):
                if group.is_open and len(group.staying) > self._least:
                    self._growth[group.trial.id].size = len(group.staying) - 1
                    return

    def _size(self, group: Group, now: float, may_take: bool) -> None:
        trial, growth = group.trial.id, self._growth[group.trial.id]
        need = self._pool.held(trial).need
        has_all = len(group.ranks) == len(group.workers) == growth.size
        if may_take and has_all and growth.wants_more and self._pool.room_for(need):
            growth.size += 1
        size = self._wanted or growth.size
        for member in group.staying[size:]:
            group.dismiss(member, now)
        while len(group.staying) < size and group.failed_joins <= self._state.plan.restarts:
            if not (self._vacant(group) or (may_take and self._pool.grow(trial))):
                break
            group.add(self._vacant(group)[0])
