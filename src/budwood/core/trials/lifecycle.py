"""The life of one trial: launching an attempt, ruling on its steps, and settling how it ended."""

from __future__ import annotations

import math

from budwood.core.algorithms import Decision
from budwood.core.ending import Ending
from budwood.core.resources.pool import Pool
from budwood.core.retention.policy import Retention
from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.state import RunState
from budwood.core.trials.attempts import KILL_AFTER, LiveAttempt
from budwood.core.trials.failures import FailureWatch
from budwood.core.trials.stall_detector import StallDetector
from budwood.core.trials.starting_points import StartingPoints
from budwood.errors import did_you_mean
from budwood.protocol import causes
from budwood.protocol.commands import (
    Abort,
    Announce,
    Discard,
    HeartbeatReply,
    Launch,
    StepReply,
    SuggestReply,
    WriteReport,
)
from budwood.protocol.events import AttemptEnded, AttemptEvent, StepReported, SuggestRequest
from budwood.protocol.records import (
    NO_STEP_LEFT,
    Attempt,
    CheckpointRecord,
    Report,
    Ruling,
    Scalar,
    Status,
    TrialRecord,
)

_IF_IT_STAYS_UNREADABLE = (
    "The checkpoint is kept. If it stays unreadable, move its folder out of the run, and the "
    "trial will do without it"
)


