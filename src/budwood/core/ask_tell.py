"""The core for trials that the user runs: no workers, no checkpoints, and so no pauses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from budwood.core.outbox import Outbox
from budwood.core.plan import Plan
from budwood.core.resources.pool import Pool
from budwood.core.retention.policy import Retention
from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.state import PastReport, RunState
from budwood.core.trials.factory import TrialFactory
from budwood.core.trials.failures import FailureWatch
from budwood.core.trials.known_results import add_known_results
from budwood.core.trials.missing_objective import find_missing_objective
from budwood.core.trials.rerun import can_run
from budwood.core.trials.settlement import Settlement
from budwood.core.trials.starting_points import StartingPoints
from budwood.core.trials.trial_state import TrialState
from budwood.core.view import ViewProvider
from budwood.protocol import causes
from budwood.protocol.causes import Reason
from budwood.protocol.commands import Command, WriteReport
from budwood.protocol.records import (
    DRIVER_KILLED,
    PendingDecision,
    ProcessRecord,
    Report,
    Scalar,
    TrialRecord,
)

_AFTER_ALL_REPORTS = 2**62


class AskTellCore:
    """The rules behind `bw.Tuner`. An attempt lasts from `ask` to `tell`, or to its owner's death.

    Each process that shares a run has a core of its own, which follows what the others record.
    """

    def __init__(
        self, plan: Plan, records: Iterable[TrialRecord], reports: Iterable[PastReport]
    ) -> None:
        self._outbox = Outbox()
        trials = [TrialState.from_record(record, self._outbox) for record in records]
        self._state = state = RunState(plan, self._outbox, trials, reports)
        views = ViewProvider(state)
        retention = Retention(state)
        self._schedulers = SchedulerChain(plan, state, views)
        self._make_factory = partial(TrialFactory, plan, state, views, retention)
        self._factory = self._make_factory()
        self._is_factory_outdated = False
        """Another process has used a configuration of `first`, which the factory may still list."""
        self._settlement = Settlement(
            state, Pool(()), retention, StartingPoints(state, retention), FailureWatch(state)
        )
        # The user may still tell of the trials that another Tuner gave out.
        for trial in list(state.queue.values()):
            if trial.status == "running":
                state.lines.put_in_recorded_line(trial)
        plan.start_algorithms(views.for_question("start"))

    @property
    def trials(self) -> list[TrialState]:
        return self._state.trials

    def drain(self) -> list[Command]:
        """Returns the commands that have been given since the last call."""
        return self._outbox.drain()

    def add_known_results(self, now: float) -> None:
        add_known_results(self._state, now)

    # What other processes have done.

    def last_report(self, trial_id: int) -> tuple[int, int]:
        """Returns the attempt and the sequence number up to which this core has the reports."""
        if trial_id >= len(self.trials):
            return 0, 0
        trial = self.trials[trial_id]
        sequence = _sequence(trial.step) if trial.status == "running" else _AFTER_ALL_REPORTS
        return len(trial.attempts), sequence

    def follow(self, record: TrialRecord, new_reports: Sequence[PastReport]) -> None:
        """Take in a trial as another process has recorded it, with the reports that are new."""
        if record.id == len(self.trials) and record.hand_picked is not None:
            self._is_factory_outdated = True
        self._state.follow(record, new_reports)

    def take_over_from_driver(self) -> None:
        """Queue the trials that were running when the run's `bw.tune` was killed."""
        for trial in self.trials:
            if trial.status == "running":
                self._state.enqueue(trial)
                self._settlement.await_next_attempt(trial, DRIVER_KILLED)

    def note_error(self, trial_id: int, error: str | None) -> None:
        """Note that a running trial's owner has raised, or with None that the trial goes on."""
        reason = None if error is None else Reason(f"its process raised {error}")
        self._state.set_status(self.trials[trial_id], "running", reason)

    # Starting trials.

    def ask(self, now: float, process: ProcessRecord) -> TrialRecord | None:
        """Start the next trial, if the budget, the searcher and the schedulers allow one."""
        if self._next_in_queue() is None and self._schedulers.end_reason() is None:
            if self._is_factory_outdated:
                self._factory = self._make_factory()
                self._is_factory_outdated = False
            self._factory.create(1)
        trial = self._next_in_queue()
        if trial is not None:
            self._begin_attempt(trial, now, process)
        return trial

    def _next_in_queue(self) -> TrialState | None:
        """A trial whose objects this process's space lacks is left to the other processes."""
        state = self._state
        runnable = (trial for trial in state.queue.values() if can_run(trial, state.settings))
        return next(runnable, None)

    def restart(self, trial_id: int, now: float, process: ProcessRecord) -> TrialRecord | None:
        """Start a trial whose owner has died again, or fail the trial if it has no restart left."""
        trial = self.trials[trial_id]
        settings = self._state.settings
        if trial.status != "running" or not can_run(trial, settings):
            return None
        reason = trial.reason or "its process died"
        attempt = trial.attempts[-1]
        last_sign_of_life = attempt.ended or attempt.began or now
        trial.end_attempt(last_sign_of_life, "lost")
        if trial.restarts >= settings.restarts:
            reason += f" (attempt {trial.restarts + 1}, with restarts={settings.restarts})"
            self._settlement.fail(trial, reason)
            self._outbox.warn(trial, f"{reason}; it has failed")
            return None
        trial.count_restart()
        self._outbox.log_decision(trial, "retry", reason)
        self._outbox.warn(trial, f"{reason}; it is handed out again")
        self._begin_attempt(trial, now, process)
        return trial

    def _begin_attempt(self, trial: TrialState, now: float, process: ProcessRecord) -> None:
        state = self._state
        if trial.attempts:
            state.histories.forget_reports(trial)
            trial.set_decision(None)
        state.note_revision(trial, adds_work=False)
        trial.set_cap(state.settings.max_steps)
        trial.begin_attempt()
        trial.note_attempt_started(now, (process,))
        state.put_last_among_allocated(trial)
        state.set_status(trial, "running")

    # The calls about a running trial.

    def report(self, record: TrialRecord, metrics: dict[str, Scalar], now: float) -> bool:
        """Record a step, and return True if the trial should go on.

        A decision to stop is only advice. It takes effect if `tell` comes before another report.
        """
        trial = self.trials[record.id]
        scored = self._record_step(trial, trial.step + 1, metrics, now, is_last=False)
        trial.set_decision(None)
        max_steps = self._state.settings.max_steps
        if max_steps and trial.step >= max_steps:
            trial.set_decision(PendingDecision("completed", causes.reached_max_steps().text))
        elif (decision := self._schedulers.after_step(trial, scored)) is not None:
            trial.set_decision(PendingDecision("stopped", decision.reason))
            self._outbox.log_decision(trial, "stop", decision.reason)
        return trial.decision is None

    def tell(self, record: TrialRecord, metrics: dict[str, Scalar], now: float) -> None:
        """End the trial with these metrics, or if there are none with what it has reported."""
        trial = self.trials[record.id]
        if (missing := find_missing_objective(self._state, trial, metrics)) is not None:
            raise ValueError(f"{missing.problem} If it has no result, use fail")
        objective = self._state.settings.goal.objectives[0]
        trial.set_returned(metrics.get(objective.metric) is not None)
        if metrics:
            # A value of the objective is one more step. Other metrics merge into the last step.
            step = trial.step + 1 if trial.returned else max(trial.step, 1)
            self._record_step(trial, step, metrics, now, is_last=True)
        trial.end_attempt(now, "returned")
        if trial.decision is not None:
            self._settlement.carry_out_decision(trial)
        elif trial.scores is None:
            self._settlement.settle(trial, "completed", Reason("its score was not finite"))
        else:
            self._settlement.settle(trial, "completed", None)

    def fail(self, record: TrialRecord, reason: str, now: float) -> None:
        trial = self.trials[record.id]
        trial.end_attempt(now, "error")
        self._settlement.fail(trial, reason)

    def add_notes(self, record: TrialRecord, notes: Mapping[str, str]) -> None:
        self.trials[record.id].add_notes(notes)

    def _record_step(
        self, trial: TrialState, step: int, metrics: dict[str, Scalar], now: float, is_last: bool
    ) -> bool:
        """Returns True if the step has a score."""
        attempt = trial.attempts[-1]
        began = attempt.began or now
        step_began = attempt.ended or began
        now = max(now, step_began)  # The step may have begun by the clock of another host.
        report = Report(step, metrics, now - step_began, now - began, now)
        # Until the trial ends, the attempt's end is the time of its last report.
        trial.end_attempt(now, None)
        self._outbox.emit(WriteReport(trial.id, attempt.number, _sequence(step, is_last), report))
        return self._state.add_step(trial, step, metrics)


def _sequence(step: int, is_last: bool = False) -> int:
    """The metrics given to `tell` may share their step with a report, and come after it."""
    return 2 * step + 1 if is_last else 2 * step
