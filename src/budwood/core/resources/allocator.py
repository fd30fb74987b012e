"""Giving trials their slots, while hosts come and go.

A *slot* is the room for one trial: its least number of workers, and its servers. A trial keeps its
slot when its host is lost. The trial is then *displaced*, and gets new room before the queue does.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING

from budwood.core.resources.pool import Pool, why_it_cannot_fit
from budwood.core.state import RunState
from budwood.core.trials.launcher import Launcher
from budwood.core.trials.settlement import Settlement
from budwood.core.trials.starting_points import StartingPoints
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.hosts import Demand, Host
from budwood.protocol.records import Resources

if TYPE_CHECKING:
    from budwood.core.groups.manager import GroupManager

_ANY_ROOM = Resources(cpus=0.01)
"""This stands for the need of a trial that is not yet made, if needs depend on configurations."""
_SLOTS_ASKED_AHEAD = 16
"""The slots that a run with no `parallel` asks an engine for, beyond the slots that it has."""
_TRIALS_MADE_AHEAD = 4
"""The trials that are queued ahead, if only a configuration tells what to ask an engine for."""


class Allocator:
    """Gives queued trials their slots, and tells an engine what more the run could use."""

    def __init__(
        self,
        state: RunState,
        pool: Pool,
        starting_points: StartingPoints,
        launcher: Launcher,
        settlement: Settlement,
        groups: GroupManager | None,
    ) -> None:
        self._state = state
        self._settings = settings = state.settings
        self._pool = pool
        self._starting_points = starting_points
        self._live = launcher.live
        self._settlement = settlement
        self._groups = groups
        self._least_workers = settings.least_workers
        self._usual_need = _ANY_ROOM if callable(settings.resources) else settings.resources
        self._makes_trials_ahead = callable(settings.resources) and not settings.hosts
        self._why_it_cannot_fit = lru_cache(maxsize=256)(self._find_misfit)
        self._empty_pool = Pool((), settings.servers)
        """The hosts that an engine has granted to an ordered run, with no trial on them."""
        self._feed = state.new_feed()
        self._has_lost_a_host = False
        self._displaced: dict[int, TrialState] = {}
        """The trials that have a slot, but neither an attempt nor the room for one."""
        self._has_had_spare_room = False
        """The run had a slot that it found no use for, and no attempt has ended since."""
        self.lacks_slots_for_order = settings.ordered and not settings.hosts
        """An ordered run depends on its number of slots, so it takes no turn while it lacks one."""

    # Hosts come and go.

    def change_capacity(self, hosts: tuple[Host, ...]) -> None:
        for host in hosts:
            self._pool.resize(host)
            if self._settings.ordered:
                self._empty_pool.resize(host)
        self._check_slots_for_order()

    def lose_host(self, name: str) -> None:
        self._has_lost_a_host = True
        for trial_id in self._pool.remove_host(name):
            self._state.trials[trial_id].touch()
        self._empty_pool.remove_host(name)
        self._check_slots_for_order()

    def _check_slots_for_order(self) -> None:
        settings = self._settings
        if not settings.ordered:
            return
        if settings.hosts:
            self.lacks_slots_for_order = len(self._pool.hosts) < len(settings.hosts)
        else:
            slots = self._empty_pool.slots_for(self._usual_need, self._least_workers)
            self.lacks_slots_for_order = slots < settings.parallel

    def is_displaced(self, trial: TrialState) -> bool:
        return trial.id in self._displaced

    @property
    def displaced_count(self) -> int:
        return len(self._displaced)

    def _place_displaced_trials(self) -> None:
        placed = []
        for trial in self._displaced.values():
            if not self._pool.slots_for(self._usual_need, self._least_workers):
                break
            if self._take_room(trial, self._state.need(trial)):
                placed.append(trial)
        for trial in placed:
            del self._displaced[trial.id]
            trial.touch()

    def _find_displaced_trials(self) -> None:
        for trial in self._feed.take():
            # A group may outlive the loss of a host, and is displaced only once it has ended.
            if trial.id in self._live or trial.id not in self._state.allocated:
                self._displaced.pop(trial.id, None)
            elif not self._pool.has_all(trial.id, self._least_workers):
                # If they kept what they have left, two groups might each hold half of one slot.
                self._pool.release(trial.id)
                self._displaced[trial.id] = trial

    # Giving out slots.

    def allocate_queue(self) -> None:
        """Give slots to the queued trials, in turn, for as long as there is room."""
        state = self._state
        if self._has_lost_a_host:
            self._find_displaced_trials()
        if self._displaced:
            self._place_displaced_trials()
            if self._displaced:
                return
        passed_over = 0
        while len(state.queue) > passed_over and len(state.allocated) < self._settings.parallel:
            trial = next(islice(state.queue.values(), passed_over, None))
            need = state.need(trial)
            if (problem := self._why_it_cannot_start(trial, need)) is not None:
                self._settlement.fail(trial, problem)
            elif self._take_room(trial, need):
                trial.set_slot(state.free_slot(preferred=trial.slot))
                state.put_last_among_allocated(trial)
            elif self._makes_trials_ahead and passed_over < _SLOTS_ASKED_AHEAD:
                passed_over += 1  # The trial's request keeps its place in line at the engine.
            else:
                break

    def _why_it_cannot_start(self, trial: TrialState, need: Resources) -> str | None:
        if callable(self._settings.resources):  # A fixed need was checked before the run began.
            misfit = self._why_it_cannot_fit(need.cpus, need.gpus)
            if misfit is not None:
                return misfit
        if not self._starting_points.ensure_start(trial):
            return f"it has no checkpoint left, and that of trial {trial.parent} is gone too"
        return None

    def _find_misfit(self, cpus: float, gpus: float) -> str | None:
        settings = self._settings
        need = Resources(cpus, gpus)
        return why_it_cannot_fit(need, settings.hosts, self._least_workers, settings.servers)

    def _take_room(self, trial: TrialState, need: Resources) -> bool:
        """The host that has the trial's checkpoint is preferred."""
        start = trial.restart_point or trial.origin
        near = start.host if start else None
        return self._pool.take(trial.id, need, self._least_workers, near)

    def free_slots(self) -> int:
        """Returns how many more trials would get a slot now."""
        allowed = self._settings.parallel - len(self._state.allocated)
        if allowed < 1 or self._displaced:
            return 0
        on_loan = self._groups.workers_on_loan if self._groups else 0
        fitting = self._pool.slots_for(self._usual_need, self._least_workers, on_loan)
        return int(min(fitting, allowed))

    def trials_to_ask_for(self) -> int:
        """Returns how many more trials the algorithms should be asked for."""
        state = self._state
        if self._makes_trials_ahead:
            allowed = self._settings.parallel - len(state.allocated)
            return 1 if len(state.queue) < min(allowed, _TRIALS_MADE_AHEAD) else 0
        if state.queue:
            return 0
        if not state.allocated:
            # Even with no host at all, one is asked for: the answer may be that the run is over.
            return max(self.free_slots(), 1)
        return self.free_slots()

    @property
    def is_waiting_for_room(self) -> bool:
        """True if there is work that only lacks a host. This is asked when nothing is running."""
        if self.lacks_slots_for_order or self._displaced:
            return True
        return bool(self._state.queue) and not self._state.allocated

    # What to ask an engine for.

    def note_spare_room(self) -> None:
        """Call this after all work that there is has been started."""
        if self._has_had_spare_room or self._state.queue or not self._asks_for_more:
            return
        self._has_had_spare_room = self.free_slots() > 0

    def note_attempt_ended(self) -> None:
        """The algorithms may have more work now that they know another result."""
        self._has_had_spare_room = False

    @property
    def _has_all_slots_for_order(self) -> bool:
        return self._settings.ordered and not self.lacks_slots_for_order

    @property
    def _asks_for_more(self) -> bool:
        return self._state.ending is None and not self._has_all_slots_for_order

    def demand(self) -> Demand:
        """Returns what more the run could use, and what it could give back. Nothing is changed."""
        spare = self._pool.free
        if self._has_all_slots_for_order:  # An ordered run keeps even the slots that are idle.
            return Demand([], {name: Host(name, 0) for name in spare})
        if self._state.ending is not None:
            return Demand([], spare)
        workers = self._groups.initial_size if self._groups else 1
        wanted = []
        for need in self._needs_of_wanted_slots():
            wanted += self._pool.needs_of_one_trial(need, workers)
        if self._groups:
            # A new trial has the first claim to more room, if the run may start one.
            may_try_more = self._has_had_spare_room or not wanted
            wanted += self._groups.wanted_workers(may_try_more)
        return Demand(wanted, spare, is_held_up=self.lacks_slots_for_order)

    def _needs_of_wanted_slots(self) -> list[Resources]:
        """Returns, for each slot that the run wants, what each of the slot's workers needs."""
        state = self._state
        settings = self._settings
        if settings.parallel == math.inf:
            open_slots = _SLOTS_ASKED_AHEAD
        else:
            open_slots = int(settings.parallel) - len(state.allocated)

        if settings.ordered:
            incomplete = [
                trial_id
                for trial_id in state.allocated
                if not self._pool.has_all(trial_id, self._least_workers)
            ]
            return [self._usual_need] * (open_slots + len(incomplete))

        waiting = [*self._displaced.values(), *islice(state.queue.values(), open_slots)]
        needs = [state.need(trial) for trial in waiting]
        if self._has_had_spare_room or self._makes_trials_ahead:
            return needs
        # The algorithms are asked only once there is room, so this counts what they might start.
        within_budget = settings.trials - len(state.trials) + len(state.paused)
        idle_members = (settings.population or math.inf) - len(state.allocated) - len(state.queue)
        possible = int(min(open_slots - len(state.queue), within_budget, idle_members))
        return needs + [self._usual_need] * possible
