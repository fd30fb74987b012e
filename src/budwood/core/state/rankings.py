"""All the rankings of a run's trials, which follow each change of a score or a status."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING

from budwood.core.ranking.curves import Curve, Ranking, StepRankings, pareto_ranking
from budwood.core.ranking.scoreboard import Scoreboard
from budwood.protocol.goal import Goal
from budwood.protocol.records import FINISHED, Scores, TrialRecord

if TYPE_CHECKING:
    from budwood.core.ranking.front import Front


class Rankings:
    """Keeps the trials in order of merit, by each of the measures that the core needs."""

    def __init__(self, goal: Goal, trials: Sequence[TrialRecord], curves: list[Curve]) -> None:
        self._trials = trials
        self.by_score = Ranking(goal)
        """The trials that have not failed, by their own scores, even if those are partial."""
        self.finished = Ranking(goal)
        """The completed and stopped trials, without the known results, which have no checkpoint.
        A partial score counts as no score here."""
        self.pareto = pareto_ranking(goal) if goal.has_front else None
        """The trials of `by_score` by all the objectives, if there are several."""
        self.front: Front | None = None
        """The front of the completed and stopped trials, if there are several objectives."""
        if goal.has_front:
            from budwood.core.ranking import front  # Importing numpy is slow.

            self.front = front.Front(goal)
        plain = self.by_score if self.pareto is None else self.pareto
        self.scoreboard = Scoreboard(goal, trials, curves, plain)
        self.by_step = StepRankings(goal, curves, self.scoreboard.repeat_ids)
        self.scoreless: list[int] = []
        """The sorted ids of the trials that failed, or ended without a score that they needed."""
        self.failed: list[int] = []
        """The sorted ids of the trials that failed."""

    def note_score(self, trial: TrialRecord) -> None:
        scores = None if trial.status == "failed" else trial.scores
        self.by_score.set(trial.id, scores)
        if self.pareto is not None:
            self.pareto.set(trial.id, scores)

    def note_status(self, trial: TrialRecord, *, had_finished: bool) -> None:
        if trial.scores is not None or trial.id in self.by_score.losses:
            self.note_score(trial)
        self.note_terms(trial)
        if had_finished or trial.status in FINISHED:
            self._rank_among_finished(trial)
            has_failed = trial.status == "failed"
            lacks_score = trial.status in FINISHED and trial.needs_score and trial.scores is None
            _list_if(has_failed or lacks_score, self.scoreless, trial.id)
            _list_if(has_failed, self.failed, trial.id)

    def note_terms(self, trial: TrialRecord) -> None:
        """Call this when the trial may have changed what it takes for a score to be whole."""
        if self.scoreboard.note_status(trial):
            for trial_id in list(self.finished.losses):
                self._rank_among_finished(self._trials[trial_id])

    def _rank_among_finished(self, trial: TrialRecord) -> None:
        scores = self._scores_once_finished(trial)
        self.finished.set(trial.id, None if trial.is_known_result else scores)
        if self.front is not None:
            self.front.set(trial.id, scores)

    def _scores_once_finished(self, trial: TrialRecord) -> Scores | None:
        if trial.status not in ("completed", "stopped"):
            return None
        if trial.scores is None or self.scoreboard.terms.is_partial(trial):
            return (math.inf,)
        return trial.scores


def _list_if(belongs: bool, sorted_ids: list[int], trial_id: int) -> None:
    """The trials that finish are among the newest, so little of the list has to move."""
    index = bisect_left(sorted_ids, trial_id)
    if sorted_ids[index : index + 1] == [trial_id]:
        del sorted_ids[index]
    if belongs:
        sorted_ids.insert(index, trial_id)
