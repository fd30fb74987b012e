"""What happens to a trial once it has no process: it waits for another attempt, or is settled.

To *settle* a trial is to take its slot away, because it has finished or a scheduler has paused it.
"""

from __future__ import annotations

from budwood.core.ending import Ending, EndKind
from budwood.core.resources.pool import Pool
from budwood.core.retention.policy import Retention
from budwood.core.state import RunState
from budwood.core.trials.failures import FailureWatch
from budwood.core.trials.missing_objective import find_missing_objective
from budwood.core.trials.starting_points import StartingPoints
from budwood.core.trials.trial_state import TrialState
from budwood.protocol import causes
from budwood.protocol.causes import Reason
from budwood.protocol.commands import Announce
from budwood.protocol.records import Status

_NO_STEP_LEFT = Reason("no step was left to run")


class Settlement:
    """Gives a trial that has no process its next status, and frees what the trial held."""

    def __init__(
        self,
        state: RunState,
        pool: Pool,
        retention: Retention,
        starting_points: StartingPoints,
        failures: FailureWatch,
    ) -> None:
        self._state = state
        self._outbox = state.outbox
        self._pool = pool
        self._retention = retention
        self._starting_points = starting_points
        self._failures = failures

    def await_next_attempt(self, trial: TrialState, reason: str) -> None:
        """Note that the trial has no process for now. It keeps its slot, and is still due."""
        if trial.pending:
            # The unfinished checkpoint's step may be the best, so that step must be done again.
            self._retention.drop_pending(trial)
            start = trial.restart_point
            self._state.histories.roll_back(trial, start.step if start else None)
            trial.roll_back_notes(start)
        self._state.set_status(trial, trial.idle_status, Reason(reason))

    def can_carry_out_decision(self, trial: TrialState) -> bool:
        """Returns True if the trial has a pending decision that needs no more from a worker."""
        if trial.decision is None:
            return False
        if trial.decision.status == "paused":
            start = trial.restart_point
            return start is not None and start.step >= trial.furthest_step
        return trial.pending is None and trial.step >= trial.furthest_step

    def carry_out_decision(self, trial: TrialState) -> None:
        decision = trial.decision
        assert decision is not None
        if decision.status == "completed":
            self.settle(trial, "completed", causes.reached_max_steps())
        else:
            self.settle(trial, decision.status, Reason(decision.reason, decision.cause))

    def settle(self, trial: TrialState, status: Status, reason: Reason | None) -> None:
        """Pause, stop or complete the trial. It fails instead if it completes with no score."""
        if status == "completed":
            is_copy = trial.replaces is not None and trial.parent is not None
            has_scored = bool(self._state.curves[trial.id].steps)
            if is_copy and not has_scored:
                # A copy of a population member may begin after the last step that has a score.
                if trial.step == trial.first_step:
                    reason = _NO_STEP_LEFT
            elif (missing := find_missing_objective(self._state, trial, {})) is not None:
                self.fail(trial, missing.text)
                return
        self._release(trial, status, reason)
        self._failures.note_success(trial)

    def fail(self, trial: TrialState, reason: str, error: str | None = None) -> None:
        """End the trial as failed, and the whole run if the function seems to be broken."""
        trial.set_error("\n\n".join(text for text in (reason, error) if text))
        if trial.step == trial.reopened_at:
            # The trial was completed before max_steps was raised, and that result still stands.
            why_completed = causes.could_not_go_on(reason)
            self._outbox.warn(trial, f"{why_completed.text}\n{error or ''}".strip())
            self._release(trial, "completed", why_completed)
        else:
            self._release(trial, "failed", Reason(reason))
        if (why_broken := self._failures.note_failure(trial)) is not None:
            self._state.end_run(Ending(EndKind.BROKEN, why_broken, trial))

    def _release(self, trial: TrialState, status: Status, reason: Reason | None) -> None:
        if trial.decision is not None:
            trial.set_decision(None)
        trial.release_reserved_step()
        self._pool.release(trial.id)
        self._retention.drop_pending(trial)
        self._state.lines.take_out(trial)
        self._state.set_status(trial, status, reason)
        self._starting_points.forget(trial)
        self._retention.trial_settled(trial)
        if status == "failed":
            self._outbox.emit(Announce("fail", trial))
        elif status == "paused":
            self._outbox.emit(Announce("pause", trial))
        else:
            self._outbox.emit(Announce("finish", trial))
