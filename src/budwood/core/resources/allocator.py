"""Giving trials their resources, while hosts come and go.

A trial keeps its seat when its host is lost. It is then *displaced*, and comes before the queue.
"""

from __future__ import annotations

import math
from itertools import islice

from budwood.core.groups.manager import GroupManager
from budwood.core.resources.pool import Pool, why_it_cannot_fit
from budwood.core.state import RunState
from budwood.core.trials.lifecycle import Lifecycle
from budwood.protocol.events import CapacityChanged, HostLost
from budwood.protocol.hosts import Demand, Host
from budwood.protocol.records import Resources, TrialRecord

_ANY_ROOM = Resources(cpus=0.01)
_AHEAD = 16
"""The seats that a run with no `parallel` asks for, beyond those that it has."""
_QUEUED = 4
"""Trials that are made ahead, where only a configuration tells what to ask an engine for."""


class Allocator:
    def __init__(self, state: RunState, life: Lifecycle, groups: GroupManager | None) -> None:
        self._state, self._plan, self._life, self._groups = state, state.plan, life, groups
        self._pool, self._least = life.pool, state.plan.workers[0] if state.plan.workers else 1
        self._displaced: dict[int, TrialRecord] = {}
        self._asks_ahead = callable(state.plan.resources) and not state.plan.hosts
        self._usual = _ANY_ROOM if callable(state.plan.resources) else state.plan.resources
        self.is_sated = False
        """It had room to spare, and no attempt has ended since."""
        self.holds_order_up = state.plan.ordered and not state.plan.hosts
        """An ordered run depends on its number of seats, so it takes no turn while it lacks one."""

    def change(self, event: CapacityChanged | HostLost) -> None:
        plan, pool = self._plan, self._pool
        if isinstance(event, HostLost):
            self._displaced |= {n: self._state.trials[n] for n in pool.lose(event.host)}
        else:
            for host in event.hosts:
                pool.resize(host)
        if plan.ordered and plan.hosts:
            self.holds_order_up = len(pool.hosts) < len(plan.hosts)
        elif plan.ordered:
            whole = Pool(pool.hosts.values(), plan.servers)
            self.holds_order_up = whole.seats_for(self._usual, self._least) < plan.parallel

    def _take(self, trial: TrialRecord, need: Resources) -> bool:
        start = trial.restart_point or trial.origin
        return self._pool.take(trial.id, need, self._least, start.host if start else None)

    def _homeless(self) -> list[TrialRecord]:
        waiting = (t for t in self._displaced.values() if t.id not in self._life.live)
        return [trial for trial in waiting if trial.seated]

    def can_launch(self, trial: TrialRecord) -> bool:
        return trial.id not in self._displaced

    def _rehouse(self) -> bool:
        for trial in list(self._displaced.values()):
            if trial.id in self._life.live:
                continue  # A group may outlive the loss.
            if trial.seated and not self._pool.has_all(trial.id, self._least):
                # Or two groups might each hold half of what one needs.
                self._pool.release(trial.id)
                if not self._take(trial, self._state.need(trial)):
                    continue
            del self._displaced[trial.id]
        return not self._homeless()

    def seat_queue(self) -> None:
        state, plan = self._state, self._plan
        if self._displaced and not self._rehouse():
            return
        passed_over = 0
        while len(state.queue) > passed_over and len(state.seated) < plan.parallel:
            trial = next(islice(state.queue.values(), passed_over, None))
            need = self._state.need(trial)
            reason = callable(plan.resources) and why_it_cannot_fit(
                need, plan.hosts, self._least, plan.servers
            )
            if reason:
                self._life.settle(trial, "failed", reason)
            elif not self._life.find_start(trial):
                reason = f"it has no checkpoint left, and that of trial {trial.parent} is gone too"
                self._life.settle(trial, "failed", reason)
            elif self._take(trial, need):
                trial.seat = state.free_seat(trial.seat)
                state.seat(trial)
            elif self._asks_ahead and passed_over < _AHEAD:
                passed_over += 1  # The engine holds its place in line.
            else:
                break

    def room(self) -> int:
        """How many more trials to ask the algorithms for."""
        state = self._state
        if self._asks_ahead:
            return int(len(state.queue) < min(self._plan.parallel - len(state.seated), _QUEUED))
        # With no host at all, one is still asked for: the answer may be that the run is over.
        return 0 if state.queue else self.free_seats() or int(not state.seated)

    def free_seats(self) -> int:
        plan = self._plan
        if (free := plan.parallel - len(self._state.seated)) < 1:
            return 0
        if self._displaced and self._homeless():
            return 0
        on_loan = self._groups.on_loan if self._groups else 0
        return int(min(self._pool.seats_for(self._usual, self._least, on_loan), free))

    @property
    def is_waiting(self) -> bool:
        """With nothing running: whether there is work that only lacks a host."""
        state = self._state
        return bool(self.holds_order_up or self._homeless() or (state.queue and not state.seated))

    def demand(self) -> Demand:
        plan, spare = self._plan, self._pool.free
        if plan.ordered and not self.holds_order_up:
            return Demand([], {name: Host(name, 0) for name in spare})
        if self._life.ending:
            return Demand([], spare)
        self.is_sated |= not self._state.queue and self.free_seats() > 0
        workers, wanted = self._groups.first_size if self._groups else 1, []
        for need in self._seats_wanted():
            wanted += [need] * workers + [Resources(need.cpus)] * plan.servers
        if self._groups:
            wanted += self._groups.wanted(self.is_sated)
        return Demand(wanted, spare, self.holds_order_up)

    def _seats_wanted(self) -> list[Resources]:
        state, plan = self._state, self._plan
        free = _AHEAD if plan.parallel == math.inf else int(plan.parallel) - len(state.seated)
        if plan.ordered:
            lacking = sum(not self._pool.has_all(trial, self._least) for trial in state.seated)
            return [self._usual] * (free + lacking)
        trials = [*self._homeless(), *islice(state.queue.values(), free)]
        needs = [self._state.need(trial) for trial in trials]
        if self.is_sated or self._asks_ahead:
            return needs
        # The algorithms are asked only once there is room, so this is what they might start.
        left = plan.trials - len(state.trials) + len(state.paused)
        members = (plan.population or math.inf) - len(state.seated) - len(state.queue)
        return needs + [self._usual] * int(min(free - len(state.queue), left, members))
