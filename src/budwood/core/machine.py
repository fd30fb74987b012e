"""The core's one door: `handle` takes an event and the time, and returns commands.

With `ordered`, the seated trials take turns, and an event waits until its trial is first in line.
The line is part of the record. After a crash, trials first redo the steps since their checkpoints,
out of turn and with no algorithm asked, and the run then goes on exactly as it would have.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from budwood.core.ending import Ending
from budwood.core.groups.manager import GroupManager
from budwood.core.plan import Plan
from budwood.core.resources.allocator import Allocator
from budwood.core.retention.repair import Findings, repair
from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.state import PastReport, RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.factory import TrialFactory
from budwood.core.trials.lifecycle import Lifecycle
from budwood.core.trials.retraining import Retraining
from budwood.core.view import RunView
from budwood.protocol import causes
from budwood.protocol.commands import Announce, Command, SuggestReply, WriteReport
from budwood.protocol.events import (
    AttemptEnded,
    AttemptEvent,
    AttemptStarted,
    CapacityChanged,
    CheckpointSaved,
    DriverStalled,
    Event,
    Heartbeat,
    HostLost,
    Interrupted,
    MonitorReported,
    Resized,
    StepReported,
    SuggestRequest,
    Tick,
    TransferDelayed,
    WarningIssued,
    WeightsInherited,
)
from budwood.protocol.hosts import Demand
from budwood.protocol.records import (
    DRIVER_KILLED,
    EVALUATIONS,
    TrialRecord,
)

_FEW, _CHECKS_A_SECOND = 64, 2000
"""With more attempts than the first, their limits are checked at this rate, not at each event."""


class Core:
    def __init__(
        self,
        plan: Plan,
        now: float,
        trials: Iterable[TrialRecord] = (),
        reports: Iterable[PastReport] = (),
        findings: Findings | None = None,
    ) -> None:
        """`trials` and `reports` are what the record holds, if the run is being continued."""
        self.plan = plan
        trials = list(trials)
        repairs = repair(trials, findings) if findings else []
        self.state = RunState(plan, trials, reports)
        for command in repairs:
            self.state.emit(command)
        self.view = RunView(self.state)
        self._panel = SchedulerChain(self.state, self.view)
        self._life = Lifecycle(self.state, self._panel)
        self._intake = TrialFactory(self.state, self.view, self._life.retention)
        self.live = self._life.live
        self.groups = GroupManager(self.state, self._life) if plan.workers else None
        self.seating = Allocator(self.state, self._life, self.groups)
        self._retraining = Retraining(self.state, self._life)
        self._time_zero = now - plan.seconds_spent
        self._out_of_time = self._time_zero + plan.seconds
        self._end_of_grace: float | None = None
        self._has_limits = min(plan.timeout, plan.step_timeout) < math.inf or plan.watches_pace
        self._warnings: set[str] = set()
        self._is_interrupted = False
        self._all_busy, self._next_check = False, now
        plan.searcher.start(self.view._for("start"))
        for scheduler in plan.schedulers:
            scheduler.start(self.view)
        self._take_over()

    @property
    def ending(self) -> Ending | None:
        """Why the run is over, once it is."""
        return None if self.live or self._retraining.is_waiting else self._life.ending

    def demand(self) -> Demand:
        """What the run would use of a cluster."""
        if self._retraining.is_waiting:
            return Demand(self._retraining.wanted(), self._life.pool.free)
        return self.seating.demand()

    @property
    def deadline(self) -> float:
        """When the core needs a `Tick`, if nothing happens before."""
        soonest = self._out_of_time if self._end_of_grace is None else self._end_of_grace
        if self.groups:
            soonest = min(soonest, self.groups.deadline)
        if not self._watches_clocks:
            return soonest
        if len(self.live) > _FEW:
            return min(soonest, self._next_check)
        return min([soonest, *(live.deadline(self.plan) for live in self.live.values())])

    @property
    def _watches_clocks(self) -> bool:
        return self._has_limits or self._end_of_grace is not None

    @property
    def processes(self) -> int:
        groups = self.groups.live.values() if self.groups else None
        return len(self.live) if groups is None else sum(len(g.processes) for g in groups)

    def handle(self, event: Event, now: float) -> list[Command]:
        if self.groups is None:
            self._handle(event, now)
            return self.state.drain()
        was_retraining = self._retraining.has_begun
        heard: Event | None = event
        if isinstance(event, AttemptEvent):
            heard = self.groups.receive(event, now) or Tick()
        elif isinstance(event, Resized):
            self.groups.resize(event.workers)
        while heard is not None:
            self._handle(heard, now)
            heard = self.groups.route(now)
        commands = self.groups.finish(now)
        return self._retraining.without_reports(commands) if was_retraining else commands

    def _handle(self, event: Event, now: float) -> None:
        self.state.seconds = now - self._time_zero
        if isinstance(event, AttemptEvent):
            live = self.live.get(event.trial)
            if live is not None and live.accepts(event):
                self._receive(live, event, now)
        elif isinstance(event, Interrupted):
            self._is_interrupted = True
            self._life.end_run(
                Ending("storage" if event.by_storage else "interrupted", event.reason)
            )
        elif isinstance(event, CapacityChanged | HostLost):
            self.seating.change(event)
            self._all_busy = False
        elif isinstance(event, DriverStalled):
            for live in self.live.values():
                live.excuse(event.seconds, now)
        if self._retraining.has_begun:
            self._retrain(event, now)
            return
        if now >= self._out_of_time:
            self._life.end_run(Ending("seconds", "the run's time is up"))
        if self._all_busy and not self._life.ending and not isinstance(event, AttemptEnded):
            if self._has_limits:
                self._enforce_limits(now)
            return
        self._fill()
        while self.plan.ordered and self._take_turn(now):
            self._fill()
        if self._life.ending and self._end_of_grace is None:
            self._end_of_grace = now + self.plan.grace
        self._enforce_limits(now)
        if not self.live and (self._life.ending or not self.seating.is_waiting):
            self._conclude()
        self._all_busy = self.groups is None and self._is_all_busy()

    def _retrain(self, event: Event, now: float) -> None:
        if isinstance(event, Interrupted):
            self._retraining.cancel(now)
        self._retraining.launch_next()
        self._enforce_limits(now)

    def _is_all_busy(self) -> bool:
        """Nothing can start until an attempt ends, which spares each step the search for work."""
        all_run = bool(self.live) and len(self.live) == len(self.state.seated)
        return all_run and not (self.plan.ordered or self.seating.free_seats())

    def _take_over(self) -> None:
        """Pick up the trials that an earlier driver left behind, or that new settings reopen."""
        state, life = self.state, self._life
        lost_their_end = {trial.id for trial in state.trials if self._may_have_lost_its_end(trial)}
        for trial in state.trials:
            if trial.status == "running":
                life.park(trial, DRIVER_KILLED)
            elif self.plan.population and trial.id not in state.members:
                continue
            elif trial.status == "failed" and self.plan.retry_failed:
                self._reopen(trial, "it is run again after a failure")
            elif trial.cause is causes.Cause.REACHED_MAX_STEPS and trial.status == "completed":
                point = trial.restart_point
                can_go_on = (point and point.step == trial.reached) or trial.id in lost_their_end
                if can_go_on and trial.reached < (self.plan.max_steps or math.inf):
                    self._reopen(trial, "max_steps was raised")
                    trial.reopened_at = trial.step
        steps_left = self.plan.total_steps - state.steps_done  # The budget may have been lowered.
        for trial in list(state.queue.values()):
            trial.granted = trial.granted and steps_left > 0
            steps_left -= trial.granted
            if trial.ruling and life.can_carry_out(trial):
                life.settle(trial, trial.ruling.status, trial.ruling.reason)
        life.ask_whether_to_end()
        life.retention.sweep()

    def _may_have_lost_its_end(self, trial: TrialRecord) -> bool:
        """Whether the run would keep the trial's last checkpoint, which may have been damaged."""
        if not (trial.may_lack_checkpoint and trial.resumable):
            return False
        if trial.restart_point is not None:
            return True
        return trial.heritage is None and self._life.retention.in_contention(trial)

    def _reopen(self, trial: TrialRecord, reason: str) -> None:
        point = trial.restart_point
        step = point.step if point else trial.first_step
        self.state.steps_done -= trial.reached - step
        trial.reached, trial.error, trial.restarts, trial.retries = step, None, 0, 0
        trial.returned = False
        self.state.enqueue(trial)
        self.state.move(trial, "pending", reason)
        self.state.decided(trial, "reopen", reason)

    def _receive(self, live: LiveAttempt, event: AttemptEvent, now: float) -> None:
        if isinstance(event, AttemptStarted):
            live.began = live.heard = live.attempt.began = now
            live.attempt.members = event.members
            self.state.touch(live.trial)
            return
        if isinstance(event, TransferDelayed):
            live.excuse(event.seconds if live.held is None else 0, now)
            return
        if live.attempt.is_retraining:
            self._retraining.receive(live, event, now)
            return
        if live.must_rewind and isinstance(event, StepReported) and not live.ending:
            if self._life.put_off_rewinding(live, event):
                live.heard = now
                return
            self._life.rewind(live)
        if isinstance(event, CheckpointSaved):
            if live.must_rewind:
                self._life.rewind(live)
            self._life.saved(live.trial, event.checkpoint)
            return
        if isinstance(event, Heartbeat):
            self._life.pulsed(live, event.in_step)
            return
        if isinstance(event, WeightsInherited | WarningIssued | MonitorReported):
            self._take_note(live.trial, event)
            return
        if live.held is not None:  # The worker died while it waited for its turn.
            self._life.drop(live.held)
            live.held = None
        if live.ending and not isinstance(event, AttemptEnded):
            self._life.turn_away(live, event)
        elif self.plan.ordered and self._needs_turn(live, event):
            live.held, live.held_since = event, now
        else:
            self._apply(live, event, now)

    def _take_note(
        self, trial: TrialRecord, event: WeightsInherited | WarningIssued | MonitorReported
    ) -> None:
        if isinstance(event, MonitorReported):
            self.state.emit(
                WriteReport(trial.id, event.attempt, event.sequence, event.report, EVALUATIONS)
            )
        elif isinstance(event, WarningIssued) and event.text not in self._warnings:
            self._warnings.add(event.text)
            self.state.emit(Announce("warning", trial, text=event.text))
        elif isinstance(event, WeightsInherited) and trial.heritage:
            trial.heritage.taken = event.taken
            self.state.touch(trial)

    def _needs_turn(self, live: LiveAttempt, event: AttemptEvent) -> bool:
        if isinstance(event, AttemptEnded) and self._life.will_run_again(live, event):
            return False
        return not live.behind

    def _apply(self, live: LiveAttempt, event: AttemptEvent, now: float) -> None:
        if self.plan.watches_pace and isinstance(event, StepReported):
            live.pace.note(live.trial.step, now - live.heard)
        live.heard = now
        if isinstance(event, StepReported):
            self._life.stepped(live, event)
        elif isinstance(event, AttemptEnded):
            self._life.ended(live, event, now)
            self.seating.is_sated = False
        elif isinstance(event, SuggestRequest):
            known = len(live.trial.suggested)
            value = self._intake.answer(live.trial, event.name, event.distribution)
            self.state.emit(SuggestReply(event.trial, event.attempt, value))
            # Only a new choice uses up a turn: a later attempt does not ask for known ones.
            if self.plan.ordered and len(live.trial.suggested) > known:
                self.state.seat(live.trial)

    @property
    def _out_of_step(self) -> bool:
        """The view is not yet what it would be in an unbroken ordered run."""
        if not self.plan.ordered:
            return False
        if self._catching_up or self.seating.holds_order_up:
            return True
        return self._life.ending is not None and any(
            trial.step < trial.reached for trial in self.state.seated.values()
        )

    def _take_turn(self, now: float) -> bool:
        """Apply the event whose turn it is, if it has come."""
        ending = self._life.ending
        if ending is None or ending.kind in ("interrupted", "seconds"):
            line = (self.live.get(t) for t in self.state.seated if ending or t in self.live)
            first = next(line, None)
        else:
            first = next((live for live in self.live.values() if live.ruled), None)
        if first is None or (ending and self._out_of_step and not self._catching_up):
            self._dismiss_waiting(now)
            return False
        if first.held is None or self._out_of_step:
            return False
        event, first.held = first.held, None
        first.began += now - first.held_since
        self._apply(first, event, now)
        return True

    @property
    def _catching_up(self) -> bool:
        return any(live.behind or (live.suspended and not live.held) for live in self.live.values())

    def _dismiss_waiting(self, now: float) -> None:
        """The run is ending and these turns will never come: the events are had again later."""
        for live in list(self.live.values()):
            event, live.held = live.held, None
            if event is not None:
                self._life.turn_away(live, event)
            if isinstance(event, AttemptEnded):
                self._life.close(live, "obeyed", now)
                self._life.park(live.trial, self._life.halt_reason)

    def _fill(self) -> None:
        """Use the free resources: for trials that are due, then resumed ones, then new ones."""
        state, life = self.state, self._life
        # An ordered run that is cut short still seats trials, as its later turns depend on them.
        while not life.ending or (self.plan.ordered and life.ending.kind != "broken"):
            self.seating.seat_queue()
            self._launch_seated()
            if self._out_of_step or (life.ending and life.ending.kind in ("scheduler", "storage")):
                break
            while (trial := life.retention.least_promising()) is not None:
                reason = f"the least promising of more than max_paused={self.plan.max_paused}"
                state.decided(trial, "stop", reason)
                life.settle(trial, "stopped", f"{trial.reason}; then {reason}")
            room = self._room()
            if not room or not self._use(room):
                break

    def _launch_seated(self) -> None:
        life, live, counts_steps = self._life, self.live, self.plan.total_steps < math.inf
        seated = self.state.seated.items()
        for trial in [
            t for n, t in seated if n not in live or (counts_steps and live[n].suspended)
        ]:
            may_run = trial.ruling or life.grant_step(trial)
            is_ready = trial.id not in self.live and self.seating.can_launch(trial)
            if may_run and is_ready and not life.ending:
                life.launch(trial)

    def _room(self) -> int:
        """How many more trials could start now."""
        seats, life = self.seating.room(), self._life
        if not seats or not life.step_is_free() or (self.live and life.failures.in_doubt):
            return 0
        return seats

    def _use(self, room: int) -> bool:
        """Queue a trial: on a scheduler's word, or else the searcher's."""
        if culprit := self._life.failures.stranded_population():
            self._life.end_run(Ending("broken", "no member could go on", culprit))
            return False
        state, decision = self.state, self._panel.on_room()
        if decision is None and self._intake.create(room):
            return True
        if decision is None and state.paused and not self.plan.population:
            decision = self._panel.on_room(is_dry=True)
        if decision is None:
            return False
        paused = None if decision.trial is None else state.paused.get(decision.trial)
        if decision.suggestion is not None:
            new = self._intake.start(decision.suggestion, decision.trial)
            if new and paused:
                self._life.settle(paused, "stopped", causes.replaced(new.id, decision.reason).text)
            self._life.retention.sweep()
            return new is not None
        if paused is None:
            self._intake.dry_reason = decision.reason
            return False
        state.decided(paused, "resume", decision.reason)
        state.enqueue(paused)
        return True

    def _enforce_limits(self, now: float) -> None:
        grace_is_over = self._end_of_grace is not None and now >= self._end_of_grace
        if grace_is_over:
            self._end_of_grace = math.inf
        elif not self._watches_clocks or (len(self.live) > _FEW and now < self._next_check):
            return
        self._next_check = now + len(self.live) / _CHECKS_A_SECOND
        for live in self.live.values():
            if now >= live.deadline(self.plan):
                breach = None if live.aborted else live.broken_limit(self.plan, now)
                self._life.abort(live, now, breach)
            elif grace_is_over and not live.aborted and not isinstance(live.held, AttemptEnded):
                self._life.abort(live, now)

    def _conclude(self) -> None:
        state, life = self.state, self._life
        if state.trials and state.counts["failed"] == len(state.trials):
            reason = f"all {len(state.trials)} trials failed" if len(state.trials) > 1 else ""
            life.end_run(Ending("broken", reason or "the only trial failed", state.trials[-1]))
        elif state.members and all(t.status == "failed" for t in state.members.values()):
            life.end_run(Ending("broken", "every member failed", state.trials[max(state.members)]))
        elif culprit := life.failures.only_failed():
            life.end_run(Ending("broken", "every trial of the changed function failed", culprit))
        spent = state.steps_done >= self.plan.total_steps
        life.end_run(Ending("finished", life.halt_reason if spent else self._intake.dry_reason))
        assert life.ending is not None
        if self._is_interrupted or life.ending.kind == "storage":
            self._retraining.leave_for_the_next_call()
        else:
            self._retraining.begin()
        if self._retraining.has_begun:
            self._end_of_grace = math.inf  # The grace was for the attempts of the run proper.
            self._retraining.launch_next()
