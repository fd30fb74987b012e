"""What each trial has reported, and the score that follows from that."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from budwood.core.outbox import Outbox
from budwood.core.ranking.curves import Curve
from budwood.core.state.rankings import Rankings
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.causes import Cause
from budwood.protocol.commands import Supersede, SupersedeLastReport
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scalar, Scores, TrialRecord

PastReport = tuple[int, int, dict[str, Scalar]]
"""A report as the record has it: a trial's id, a step, and the metrics."""


class Histories:
    """Takes reports in and back again, and keeps the scores and the rankings in step with them."""

    def __init__(
        self,
        goal: Goal,
        outbox: Outbox,
        trials: Sequence[TrialState],
        curves: list[Curve],
        rankings: Rankings,
    ) -> None:
        self._goal = goal
        self._outbox = outbox
        self._trials = trials
        self._rankings = rankings
        self.curves = curves
        self.metrics: list[dict[str, Scalar]] = []
        self._before_closing_report: dict[int, list[PastReport]] = {}
        """The other reports of the last step, for each loaded trial that has a *closing report*.
        That is the report of the code after a trial's loop, such as the score that it returned."""

    def begin_next(self) -> None:
        """Give the run's newest trial an empty history."""
        self.curves.append(Curve())
        self.metrics.append({})

    def load(self, reports: Iterable[PastReport]) -> None:
        """Rebuild the curves, and note which trials end with a closing report."""
        of_last_step: dict[int, list[PastReport]] = {}
        for report in reports:
            trial_id, step, _ = report
            if step < self._trials[trial_id].step:
                self._extend_curve(*report)
            else:
                of_last_step.setdefault(trial_id, []).append(report)
        for trial_id, (*others, last) in of_last_step.items():
            trial = self._trials[trial_id]
            for report in others:
                self._extend_curve(*report)
            self._extend_curve(*last, is_returned=trial.returned)
            if trial.returned or (others and self._is_mean_of_a_loop_cut_short(trial)):
                self._before_closing_report[trial_id] = others

    def _is_mean_of_a_loop_cut_short(self, trial: TrialRecord) -> bool:
        """Returns True if the score is a mean, and `max_steps` has cut a `bw.steps` loop short.

        A second report of such a trial's last step is a closing report, even if it has no score.
        """
        if self._goal.score != "mean" or trial.max_steps is None:
            return False
        return trial.cause is Cause.REACHED_MAX_STEPS or trial.step == trial.reopened_at

    def clear(self, trial_id: int) -> None:
        """Another `bw.Tuner` has begun the trial again, and has recorded that."""
        self.curves[trial_id].roll_back(0)
        self.metrics[trial_id].clear()

    def follow(self, trial: TrialState, new_reports: Sequence[PastReport]) -> None:
        """Take in reports that another `bw.Tuner` has recorded, and has scored the trial by."""
        for report in new_reports:
            self._extend_curve(*report, is_returned=trial.returned and report is new_reports[-1])
        self._rankings.by_step.refresh(trial.id)
        self._rankings.scoreboard.note_progress(trial)

    def add_step(self, trial: TrialState, step: int, metrics: dict[str, Scalar]) -> bool:
        """Take in a report. Returns True if the report gives the step a score."""
        trial.advance_to(step)
        scored = self._extend_curve(trial.id, step, metrics, is_returned=trial.returned)
        if self._goal.score == "mean" and not self._goal.is_plain:
            # A report of any one metric changes its mean, and may give earlier steps their scores.
            self._rankings.by_step.refresh(trial.id)
            self._rescore(trial)
            return scored
        if not scored:
            self._rankings.scoreboard.note_progress(trial)
            return False
        scored_steps = self.curves[trial.id].steps
        previous_step = scored_steps[-2] if len(scored_steps) > 1 else -1
        self._rankings.by_step.refresh(trial.id, previous_step, step)
        self._rescore(trial)
        return True

    def _extend_curve(
        self, trial_id: int, step: int, metrics: dict[str, Scalar], is_returned: bool = False
    ) -> bool:
        self.metrics[trial_id].update(metrics)
        return self.curves[trial_id].extend(self._goal, step, metrics, is_returned)

    def roll_back(
        self, trial: TrialState, step: int | None, before_attempt: int | None = None
    ) -> None:
        """Forget what the trial reported after `step`, or with None all that it reported."""
        if step == trial.step and trial.id in self._before_closing_report:
            return  # The trial has reported nothing since it was reopened.
        self._before_closing_report.pop(trial.id, None)
        from_step = 0 if step is None else step + 1
        trial.roll_back_to(step)
        self._outbox.emit(Supersede(trial.id, from_step, before_attempt=before_attempt))
        self.curves[trial.id].roll_back(from_step)
        self._rankings.by_step.refresh(trial.id)
        self._rescore(trial)

    def forget_reports(self, trial: TrialState) -> None:
        """Let the trial begin again with no trace of its earlier attempts' metrics."""
        self.roll_back(trial, None)
        self.metrics[trial.id].clear()

    def withdraw_closing_report(self, trial: TrialState) -> None:
        """Take back the closing report of a reopened trial. Call this before any new report.

        Otherwise the score that the function had returned would be taken for that of a step. Until
        then the trial keeps that score, as it may fail to get any further.
        """
        other_reports = self._before_closing_report.pop(trial.id, None)
        if other_reports is None:
            return
        trial.set_returned(False)
        self._outbox.emit(SupersedeLastReport(trial.id))
        self.curves[trial.id].roll_back(trial.step)
        for report in other_reports:
            self._extend_curve(*report)
        self._rankings.by_step.refresh(trial.id)
        self._rescore(trial)

    def _rescore(self, trial: TrialState) -> None:
        """Give the trial the scores of the step that counts, after a change of its curve."""
        curve = self.curves[trial.id]
        goal = self._goal
        index = curve.best if goal.score == "best" and not trial.returned else -1
        scores: Scores | None = None
        if goal.score == "mean" and not trial.returned:
            scores = curve.scores_by(goal)
        elif curve.steps and curve.losses[index] < math.inf:
            scores = curve.scores[index]
        step = 0 if scores is None else curve.steps[index]
        if goal.score == "mean":
            trial.set_measurements(len(curve.reported.steps))
        self._rankings.scoreboard.note_progress(trial)
        if scores != trial.scores:
            trial.set_score(scores, step)
            self._rankings.note_score(trial)
        elif step != trial.score_step:
            trial.set_score(scores, step)
