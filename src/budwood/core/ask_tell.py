"""The core for trials that the user runs: no workers, no checkpoints, and so no pauses."""

from __future__ import annotations

from collections.abc import Iterable

from budwood.core.plan import Plan
from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.state import PastReport, RunState
from budwood.core.trials.factory import TrialFactory
from budwood.core.trials.lifecycle import Lifecycle
from budwood.core.view import RunView
from budwood.protocol import causes
from budwood.protocol.commands import WriteReport
from budwood.protocol.records import Attempt, Report, Ruling, Scalar, TrialRecord


class AskTellCore:
    def __init__(
        self, plan: Plan, trials: Iterable[TrialRecord], reports: Iterable[PastReport]
    ) -> None:
        self.state = RunState(plan, trials, reports)
        view = RunView(self.state)
        self._panel = SchedulerChain(self.state, view)
        self._life = Lifecycle(self.state, self._panel)
        self._intake = TrialFactory(self.state, view, self._life.retention)
        for trial in [t for t in self.state.queue.values() if t.status == "running"]:
            self.state.seat(trial)
        plan.searcher.start(view._for("start"))
        for scheduler in plan.schedulers:
            scheduler.start(view)

    def ask(self, now: float) -> TrialRecord | None:
        state = self.state
        if not state.queue and (self._panel.end_reason() or not self._intake.create(1)):
            return None
        trial = next(iter(state.queue.values()))
        trial.attempts = (Attempt(1, began=now),)
        state.seat(trial)
        state.move(trial, "running")
        return trial

    def report(self, trial: TrialRecord, metrics: dict[str, Scalar], now: float) -> bool:
        """Whether it should go on. The ruling is advice, until the trial is told."""
        scored = self._record(trial, trial.step + 1, metrics, now, is_last=False)
        trial.ruling = None
        if trial.step >= (self.state.plan.max_steps or trial.step + 1):
            trial.ruling = Ruling("completed", causes.reached_max_steps().text)
        elif decision := self._panel.after_step(trial, scored):
            trial.ruling = Ruling("stopped", decision.reason)
            self.state.decided(trial, "stop", decision.reason)
        return trial.ruling is None

    def tell(self, trial: TrialRecord, metrics: dict[str, Scalar], now: float) -> None:
        if missing := self._life.missing_objective(trial, metrics):
            told = missing.partition(" Did you mean")[0]
            raise ValueError(f"{told} If it has no result, use fail")
        trial.returned = metrics.get(self.state.plan.goal.objectives[0].metric) is not None
        if metrics:
            self._record(trial, max(trial.step + trial.returned, 1), metrics, now, is_last=True)
        ruling = trial.ruling
        if ruling is None and trial.scores is None:
            ruling = Ruling("completed", "its score was not finite")
        trial.attempts[0].ended, trial.attempts[0].outcome = now, "returned"
        self._life.settle(trial, *(ruling.status, ruling.reason) if ruling else ("completed", None))

    def fail(self, trial: TrialRecord, reason: str, now: float) -> None:
        trial.attempts[0].ended, trial.attempts[0].outcome = now, "error"
        self._life.settle(trial, "failed", reason)

    def _record(
        self, trial: TrialRecord, step: int, metrics: dict[str, Scalar], now: float, is_last: bool
    ) -> bool:
        attempt = trial.attempts[0]
        began = attempt.began or now
        report = Report(step, metrics, now - (attempt.ended or began), now - began, now)
        attempt.ended = now  # So far.
        self.state.emit(WriteReport(trial.id, attempt.number, 2 * step + is_last, report))
        return self.state.add_step(trial, step, metrics)