class Lifecycle:
    """Takes each trial from one attempt to the next, and to its end."""

    def __init__(self, state: RunState, panel: SchedulerChain) -> None:
        self._state, self._panel, self._plan = state, panel, state.plan
        self.pool = Pool(state.plan.hosts, state.plan.servers)
        self.retention = Retention(state)
        self._offers, self._pace = self.retention.offers, StallDetector()
        self.failures = FailureWatch(state)
        self.live: dict[int, LiveAttempt] = {}
        self.ending: Ending | None = None
        """Once set, no attempt is launched and the running ones are wound down."""
        self._starts = StartingPoints(state, self.retention)

    def end_run(self, ending: Ending) -> None:
        if self.ending is None or ending.outranks(self.ending):
            self.ending = ending
            self._state.decided(None, "end", ending.reason)

    def end_with_storage_error(self, cause: str | None) -> None:
        self.end_run(Ending("storage", cause or "the run folder cannot be used"))

    def ask_whether_to_end(self) -> None:
        if reason := self._panel.end_reason():
            self.end_run(Ending("scheduler", reason))

    def step_is_free(self) -> bool:
        """Does `total_steps` allow one more, beyond those that are under way?"""
        state = self._state
        left = self._plan.total_steps - state.steps_done
        if left > len(state.seated) + len(state.queue):
            return True
        return left > sum(t.granted for t in (*state.seated.values(), *state.queue.values()))

    def grant_step(self, trial: TrialRecord) -> bool:
        """Whether the trial may go on. A step is set aside for it, so none is taken in excess."""
        if self._plan.total_steps == math.inf or trial.step < trial.reached:
            return True
        if self.loop_is_over(trial):
            return True
        if not trial.granted and self.step_is_free():
            trial.granted = True
            self._state.touch(trial)
        return trial.granted

    def loop_is_over(self, trial: TrialRecord) -> bool:
        """Only the code after its `bw.steps` loop is left."""
        end = trial.max_steps
        return end is not None and trial.reached >= min(end, self._plan.max_steps or end)

    def find_start(self, trial: TrialRecord) -> bool:
        """Whether it has anything to start from. A warm start that has lost its donor goes cold."""
        if trial.heritage is None or trial.origin or trial.restart_point:
            return True
        if trial.heritage.what == "weights":
            trial.parent = trial.heritage = None
        return trial.heritage is None

    def launch(self, trial: TrialRecord) -> None:
        start = self._starts.next_for(trial)
        must_rewind = start != trial.latest
        if trial.attempts and not must_rewind:
            self._starts.roll_back(trial, start, len(trial.attempts) + 1)
        trial.cap = self._plan.max_steps
        self._state.move(trial, "running")
        self.failures.started(trial)
        # The threshold of a trial that must rewind would rest on scores that it will give up.
        save_threshold = math.inf if must_rewind else self.retention.save_threshold(trial)
        self.start_attempt(trial, start, save_threshold).must_rewind = must_rewind
        self._state.emit(Announce("start", trial))

    def start_attempt(
        self,
        trial: TrialRecord,
        start: CheckpointRecord | None,
        save_threshold: float,
        *,
        is_retraining: bool = False,
    ) -> LiveAttempt:
        """`start` is a checkpoint of the trial's own. With None, it starts as it did at first."""
        state = self._state
        number = len(trial.attempts) + 1
        attempt = Attempt(number, from_step=trial.step, is_retraining=is_retraining)
        trial.attempts += (attempt,)
        state.touch(trial)
        live = self.live[trial.id] = LiveAttempt(trial, attempt, start, self._pace)
        state.pause_cost.launched(trial.id, state.seconds)
        holding = self.pool.held(trial.id)
        state.emit(
            Launch(
                trial.id,
                attempt.number,
                trial.config,
                trial.suggested,
                trial.seed,
                holding.need,
                holding.workers[0].gpus,
                trial.seat,
                checkpoint=start or trial.origin,
                inherited=trial.origin is not None or trial.parent is not None,
                own_checkpoint=start is not None,
                heritage=None if start else trial.heritage,
                offers=trial.offers,
                save_threshold=save_threshold,
                offer_from=math.inf if is_retraining else self._offers.due_from(trial),
                host=holding.workers[0].host,
                is_retraining=is_retraining,
            )
        )
        return live

    def rewind(self, live: LiveAttempt) -> None:
        """An attempt that began before the trial's latest checkpoint has made progress."""
        live.must_rewind = False
        live.attempt.from_step = live.first_step
        self._starts.forget(live.trial)
        self._starts.roll_back(live.trial, live.start, live.attempt.number)
        self.find_start(live.trial)
        for event in live.set_up_reports:
            self._record(live, event, event.report)

    def put_off_rewinding(self, live: LiveAttempt, event: StepReported) -> bool:
        """Hold a report back if it shows no progress. Returns whether it was held back."""
        if not self._starts.is_set_up_report(live, event):
            return False
        live.set_up_reports.append(event)
        if event.waits:
            self._state.emit(StepReply(event.trial, event.attempt, go_on=True))
        return True

    def stepped(self, live: LiveAttempt, event: StepReported) -> None:
        state, trial = self._state, live.trial
        redone = live.behind and event.report.step <= trial.reached
        advanced = event.report.step > trial.reached
        trial.resumable, trial.granted = event.resumable, trial.granted and not advanced
        if event.max_steps != trial.max_steps:
            state.note_max_steps(trial, event.max_steps)
        if (steps := event.report.step - trial.step) > 0:
            state.pause_cost.stepped(trial.id, state.seconds, steps, event.report.step_seconds)
        due = self._plan.interval and event.report.step >= self._offers.due_from(trial)
        self._starts.forget(trial)
        self.failures.stepped()
        scored = self._record(live, event, event.report)
        if event.is_left_unsaved and trial.score_step == trial.step:
            trial.may_lack_checkpoint = True
        if due and scored and not self._is_at_its_end(trial):
            self._offers.offer_state(trial)
            self.retention.sweep()
        if not (redone or self.loop_is_over(trial)):
            if trial.step >= (self._plan.max_steps or math.inf):
                trial.ruling = Ruling("completed", causes.reached_max_steps().text)
            elif trial.ruling is None and (decision := self._panel.after_step(trial, scored)):
                self._rule(trial, decision)
        if scored and not redone:
            self.ask_whether_to_end()
        if not event.waits:
            return
        verdict = self._verdict(live, event)
        live.ending = not verdict.go_on
        if advanced and self._plan.ordered and not live.ruled:
            state.seat(trial)
        state.emit(verdict)

    def saved(self, trial: TrialRecord, checkpoint: CheckpointRecord) -> None:
        if checkpoint.step <= trial.step:
            trial.resumable |= checkpoint.position.call > 0
            self.retention.add(trial, checkpoint)
        else:  # Its step was turned away.
            self._state.emit(Discard(checkpoint.id))

    def pulsed(self, live: LiveAttempt, can_halt: bool) -> None:
        """A run that is ending need not wait for the end of a long step."""
        live.ending = live.ending or (can_halt and self.ending is not None and not live.behind)
        self._state.emit(HeartbeatReply(live.trial.id, live.attempt.number, halt=live.ending))

    def _is_at_its_end(self, trial: TrialRecord) -> bool:
        return trial.step >= (self._state.capped(trial.max_steps) or math.inf)

    def _record(
        self, live: LiveAttempt, event: StepReported | AttemptEnded, report: Report | None
    ) -> bool:
        state, trial, scored = self._state, live.trial, False
        if report is not None and (report.metrics or report.step > trial.step):
            scored = state.add_step(trial, report.step, report.metrics)
            state.emit(WriteReport(trial.id, event.attempt, event.sequence, report))
            if self._plan.announce_reports:
                state.emit(Announce("report", trial, report, event.attempt))
        if event.checkpoint is not None:
            self.retention.add(trial, event.checkpoint)
        return scored

    def _rule(self, trial: TrialRecord, decision: Decision) -> None:
        if decision.action == "pause" and not trial.resumable and self._plan.population:
            return  # A member that has shown no state yet may still be above its loop.
        pause = decision.action == "pause" and trial.resumable
        trial.ruling = Ruling("paused" if pause else "stopped", decision.reason)
        self._state.decided(trial, "pause" if pause else "stop", decision.reason)

    def _verdict(self, live: LiveAttempt, event: StepReported) -> StepReply:
        trial, ending = live.trial, self.ending
        # A trial that saves only now and then goes on until it has something to continue from.
        can_wait = trial.resumable and not event.can_save
        ruling = trial.ruling
        if ruling is None or live.behind or (ruling.status == "paused" and can_wait):
            granted = self.grant_step(trial)
            if (granted and (ending is None or can_wait)) or self.loop_is_over(trial):
                save_threshold, offer_from = (
                    self.retention.save_threshold(trial),
                    self._offers.due_from(trial),
                )
                holds_until = 0 if ruling or ending else self._panel.next_look(trial)
                return StepReply(
                    trial.id, event.attempt, True, False, save_threshold, offer_from, holds_until
                )
            if trial.resumable or (granted and ending and not ending.is_final):
                return StepReply(trial.id, event.attempt, go_on=False, save=trial.resumable)
            ruling = trial.ruling = Ruling("stopped", self.halt_reason)
        live.ruled = True
        save = ruling.status == "paused" or self.retention.in_contention(trial)
        return StepReply(trial.id, event.attempt, go_on=False, save=save)

    @property
    def halt_reason(self) -> str:
        if self.ending:
            return self.ending.reason
        return f"the budget of {self._plan.total_steps} steps is spent"

    def drop(self, event: AttemptEvent) -> None:
        if isinstance(event, StepReported | AttemptEnded) and event.checkpoint:
            self._state.emit(Discard(event.checkpoint.id))

    def turn_away(self, live: LiveAttempt, event: AttemptEvent) -> None:
        """End the attempt without taking in what it has to say."""
        live.ending = True
        self.drop(event)
        if isinstance(event, StepReported) and event.waits:
            self._state.emit(StepReply(event.trial, event.attempt, go_on=False))
        elif isinstance(event, SuggestRequest):
            self._state.emit(SuggestReply(event.trial, event.attempt, None))

    def abort(self, live: LiveAttempt, now: float, breach: str | None = None) -> None:
        """Ask the attempt to end now; on the second call, kill it."""
        kill, held, live.held = live.aborted, live.held, None
        if held is not None:
            self.drop(held)
        live.ending, live.aborted, live.breach = True, True, live.breach or breach
        live.kill_at = math.inf if kill else now + KILL_AFTER
        self._state.emit(Abort(live.trial.id, live.attempt.number, kill))

    def will_run_again(self, live: LiveAttempt, event: AttemptEnded) -> bool:
        """Whether this end of the attempt leaves the trial in its seat."""
        trial, outcome = live.trial, event.outcome
        if outcome in ("returned", "gave up", "stateless"):
            return False
        if outcome in ("storage", "damaged checkpoint", "unreadable checkpoint", "misfit"):
            return True
        if outcome == "unusable checkpoint" and self._starts.can_start_earlier(live):
            return True
        if live.breach is None:
            if live.ruled and outcome not in ("error", "unusable checkpoint"):
                return not self.can_carry_out(trial)
            if live.suspended or (self.ending and self.ending.kind == "interrupted"):
                return True
            if outcome == "lost":
                return event.by_network or trial.restarts < self._plan.restarts
        return trial.retries < self._plan.retries

    def ended(self, live: LiveAttempt, event: AttemptEnded, now: float) -> None:
        trial = live.trial
        again = self.will_run_again(live, event)
        self.close(live, "error" if live.breach else event.outcome, now)
        if again:
            self.drop(event)
            self._prepare_next_attempt(live, event)
            return
        trial.resumable = trial.resumable or event.resumable
        if live.must_rewind and event.outcome in ("returned", "gave up"):
            self.rewind(live)
        if not live.must_rewind:
            trial.returned = event.returned_score
            self._record(live, event, event.report)
        if event.outcome == "returned":
            is_cut_short = event.cause is causes.Cause.REACHED_MAX_STEPS
            self.settle(
                trial,
                "completed",
                causes.reached_max_steps().text if is_cut_short else event.reason,
            )
        elif event.outcome == "gave up":
            self.settle(trial, "stopped", event.reason)
        elif trial.ruling and live.ruled and event.outcome != "error" and not live.breach:
            self.settle(trial, trial.ruling.status, trial.ruling.reason)
        else:
            reason = live.breach or event.reason or "it ended for no known reason"
            if event.outcome == "lost" and not live.breach and trial.restarts:
                reason += f" ({trial.restarts + 1} times, with no checkpoint in between)"
            self.settle(trial, "failed", reason, event.error)
            if event.outcome == "stateless" and not any(t.checkpoints for t in self._state.trials):
                self.end_run(Ending("broken", "the function has no state", trial))
        self.ask_whether_to_end()

    def close(self, live: LiveAttempt, outcome: str, now: float) -> None:
        del self.live[live.trial.id]
        live.attempt.ended, live.attempt.outcome = now, outcome
        was_paused = live.trial.ruling is not None and live.trial.ruling.status == "paused"
        self._state.pause_cost.ended(live.trial.id, self._state.seconds, was_paused)

    def _prepare_next_attempt(self, live: LiveAttempt, event: AttemptEnded) -> None:
        trial, cause = live.trial, live.breach or event.reason or ""
        halted = live.breach is None and (live.suspended or self.ending is not None)
        if event.outcome == "storage":
            self.end_with_storage_error(cause)
            self.park(trial, cause)
            return
        if event.outcome == "damaged checkpoint":
            self.retention.drop_damaged(trial, live.start)
            if not self.find_start(trial):
                self.settle(trial, "failed", f"{cause}, and it has no other to go on from")
                return
        elif event.outcome == "unreadable checkpoint":
            if not self._starts.note_failed_read(live):
                self.end_with_storage_error(f"trial {trial.id}: {cause}. {_IF_IT_STAYS_UNREADABLE}")
                self.park(trial, cause)
                return
        elif event.outcome == "unusable checkpoint" and self._starts.can_start_earlier(live):
            self._starts.start_earlier(live)
        elif event.outcome == "misfit":
            self.retention.skip_later_than(trial, None)
            self.retention.drop_origin(trial)
            self.find_start(trial)
        elif halted:
            self.park(trial, self.halt_reason)
            return
        elif event.outcome == "lost" and live.breach is None:
            if not event.by_network:
                trial.restarts += 1
        else:
            trial.retries += 1
        self.park(trial, cause)
        start = self._starts.next_for(trial)
        text = f"{cause}; it goes on from step {start.step if start else trial.first_step}"
        self._state.decided(trial, "retry", cause)
        self._state.emit(Announce("warning", trial, text=text))

    def park(self, trial: TrialRecord, reason: str) -> None:
        """The trial has no process for now, but is still due to run."""
        if trial.pending:  # Its step may be the best, and must be redone to have a checkpoint.
            self.retention.drop_pending(trial)
            point = trial.restart_point
            self._state.roll_back(trial, point.step if point else None)
        self._state.move(trial, trial.idle_status, reason)

    def can_carry_out(self, trial: TrialRecord) -> bool:
        """Whether the trial has a ruling that needs nothing more from a worker."""
        if trial.ruling is None or trial.ruling.status != "paused":
            return trial.ruling is not None and not trial.pending and trial.step >= trial.reached
        return trial.restart_point is not None and trial.restart_point.step >= trial.reached

    def settle(
        self, trial: TrialRecord, status: Status, reason: str | None, error: str | None = None
    ) -> None:
        """The trial gives up its seat: it has finished, or waits for the scheduler."""
        state = self._state
        is_copy = trial.replaces is not None and trial.parent is not None
        if status == "completed" and is_copy and not state.curves[trial.id].steps:
            reason = NO_STEP_LEFT if trial.step == trial.first_step else reason
        elif status == "completed" and (missing := self.missing_objective(trial, {})):
            status, reason = "failed", missing
        has_failed = status == "failed"
        if has_failed and trial.step == trial.reopened_at:
            state.emit(
                Announce(
                    "warning", trial, text=f"it could not go on: {reason}\n{error or ''}".strip()
                )
            )
            status, trial.error, reason = (
                "completed",
                f"{reason}\n\n{error}",
                causes.reached_max_steps().text,
            )
        if status == "failed":
            trial.error = "\n\n".join(filter(None, [reason, error]))
        trial.ruling, trial.granted = None, False
        self.pool.release(trial.id)
        self.retention.drop_pending(trial)
        state.dismiss(trial)
        state.move(trial, status, reason)
        self._starts.forget(trial)
        self.retention.settled(trial)
        if status == "failed":
            state.emit(Announce("fail", trial))
        else:
            state.emit(Announce("pause" if status == "paused" else "finish", trial))
        if verdict := self.failures.settled(trial, has_failed):
            self.end_run(Ending("broken", verdict, trial))

    def missing_objective(self, trial: TrialRecord, last: dict[str, Scalar]) -> str | None:
        """Why the trial would have no score, if it ended with this report."""
        goal = self._plan.goal
        if not (goal.objectives and trial.needs_score) or self._state.curves[trial.id].steps:
            return None
        newest = self._state.metrics[trial.id] | last
        if goal.scores(last, newest):
            return None
        missing = next((name for name in goal.metrics if newest.get(name) is None), goal.metrics[0])
        if not goal.is_plain and newest.get(missing) is not None:
            return (
                f"trial {trial.id} never reported {missing!r} with or after all of {goal.metrics}"
            )
        seen = sorted(newest)
        text = f"trial {trial.id} never reported {missing!r} "
        text += f"(it reported: {', '.join(seen[:30]) or 'nothing'})."
        if trial.first_step and trial.step == trial.first_step:
            return f"{text} It started from step {trial.step}: is any step left to run?"
        if all(objective.metric != missing for objective in goal.objectives):
            text += " A constraint names a reported metric, not a parameter or a formula."
        form = next((o.direction + '="{}"' for o in goal.objectives if o.metric == missing), "{!r}")
        return text + did_you_mean(missing, (key for key in seen if key not in goal.metrics), form)
