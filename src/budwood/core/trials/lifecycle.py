"""What becomes of a trial when one of its attempts ends.

`Lifecycle.transition_for` is the table that picks a `Transition`, and `Lifecycle.attempt_ended`
carries the transition out.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import assert_never

from budwood.core.ending import Ending, EndKind
from budwood.core.retention.policy import Retention
from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.launcher import Launcher
from budwood.core.trials.notes import release_waiting_notes
from budwood.core.trials.settlement import Settlement
from budwood.core.trials.starting_points import StartingPoints
from budwood.core.trials.steps import StepHandler
from budwood.protocol import causes
from budwood.protocol.causes import Cause, Reason
from budwood.protocol.events import AttemptEnded, Outcome

_IF_IT_STAYS_UNREADABLE = (
    "The checkpoint is kept. If it stays unreadable, move its folder out of the run, and the "
    "trial will do without it"
)


class Settle(Enum):
    """The transitions by which a trial gives up its slot."""

    COMPLETE = auto()
    """The function returned."""
    STOP = auto()
    """The function called `bw.stop`."""
    AS_DECIDED = auto()
    """The trial is paused, stopped or completed, as its pending decision says."""
    FAIL = auto()


class RunAgain(Enum):
    """The transitions by which a trial keeps its slot for another attempt."""

    SUSPEND = auto()
    """The run cannot go on for now, which is not the trial's fault."""
    RESTART = auto()
    """The process was lost. Unless the network lost it, this uses up one of `restarts`."""
    RETRY = auto()
    """The function failed or took too long. This uses up one of `retries`."""
    WITHOUT_DAMAGED_CHECKPOINT = auto()
    READ_CHECKPOINT_AGAIN = auto()
    FROM_EARLIER_CHECKPOINT = auto()
    FROM_SCRATCH = auto()
    """The donor's weights do not fit, so the trial does without them."""
    AFTER_STORAGE_ERROR = auto()
    """The run ends, and a later call goes on with the trial."""


Transition = Settle | RunAgain

_BY_OUTCOME_ALONE: dict[Outcome, Transition] = {
    "returned": Settle.COMPLETE,
    "gave up": Settle.STOP,
    "storage": RunAgain.AFTER_STORAGE_ERROR,
    "damaged checkpoint": RunAgain.WITHOUT_DAMAGED_CHECKPOINT,
    "unreadable checkpoint": RunAgain.READ_CHECKPOINT_AGAIN,
    "misfit": RunAgain.FROM_SCRATCH,
}


