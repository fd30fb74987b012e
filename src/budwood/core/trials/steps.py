"""Taking in the steps and checkpoints of a running attempt, and replying to each step."""

from __future__ import annotations

import math

from budwood.core.algorithms import Decision
from budwood.core.budgets import StepBudget
from budwood.core.ending import EndKind
from budwood.core.retention.policy import Retention
from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.exactness import could_not_save, forget_mark_if_begun_anew
from budwood.core.trials.failures import FailureWatch
from budwood.core.trials.notes import release_waiting_notes
from budwood.core.trials.permits import Permits
from budwood.core.trials.starting_points import StartingPoints
from budwood.core.trials.trial_state import TrialState
from budwood.protocol import causes
from budwood.protocol.causes import Cause
from budwood.protocol.commands import Announce, Discard, StepReply, WriteReport
from budwood.protocol.events import AttemptEnded, StepReported
from budwood.protocol.records import CheckpointRecord, PendingDecision


class StepHandler:
    """Records each step, asks the schedulers about it, and tells the worker what to do next."""

    def __init__(
        self,
        state: RunState,
        schedulers: SchedulerChain,
        step_budget: StepBudget,
        retention: Retention,
        starting_points: StartingPoints,
        failures: FailureWatch,
        permits: Permits,
    ) -> None:
        self._state = state
        self._settings = state.settings
        self._outbox = state.outbox
        self._schedulers = schedulers
        self._step_budget = step_budget
        self._retention = retention
        self._starting_points = starting_points
        self._failures = failures
        self._permits = permits

    def step_reported(self, live: LiveAttempt, event: StepReported) -> None:
        trial = live.trial
        step = event.report.step
        is_new_step = step > trial.furthest_step
        is_redone = not is_new_step and live.is_redoing_steps
        # This depends on the trial's last score, so it must be known before the step is recorded.
        is_offer_due = self._settings.interval and step >= self._retention.next_offer_from(trial)

        release_waiting_notes(live)
        self._note_progress(trial, event, is_new_step)
        scored = self.record(trial, event)
        if event.is_left_unsaved and trial.score_step == trial.step:
            trial.note_missing_checkpoint()
        if is_offer_due and scored and not self._is_at_last_step(trial):
            self._retention.offer_current_state(trial)

        # The decisions about a step that is redone were made the first time, and those about a
        # step that does not wait were made with its permit.
        if not is_redone and (event.waits or self._schedulers.hears_every_step):
            self._decide(trial, scored, event.outlasts_max_steps)
            if scored:
                self._schedulers.end_run_if_asked()

        if event.waits:
            was_decided_anew = self._call_off_inexact_pause(trial)
            self._answer(live, can_save=event.can_save, uses_turn=is_new_step or was_decided_anew)
        else:
            self._follow_permitted_step(live)

    def _follow_permitted_step(self, live: LiveAttempt) -> None:
        """The worker has begun its next step without asking."""
        trial = live.trial
        if not self._step_budget.reserve_step(trial):
            # The recall has not reached the worker in time, and the budget is never overdrawn.
            self._permits.note_overrun(live)
            self._halt(live, is_within_budget=False)
        elif trial.decision is not None:  # A scheduler has decided before its own next look.
            self._permits.recall(live)

    def reply_again(self, live: LiveAttempt) -> None:
        """The attempt was told to save and pause, and its checkpoint lacks variables."""
        trial = live.trial
        is_called_off = self._call_off_inexact_pause(trial)
        if is_called_off and not live.is_aborted:
            live.note_pause_called_off()
            self._answer(live, can_save=True, uses_turn=True)
            return

        if is_called_off and trial.decision is None:
            # An aborted attempt cannot go on, so the trial keeps its slot for the next attempt.
            live.note_suspended()
            if self._settings.ordered:
                self._state.put_last_among_allocated(trial)
        self._outbox.emit(StepReply(trial.id, live.number, go_on=False))

    def _note_progress(self, trial: TrialState, event: StepReported, is_new_step: bool) -> None:
        state = self._state
        if is_new_step and trial.has_reserved_step:
            trial.release_reserved_step()
        if event.resumable != trial.resumable:
            trial.set_resumable(event.resumable)
        if event.max_steps is not None and event.max_steps != trial.max_steps:
            state.note_end_of_loop(trial, event.max_steps)
        steps_taken = event.report.step - trial.step
        if steps_taken > 0:
            seconds = event.report.step_seconds
            state.pause_cost.stepped(trial.id, state.seconds, steps_taken, seconds)
        self._starting_points.forget(trial)
        self._failures.note_step()

    def record(self, trial: TrialState, event: StepReported | AttemptEnded) -> bool:
        """Record the event's report and checkpoint. Returns True if the report has a score."""
        report = event.report
        scored = False
        has_news = report is not None and (bool(report.metrics) or report.step > trial.step)
        self._state.note_revision(trial, adds_work=has_news or event.checkpoint is not None)
        if report is not None and has_news:
            self._state.withdraw_closing_report(trial)
            scored = self._state.add_step(trial, report.step, report.metrics)
            self._outbox.emit(WriteReport(trial.id, event.attempt, event.sequence, report))
            if self._settings.announce_reports:
                self._outbox.emit(Announce("report", trial, report, event.attempt))
        if event.checkpoint is not None:
            self._retention.add(trial, event.checkpoint)
        return scored

    def checkpoint_saved(self, trial: TrialState, checkpoint: CheckpointRecord) -> None:
        """Take in a checkpoint that came with no report."""
        if checkpoint.step > trial.step:
            # The step's report came after the attempt was told to end, and so was not recorded.
            self._outbox.emit(Discard(checkpoint.id))
            return
        self._state.note_revision(trial, adds_work=True)
        if checkpoint.position.is_mid_step:
            trial.set_resumable(True)
        self._retention.add(trial, checkpoint)

    def _is_at_last_step(self, trial: TrialState) -> bool:
        return trial.step >= (self._state.last_step(trial.max_steps) or math.inf)

    # Deciding.

    def is_beyond_max_steps(self, trial: TrialState, event: StepReported) -> bool:
        """Returns True if the trial was let go on after `max_steps`, and has done another step."""
        max_steps = self._settings.max_steps or math.inf
        return max_steps <= trial.step < event.report.step

    def complete_at_max_steps(self, live: LiveAttempt) -> None:
        live.trial.set_decision(PendingDecision("completed", causes.reached_max_steps().text))
        live.note_told_to_end(by_decision=True)

    def _decide(self, trial: TrialState, scored: bool, outlasts_max_steps: bool) -> None:
        """Give the trial a pending decision, if `max_steps` or a scheduler calls for one.

        A function of unknown length goes on after step `max_steps`, as that may have been its last.
        """
        max_steps = self._settings.max_steps or math.inf
        is_longer = trial.step > max_steps or (trial.step == max_steps and outlasts_max_steps)
        if is_longer and trial.max_steps is None:
            trial.set_decision(PendingDecision("completed", causes.reached_max_steps().text))
        elif trial.decision is None and not self._state.loop_is_over(trial):
            decision = self._schedulers.after_step(trial, scored)
            if decision is not None:
                self._accept(trial, decision)

    def _accept(self, trial: TrialState, decision: Decision) -> None:
        """A trial that is to be paused but has no state to continue from is stopped."""
        if decision.action == "pause" and trial.resumable:
            trial.set_decision(PendingDecision("paused", decision.reason))
            self._outbox.log_decision(trial, "pause", decision.reason)
        elif decision.action == "pause" and self._settings.population:
            return  # A member that has shown no state yet may still be above its training loop.
        else:
            trial.set_decision(PendingDecision("stopped", decision.reason))
            self._outbox.log_decision(trial, "stop", decision.reason)

    def _call_off_inexact_pause(self, trial: TrialState) -> bool:
        """Decide anew if a pause would lose variables. Returns True if it would.

        Only the checkpoint of a pause tells the run that state is incomplete. Which other steps
        are saved depends on the clock, and the decisions of an ordered run must not.
        """
        if not self._needs_whole_state(trial) or trial.step < trial.furthest_step:
            return False
        checkpoint = trial.at_last_step
        if checkpoint is None or not checkpoint.unsaved:
            return False

        self._state.note_pause_called_off(trial)
        scored_steps = self._state.curves[trial.id].steps
        scored = bool(scored_steps) and scored_steps[-1] == trial.step
        decision = self._schedulers.after_step(trial, scored)
        why_no_pause = f"it cannot be paused, as {could_not_save(checkpoint.unsaved)}"
        if decision is None:
            trial.set_decision(None)
            self._outbox.log_decision(trial, "go on", why_no_pause)
        else:
            self._accept(trial, Decision.stop(f"{decision.reason}; {why_no_pause}"))
        return True

    def _needs_whole_state(self, trial: TrialState) -> bool:
        """Returns True if the trial is to be paused, and the run could do without that pause.

        A population cannot work without pauses, so its members pause with whatever they can save.
        """
        is_to_pause = trial.decision is not None and trial.decision.status == "paused"
        must_pause = self._settings.population or self._settings.allows_inexact_pauses
        return is_to_pause and not must_pause

    # Replying.

    def _answer(self, live: LiveAttempt, *, can_save: bool, uses_turn: bool) -> None:
        reply = self._reply(live, can_save)
        self._outbox.emit(reply)
        if not reply.go_on:
            self._permits.forget(live)
        if self._settings.ordered and uses_turn and not live.ends_by_decision:
            self._state.put_last_among_allocated(live.trial)

    def _reply(self, live: LiveAttempt, can_save: bool) -> StepReply:
        """Returns the reply of the first rule that applies."""
        trial = live.trial
        ending = self._state.ending
        # A trial that saves only now and then goes on until it has something to continue from.
        awaits_checkpoint = trial.resumable and not can_save

        if trial.decision is not None and not live.is_redoing_steps:
            puts_off_pause = trial.decision.status == "paused" and awaits_checkpoint
            if not puts_off_pause:
                return self._end_by_decision(live)

        is_within_budget = self._step_budget.reserve_step(trial)
        if is_within_budget and (ending is None or awaits_checkpoint):
            return self._go_on(live)
        if self._state.loop_is_over(trial):
            return self._go_on(live)
        return self._halt(live, is_within_budget)

    def _halt(self, live: LiveAttempt, is_within_budget: bool) -> StepReply:
        """The run is ending or out of steps, so the attempt must end too."""
        trial = live.trial
        ending = self._state.ending
        # A trial with no state can only start again from its beginning, which is worthwhile only if
        # the run was cut short.
        is_cut_short = is_within_budget and ending is not None and not ending.is_final
        if trial.resumable or is_cut_short:
            return self._suspend(live)
        is_for_budget = ending is None or ending.kind is EndKind.OUT_OF_TIME
        cause = Cause.BUDGET_SPENT if is_for_budget else Cause.OTHER
        trial.set_decision(PendingDecision("stopped", self._state.halt_reason, cause))
        return self._end_by_decision(live)

    def _go_on(self, live: LiveAttempt) -> StepReply:
        trial = live.trial
        live.note_told_to_go_on()
        return StepReply(
            trial.id,
            live.number,
            go_on=True,
            save_threshold=self._retention.save_threshold(trial),
            offer_from=self._retention.next_offer_from(trial),
            permit=self._permits.grant(live),
        )

    def _suspend(self, live: LiveAttempt) -> StepReply:
        live.note_told_to_end()
        return StepReply(live.trial.id, live.number, go_on=False, save=live.trial.resumable)

    def _end_by_decision(self, live: LiveAttempt) -> StepReply:
        trial = live.trial
        assert trial.decision is not None
        live.note_told_to_end(by_decision=True)
        save = trial.decision.status == "paused" or self._retention.is_in_contention(trial)
        return StepReply(
            trial.id,
            live.number,
            go_on=False,
            save=save,
            needs_whole_state=self._needs_whole_state(trial),
        )

    # Rewinding, which `starting_points` explains.

    def put_off_rewinding(self, live: LiveAttempt, event: StepReported) -> bool:
        """Hold a report back if it shows no progress. Returns True if it was held back."""
        if not self._starting_points.is_set_up_report(live, event):
            return False
        live.defer_report(event)
        if event.waits:
            self._outbox.emit(StepReply(event.trial, event.attempt, go_on=True))
        return True

    def rewind(self, live: LiveAttempt) -> None:
        """Give up the trial's steps after the attempt's start, now that the attempt progresses."""
        trial = live.trial
        live.note_rewound()
        trial.note_attempt_rewound(from_step=live.first_step)
        self._starting_points.forget(trial)
        self._starting_points.roll_back(trial, live.start, live.number)
        self._starting_points.ensure_start(trial)
        forget_mark_if_begun_anew(live)
        release_waiting_notes(live)
        for event in live.set_up_reports:
            self.record(trial, event)
