"""The core's only entry point: `Core.handle` takes an event and the time, and returns commands."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from budwood.core.budgets import StepBudget
from budwood.core.ending import Ending, EndKind
from budwood.core.outbox import Outbox
from budwood.core.plan import Plan
from budwood.core.resources.allocator import Allocator
from budwood.core.resources.pool import Pool
from budwood.core.resources.slot_filler import SlotFiller
from budwood.core.retention.policy import Retention
from budwood.core.retention.repair import Findings, repair
from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.state import PastReport, RunState
from budwood.core.trials.attempt_events import AttemptEventHandler, unhandled
from budwood.core.trials.factory import TrialFactory
from budwood.core.trials.failures import FailureWatch
from budwood.core.trials.known_results import add_known_results
from budwood.core.trials.launcher import Launcher
from budwood.core.trials.lifecycle import Lifecycle
from budwood.core.trials.notes import take_callback_notes
from budwood.core.trials.ordering import TurnOrder
from budwood.core.trials.permits import Permits
from budwood.core.trials.rerun import start_over
from budwood.core.trials.retraining import Retraining
from budwood.core.trials.settlement import Settlement
from budwood.core.trials.stall_detector import StallDetector
from budwood.core.trials.starting_points import StartingPoints
from budwood.core.trials.steps import StepHandler
from budwood.core.trials.takeover import take_over
from budwood.core.trials.time_limits import TimeLimits
from budwood.core.trials.trial_state import TrialState
from budwood.core.view import ViewProvider
from budwood.protocol.causes import out_of_time
from budwood.protocol.commands import Command
from budwood.protocol.events import (
    AttemptEnded,
    AttemptEvent,
    AttemptStarted,
    CallbackNoted,
    CapacityChanged,
    Computed,
    DriverStalled,
    Event,
    Heartbeat,
    HostLost,
    Interrupted,
    RankReported,
    Resized,
    RevisionChanged,
    Tick,
)
from budwood.protocol.hosts import Demand
from budwood.protocol.records import TrialRecord

if TYPE_CHECKING:
    from budwood.core.groups.manager import GroupManager

_SHOW_NO_PROGRESS = (AttemptStarted, Heartbeat)
"""The algorithms learn nothing from these events, so the core does not ask them again."""


class Core:
    """The rules of one run. The driver changes the run only through `handle`.

    The core first applies the event. `AttemptEventHandler` applies the events of an attempt, and
    the methods in `_run_handlers` apply the events of the whole run. The core then starts any work
    that there is room for, aborts the attempts that took too long, and checks if the run is over.
    """

    def __init__(
        self,
        plan: Plan,
        now: float,
        records: Iterable[TrialRecord] = (),
        reports: Iterable[PastReport] = (),
        findings: Findings | None = None,
    ) -> None:
        """`records`, `reports` and `findings` are what the folder of a continued run holds."""
        self.plan = plan
        self._outbox = Outbox()
        trials = [TrialState.from_record(record, self._outbox) for record in records]
        if findings is not None:
            repair(trials, findings, self._outbox)
        if started_over := start_over(trials, plan, self._outbox):
            reports = (report for report in reports if report[0] not in started_over)
        self.state = state = RunState(plan, self._outbox, trials, reports)
        add_known_results(state, now)

        views = ViewProvider(state)
        schedulers = SchedulerChain(plan, state, views)
        step_budget = StepBudget(state)
        pool = Pool(plan.hosts, plan.servers)
        retention = Retention(state)
        starting_points = StartingPoints(state, retention)
        stall_detector = StallDetector()
        failures = FailureWatch(state)
        factory = TrialFactory(plan, state, views, retention)
        launcher = Launcher(state, pool, retention, starting_points, failures)
        settlement = Settlement(state, pool, retention, starting_points, failures)
        permits = Permits(state, schedulers, launcher.live)
        steps = StepHandler(
            state, schedulers, step_budget, retention, starting_points, failures, permits
        )
        lifecycle = Lifecycle(
            state, schedulers, retention, starting_points, launcher, steps, settlement
        )
        self.groups: GroupManager | None = None
        if plan.workers:
            from budwood.core.groups import manager  # Only runs with groups pay for this import.

            self.groups = manager.GroupManager(state, pool, retention, steps)
        allocator = Allocator(state, pool, starting_points, launcher, settlement, self.groups)
        turns = TurnOrder(state, launcher, lifecycle, settlement, allocator)
        retraining = Retraining(state, pool, retention, launcher)

        self.live = launcher.live
        """The attempts that have not ended, by their trial's id."""
        self._step_budget = step_budget
        self._failures = failures
        self._factory = factory
        self._suggestions = factory.suggestions
        self._allocator = allocator
        self._turns = turns
        self._retraining = retraining
        self._permits = permits
        self._time_limits = TimeLimits(state, launcher, stall_detector)
        self._slot_filler = SlotFiller(
            state,
            schedulers,
            step_budget,
            retention,
            failures,
            launcher,
            settlement,
            factory,
            allocator,
            turns,
        )
        self._attempt_events = AttemptEventHandler(
            state,
            launcher,
            steps,
            lifecycle,
            factory,
            allocator,
            turns,
            retraining,
            stall_detector,
            permits,
        )
        self._run_handlers: dict[type[Event], Callable[[Any, float], None]] = {
            Tick: self._tick,
            Interrupted: self._interrupted,
            CapacityChanged: self._capacity_changed,
            HostLost: self._host_lost,
            DriverStalled: self._driver_stalled,
            Resized: self._resized,
            RevisionChanged: self._revision_changed,
            Computed: self._computed,
        }

        self._began_at = now - plan.seconds_spent
        """The start of the run, moved forward by the time in which no driver was running."""
        self._out_of_time_at = self._began_at + plan.seconds
        self._was_interrupted = False
        self._cannot_start_more = False
        """True if no work can start until an attempt ends, room appears or the searcher answers."""

        plan.start_algorithms(views.for_question("start"))
        take_over(state, step_budget, retention, settlement)
        schedulers.end_run_if_asked()
        retention.sweep()

    # Queries for the driver. None of them changes the run.

    @property
    def ending(self) -> Ending | None:
        """Why the run is over. It is None for as long as any attempt is live or still to come."""
        if self.live or self._retraining.is_waiting:
            return None
        return self.state.ending

    @property
    def deadline(self) -> float:
        """The time at which the core needs a `Tick`, unless another event comes first."""
        deadline = self._time_limits.deadline
        if not self._time_limits.has_begun_grace:
            deadline = min(deadline, self._out_of_time_at)
        if self.groups is not None:
            deadline = min(deadline, self.groups.deadline)
        return deadline

    @property
    def processes(self) -> int:
        """The number of processes that the live attempts have."""
        return len(self.live) if self.groups is None else self.groups.processes

    def demand(self) -> Demand:
        """Returns how much more of a cluster the run could use, and how much it could give back."""
        if self._retraining.is_waiting:
            return self._retraining.demand()
        return self._allocator.demand()

    # Handling events.

    def handle(self, event: Event, now: float) -> list[Command]:
        """Take in an event, and return the commands that follow from it.

        Raises:
            TypeError: The core has no handler for this kind of event.
        """
        if isinstance(event, CallbackNoted):
            # No work follows from a note, which may come even after the run has ended.
            take_callback_notes(self.state.trials[event.trial], self.live.get(event.trial), event)
        elif self.groups is None:
            self._process(event, now)
        elif isinstance(event, RankReported):
            self.groups.receive(event, now)  # A follower's report is only recorded.
        else:
            self._process_through_groups(self.groups, event, now)
        if not self._cannot_start_more and not self._suggestions.is_waiting:
            self._allocator.note_spare_room()
        return self.take_commands()

    def take_commands(self) -> list[Command]:
        """Returns the commands collected so far. The driver needs this only if `handle` raises."""
        return self._outbox.drain() if self.groups is None else self.groups.drain()

    def _process_through_groups(self, groups: GroupManager, event: Event, now: float) -> None:
        """A group turns the events of its processes into the events of one attempt."""
        next_event: Event | None = event
        if isinstance(event, AttemptEvent):
            next_event = groups.receive(event, now) or Tick()
        if isinstance(event, AttemptEnded | Resized):
            self._cannot_start_more = False  # A worker that leaves may leave room behind.
        while next_event is not None:
            self._process(next_event, now)
            groups.route_commands(now)
            next_event = groups.next_request()
        groups.adjust(now, awaits_a_trial=self._suggestions.is_waiting)

    def _process(self, event: Event, now: float) -> None:
        self.state.set_time(now, seconds=now - self._began_at)
        if isinstance(event, AttemptEvent):
            self._attempt_events.receive(event, now)
        elif type(event) in self._run_handlers:
            self._run_handlers[type(event)](event, now)
        else:
            raise unhandled(event)

        if self._retraining.has_begun:
            self._retraining.launch_next()
            self._time_limits.enforce(now)
            return
        if now >= self._out_of_time_at:
            self.state.end_run(Ending(EndKind.OUT_OF_TIME, out_of_time().text))
        if self._may_bring_work(event):
            self._advance(now)
        else:
            self._time_limits.enforce(now)
        self._permits.recall_outdated()
        if isinstance(event, AttemptStarted):
            # Asking the searcher takes time. Waiting until now keeps it from delaying the launch.
            self._factory.ask_ahead()

    # The events of the whole run.

    def _tick(self, event: Tick, now: float) -> None:
        """A tick only advances the time, and `_process` checks the time after every event."""

    def _interrupted(self, event: Interrupted, now: float) -> None:
        self._was_interrupted = True
        self.state.end_run(Ending.interrupted(event))
        if self._retraining.has_begun:
            self._retraining.cancel(now)

    def _capacity_changed(self, event: CapacityChanged, now: float) -> None:
        self._allocator.change_capacity(event.hosts)
        self._cannot_start_more = False

    def _host_lost(self, event: HostLost, now: float) -> None:
        self._allocator.lose_host(event.host)
        self._cannot_start_more = False

    def _driver_stalled(self, event: DriverStalled, now: float) -> None:
        for live in self.live.values():
            live.excuse(event.seconds, now)

    def _resized(self, event: Resized, now: float) -> None:
        if self.groups is not None:  # A trial that is one process has no size to change.
            self.groups.resize(event.workers)

    def _revision_changed(self, event: RevisionChanged, now: float) -> None:
        self.state.revision = event.revision

    def _computed(self, event: Computed, now: float) -> None:
        self._suggestions.receive(event)
        self._cannot_start_more = False

    # What follows an event.

    def _may_bring_work(self, event: Event) -> bool:
        """Returns True if there may be new work to start after this event.

        That is always so in an ordered run, where any event may bring a waiting trial's turn.
        """
        if isinstance(event, AttemptEnded) or self.state.ending or self.plan.ordered:
            return True
        return not (self._cannot_start_more or isinstance(event, _SHOW_NO_PROGRESS))

    def _advance(self, now: float) -> None:
        """Start new work, apply the turns that are due, enforce time limits, and end if done."""
        self._slot_filler.fill()
        self._suggestions.drop_unused_answer()
        if self.plan.ordered:
            while (turn := self._turns.next_turn(now)) is not None:
                self._attempt_events.apply(turn.live, turn.event, now)
                self._slot_filler.fill()
        if self.state.ending is not None:
            self._time_limits.begin_grace(now)
        self._time_limits.enforce(now)
        if not self.live and (self.state.ending or not self._expects_more_work):
            self._conclude()
        self._cannot_start_more = self._waits_for_room_or_the_searcher()

    @property
    def _expects_more_work(self) -> bool:
        return self._suggestions.is_waiting or self._allocator.is_waiting_for_room

    def _waits_for_room_or_the_searcher(self) -> bool:
        if self.plan.ordered or not self.live:
            return False
        if len(self.live) + self._allocator.displaced_count < len(self.state.allocated):
            return False  # A trial has its slot, and waits for a step of `total_steps`.
        return self._suggestions.is_waiting or not self._allocator.free_slots()

    def _conclude(self) -> None:
        """Decide why the run ends, and begin retraining. No attempt is live, and none can start."""
        state = self.state
        if (broken := self._failures.ending_if_nothing_worked()) is not None:
            state.end_run(broken)
        if self._step_budget.is_spent:
            state.end_run(Ending(EndKind.FINISHED, state.halt_reason))
        else:
            state.end_run(self._slot_filler.why_idle)

        assert state.ending is not None
        if self._was_interrupted or state.ending.kind is EndKind.STORAGE:
            self._retraining.leave_for_the_next_call()
            return
        self._retraining.begin()
        if self._retraining.has_begun:
            self._time_limits.cancel_grace()
            self._retraining.launch_next()