class Lifecycle:
    """Takes a trial from the end of one attempt to its next attempt, or to its own end."""

    def __init__(
        self,
        state: RunState,
        schedulers: SchedulerChain,
        retention: Retention,
        starting_points: StartingPoints,
        launcher: Launcher,
        steps: StepHandler,
        settlement: Settlement,
    ) -> None:
        self._state = state
        self._schedulers = schedulers
        self._retention = retention
        self._starting_points = starting_points
        self._launcher = launcher
        self._steps = steps
        self._settlement = settlement

    def transition_for(self, live: LiveAttempt, event: AttemptEnded) -> Transition:
        """Returns what this end of the attempt would lead to. Nothing is changed."""
        outcome = event.outcome
        if outcome in _BY_OUTCOME_ALONE:
            return _BY_OUTCOME_ALONE[outcome]

        trial = live.trial
        settings = self._state.settings
        ending = self._state.ending
        is_lost = outcome == "lost"
        is_unusable = outcome == "unusable checkpoint"
        is_stateless = outcome == "stateless"
        timed_out = live.broken_limit is not None
        is_decided = live.ends_by_decision and not timed_out
        ended_as_told = is_decided and outcome in ("obeyed", "lost")
        can_carry_out = self._settlement.can_carry_out_decision(trial)
        can_start_earlier = self._starting_points.can_start_earlier(live)
        is_interrupted = ending is not None and ending.kind is EndKind.INTERRUPTED
        may_restart = event.by_network or trial.restarts < settings.restarts
        may_retry = trial.retries < settings.retries
        # While the run is ending, another attempt uses up none of the trial's restarts or retries.
        restart = RunAgain.SUSPEND if ending else RunAgain.RESTART
        retry = RunAgain.SUSPEND if ending else RunAgain.RETRY

        # The first row whose condition holds gives the transition.
        # fmt: off
        table: tuple[tuple[bool, Transition], ...] = (
            (is_stateless and is_decided,           Settle.AS_DECIDED),
            (is_stateless,                          Settle.FAIL),
            (is_unusable and can_start_earlier,     RunAgain.FROM_EARLIER_CHECKPOINT),
            (timed_out and may_retry,               RunAgain.RETRY),
            (timed_out,                             Settle.FAIL),
            (ended_as_told and can_carry_out,       Settle.AS_DECIDED),
            # The decision needs a checkpoint or a step that the attempt did not deliver.
            (ended_as_told and is_lost,             restart),
            (ended_as_told,                         retry),
            (live.is_suspended or is_interrupted,   RunAgain.SUSPEND),
            (is_lost and may_restart,               restart),
            (is_lost,                               Settle.FAIL),
            (may_retry,                             retry),
            (is_unusable and is_decided,            Settle.AS_DECIDED),
        )
        # fmt: on
        for condition, transition in table:
            if condition:
                return transition
        return Settle.FAIL

    def attempt_ended(self, live: LiveAttempt, event: AttemptEnded, now: float) -> None:
        transition = self.transition_for(live, event)
        self._launcher.close(live, "error" if live.broken_limit else event.outcome, now)
        if isinstance(transition, RunAgain):
            self._launcher.discard_checkpoint_of(event)
            self._prepare_next_attempt(transition, live, event)
        else:
            self._record_last_report(live, event)
            self._settle(transition, live, event)
            self._schedulers.end_run_if_asked()

    def _record_last_report(self, live: LiveAttempt, event: AttemptEnded) -> None:
        trial = live.trial
        if event.resumable and not trial.resumable:
            trial.set_resumable(True)
        ended_well = event.outcome in ("returned", "gave up")
        if live.must_rewind and ended_well:
            self._steps.rewind(live)
        if live.must_rewind:
            return
        if ended_well or event.report is not None:
            release_waiting_notes(live)
        # A reopened trial that has nothing new to say keeps the score that it once returned.
        if event.report is not None or event.returned_score:
            self._state.withdraw_closing_report(trial)
            trial.set_returned(event.returned_score or self._sums_up_its_steps(trial.id, event))
        self._steps.record(trial, event)

    def _sums_up_its_steps(self, trial_id: int, event: AttemptEnded) -> bool:
        """Returns True if a trial whose score is a mean has reported one after its loop.

        That report joins the last step, and must not be taken for that step's measurement.
        """
        goal = self._state.settings.goal
        report = event.report
        if goal.score != "mean" or report is None or event.outcome != "returned":
            return False
        is_measured = self._state.curves[trial_id].has_measured(report.step)
        return is_measured and report.metrics.get(goal.objectives[0].metric) is not None

    def _settle(self, transition: Settle, live: LiveAttempt, event: AttemptEnded) -> None:
        match transition:
            case Settle.COMPLETE:
                self._settlement.settle(live.trial, "completed", _reason_of(event))
            case Settle.STOP:
                self._settlement.settle(live.trial, "stopped", _reason_of(event))
            case Settle.AS_DECIDED:
                self._settlement.carry_out_decision(live.trial)
            case Settle.FAIL:
                self._fail(live, event)
            case _:
                assert_never(transition)

    def _fail(self, live: LiveAttempt, event: AttemptEnded) -> None:
        trial = live.trial
        reason = live.broken_limit or event.reason or "it ended for no known reason"
        if event.outcome == "lost" and live.broken_limit is None and trial.restarts:
            reason += f" ({trial.restarts + 1} times, with no checkpoint in between)"
        self._settlement.fail(trial, reason, event.error)
        if event.outcome == "stateless":
            any_has_saved = any(other.checkpoints for other in self._state.trials)
            if not any_has_saved:
                self._state.end_run(Ending(EndKind.BROKEN, "the function has no state", trial))

    def _prepare_next_attempt(
        self, transition: RunAgain, live: LiveAttempt, event: AttemptEnded
    ) -> None:
        trial = live.trial
        reason = live.broken_limit or event.reason or ""
        match transition:
            case RunAgain.SUSPEND:
                self._settlement.await_next_attempt(trial, self._state.halt_reason)
            case RunAgain.RESTART:
                if not event.by_network:
                    trial.count_restart()
                self._try_again(live, reason)
            case RunAgain.RETRY:
                trial.count_retry()
                self._try_again(live, reason)
            case RunAgain.WITHOUT_DAMAGED_CHECKPOINT:
                self._retention.drop_damaged(trial, live.start)
                if self._starting_points.ensure_start(trial):
                    self._try_again(live, reason)
                else:
                    self._settlement.fail(
                        trial, f"{reason}, and it has no other checkpoint to resume from"
                    )
            case RunAgain.READ_CHECKPOINT_AGAIN:
                if self._starting_points.note_failed_read(live):
                    self._try_again(live, reason)
                else:
                    text = f"trial {trial.id}: {reason}. {_IF_IT_STAYS_UNREADABLE}"
                    self._state.end_run(Ending.storage_error(text))
                    self._settlement.await_next_attempt(trial, reason)
            case RunAgain.FROM_EARLIER_CHECKPOINT:
                self._starting_points.start_earlier(live)
                self._try_again(live, reason)
            case RunAgain.FROM_SCRATCH:
                self._retention.skip_later_than(trial, None)
                self._retention.drop_origin(trial)
                self._starting_points.ensure_start(trial)
                self._try_again(live, reason)
            case RunAgain.AFTER_STORAGE_ERROR:
                self._state.end_run(Ending.storage_error(reason))
                self._settlement.await_next_attempt(trial, reason)
            case _:
                assert_never(transition)

    def _try_again(self, live: LiveAttempt, reason: str) -> None:
        """Leave the trial ready for its next attempt, and tell the user."""
        trial = live.trial
        self._settlement.await_next_attempt(trial, reason)
        start = self._starting_points.next_for(trial)
        step = start.step if start else trial.first_step
        self._state.outbox.log_decision(trial, "retry", reason)
        self._state.outbox.warn(trial, f"{reason}; it resumes from step {step}")


def _reason_of(event: AttemptEnded) -> Reason | None:
    """Returns the reason that a function which ended by itself has for its trial, if it has one."""
    if event.cause is Cause.REACHED_MAX_STEPS:
        return causes.reached_max_steps()
    return None if event.reason is None else Reason(event.reason)
