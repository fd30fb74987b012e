"""The rankings of a live run, each of which holds only scores that can be compared fairly.

In most runs a trial's score is that of one of its steps, and no configuration is repeated. All
these rankings are then the plain ranking by score, and cost nothing. Otherwise each is built when
it is first asked for, and from then on follows only the trials that have changed.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from budwood.core.ranking.curves import Curve, Ranking, pareto_ranking
from budwood.core.ranking.estimates import BEST_REFERENCES, SPREAD_REFERENCES, Estimator, Reference
from budwood.core.ranking.repeats import Repeats, has_whole_score, take_together
from budwood.core.ranking.terms import TermsTally, has_returned_after_steps, is_at_rest
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scores, TrialRecord

if TYPE_CHECKING:
    from budwood.core.ranking.pareto import ParetoRanking

_ROUNDING = 1e-6
"""A returned score equals a reported score if their relative difference is below this."""


class _LazyRanking:
    """A ranking that catches up with the changed trials when it is read."""

    def __init__(
        self,
        goal: Goal,
        trials: Sequence[TrialRecord],
        scores_of: Callable[[TrialRecord], Scores | None],
    ) -> None:
        self._goal = goal
        self._trials = trials
        self._scores_of = scores_of
        self._ranking: Ranking | ParetoRanking | None = None
        self._changed: set[int] = set()

    def note_change(self, trial_id: int) -> None:
        if self._ranking is not None:
            self._changed.add(trial_id)

    def forget(self) -> None:
        self._ranking = None

    def read(self) -> Ranking | ParetoRanking:
        if self._ranking is None:
            pairs = ((trial.id, self._scores_of(trial)) for trial in self._trials)
            scored = ((trial_id, scores) for trial_id, scores in pairs if scores)
            make_ranking = pareto_ranking if self._goal.has_front else Ranking
            self._ranking = make_ranking(self._goal, scored)
        else:
            for trial_id in self._changed:
                self._ranking.set(trial_id, self._scores_of(self._trials[trial_id]))
        self._changed.clear()
        return self._ranking


class Scoreboard:
    """Tells which scores are partial, and gives the means of repeats and the estimates of scores.

    Every answer follows from the trials and their curves as they are now, and never from the order
    in which they changed. So a continued run gets the answers of an unbroken run.

    Args:
        plain: The ranking of all trials by their own scores.
    """

    def __init__(
        self,
        goal: Goal,
        trials: Sequence[TrialRecord],
        curves: Sequence[Curve],
        plain: Ranking | ParetoRanking,
    ) -> None:
        self._goal = goal
        self._trials = trials
        self._curves = curves
        self._plain = plain
        self._tally = TermsTally(goal)
        self.terms = self._tally.terms()
        self._repeat_ids: dict[int, list[int]] = {}
        """The trials of each configuration that has several, by the id of the first."""
        self.confirmed: set[int] = set()
        """The first trials of the configurations that `confirm` has run again."""
        self._summaries: dict[int, Repeats | None] = {}
        self._returned_ids: list[int] = []
        """The sorted ids of the trials that returned a score after their steps."""
        self._unlike_ids: set[int] = set()
        """The trials of `_returned_ids` whose returned score differs from their reported scores."""
        self._estimator: Estimator | None = None
        self._references: list[tuple[int, Scores | None]] = []

        self._whole = _LazyRanking(goal, trials, self._whole_scores)
        self._alike = _LazyRanking(goal, trials, self._mean_or_own_scores)
        self._reported = _LazyRanking(goal, trials, self._reported_scores)
        self._estimated = _LazyRanking(goal, trials, self._mean_or_estimated_scores)
        self._at_rest = _LazyRanking(goal, trials, self._scores_of_resting_configuration)
        self._rankings = (self._whole, self._alike, self._reported, self._estimated, self._at_rest)

    # Following the trials.

    def add(self, trial: TrialRecord) -> None:
        if trial.repeat_of is not None:
            self._repeat_ids.setdefault(trial.repeat_of, [trial.repeat_of]).append(trial.id)
        if trial.confirms:
            self.confirmed.add(trial.first_repeat)

    def note_progress(self, trial: TrialRecord) -> None:
        """Call this when the trial has done a step, or has given steps up."""
        if self._is_plain:
            return
        self._summaries.pop(trial.first_repeat, None)
        for trial_id in self._repeat_ids.get(trial.first_repeat, (trial.id,)):
            for ranking in self._rankings:
                ranking.note_change(trial_id)

    def note_status(self, trial: TrialRecord) -> bool:
        """Call this when the trial's status has changed. Returns True if `terms` has changed."""
        if trial.step <= 1 and (trial.scores is None or trial.returned) and self._is_plain:
            # A trial that has yet to run, or that has only returned a score, shows nothing new.
            self._tally.forget(trial.id)
            return False
        before = (self.terms, self.steps_give_scores)
        self._note_return(trial)
        self._tally.note(trial)
        self.terms = terms = self._tally.terms()
        self.note_progress(trial)
        if (terms, self.steps_give_scores) == before:
            return False
        self._summaries.clear()
        for ranking in self._rankings:
            ranking.forget()
        return terms != before[0]

    def _note_return(self, trial: TrialRecord) -> None:
        index = bisect_left(self._returned_ids, trial.id)
        if self._returned_ids[index : index + 1] == [trial.id]:
            del self._returned_ids[index]
            self._unlike_ids.discard(trial.id)
        if has_returned_after_steps(trial):
            insort(self._returned_ids, trial.id)
            if not _returned_what_it_reported(trial, self._curves[trial.id]):
                self._unlike_ids.add(trial.id)

    # The run as a whole.

    @property
    def _is_plain(self) -> bool:
        """True if the plain ranking by each trial's own score serves every purpose."""
        return not (self._repeat_ids or self.terms.needs_the_end)

    @property
    def has_repeats(self) -> bool:
        return bool(self._repeat_ids)

    @property
    def steps_give_scores(self) -> bool:
        """True if the score of a step is on the scale of the scores that can win."""
        returns_others = self.terms.returns_scores and bool(self._unlike_ids)
        return not (self.terms.is_mean or returns_others)

    def whole(self) -> Ranking | ParetoRanking:
        """Returns the trials that can win, each ranked by the mean of its repeats."""
        return self._plain if self._is_plain else self._whole.read()

    def alike(self) -> Ranking | ParetoRanking:
        """Returns the trials of `whole`, and the partial trials too if their scale is the same."""
        if not self.steps_give_scores:
            return self.whole()
        return self._alike.read() if self._repeat_ids else self._plain

    def reported(self) -> Ranking | ParetoRanking:
        """Returns the trials by what each has reported, whatever it has returned."""
        return self._reported.read() if self.terms.returns_scores else self._plain

    def estimated(self) -> Ranking | ParetoRanking:
        """Returns all the trials. A partial score on another scale is replaced by an estimate."""
        if self.steps_give_scores:
            return self.alike()
        self._choose_references()
        return self._estimated.read()

    def at_rest(self) -> Ranking | ParetoRanking:
        """Returns one trial for each configuration of which no trial is due to run."""
        return self._at_rest.read()

    # One trial.

    def repeat_ids(self, trial_id: int) -> Sequence[int]:
        """Returns the ids of all the trials of this trial's configuration."""
        return self._repeat_ids.get(self._trials[trial_id].first_repeat, (trial_id,))

    def repeats_of(self, trial: TrialRecord) -> list[TrialRecord]:
        """Returns all the trials of this trial's configuration."""
        return [self._trials[trial_id] for trial_id in self.repeat_ids(trial.id)]

    def summary_of(self, trial: TrialRecord) -> Repeats | None:
        """Returns the summary of all the repeats of this trial's configuration."""
        first_id = trial.first_repeat
        if first_id not in self._repeat_ids:
            return take_together([trial], self._goal, self.terms)
        if first_id not in self._summaries:
            repeats = self.repeats_of(trial)
            self._summaries[first_id] = take_together(repeats, self._goal, self.terms)
        return self._summaries[first_id]

    def estimate_of(self, trial: TrialRecord) -> Scores | None:
        """Returns the trial's own scores, or an estimate if they are on another scale."""
        if trial.status == "failed":
            return None
        if self.steps_give_scores or not self.terms.is_partial(trial):
            return trial.scores
        return self._choose_references().estimate(self._curves[trial.id].reported)

    def _choose_references(self) -> Estimator:
        # A known result has no steps that a partial trial could be compared with.
        whole_ids = (trial_id for _, trial_id in self.whole().entries)
        own_ids = (each for each in whole_ids if not self._trials[each].is_known_result)
        best_ids = list(islice(own_ids, BEST_REFERENCES))
        spread_ids = self._returned_ids[:SPREAD_REFERENCES]
        references = [(each, self._trials[each].scores) for each in best_ids + spread_ids]
        if self._estimator is None or references != self._references:
            self._references = references
            best = [self._reference(trial_id) for trial_id in best_ids]
            spread = [self._reference(trial_id) for trial_id in spread_ids]
            self._estimator = Estimator(self._goal, best, spread)
            self._estimated.forget()
        return self._estimator

    def _reference(self, trial_id: int) -> Reference:
        scores = self._trials[trial_id].scores
        assert scores is not None
        return Reference(self._curves[trial_id].reported, scores)

    # What each ranking holds for a trial.

    def _whole_scores(self, trial: TrialRecord) -> Scores | None:
        if not has_whole_score(trial, self.terms):
            return None
        if trial.first_repeat not in self._repeat_ids:
            return trial.scores
        summary = self.summary_of(trial)
        return summary.means if summary else None

    def _mean_or_own_scores(self, trial: TrialRecord) -> Scores | None:
        if trial.status == "failed":
            return None
        return self._whole_scores(trial) or trial.scores

    def _mean_or_estimated_scores(self, trial: TrialRecord) -> Scores | None:
        if trial.scores is None or trial.status == "failed":
            return None
        assert self._estimator is not None
        whole = self._whole_scores(trial)
        return whole or self._estimator.estimate(self._curves[trial.id].reported)

    def _reported_scores(self, trial: TrialRecord) -> Scores | None:
        curve = self._curves[trial.id]
        if trial.status == "failed":
            return None
        if curve.before_return is not None:
            return curve.before_return.scores_by(self._goal)
        return trial.scores

    def _scores_of_resting_configuration(self, trial: TrialRecord) -> Scores | None:
        summary = self.summary_of(trial)
        if summary is None or summary.best != trial.id:
            return None
        repeats = self.repeats_of(trial)
        if all(is_at_rest(each) or each.status == "failed" for each in repeats):
            return summary.means
        return None


def _returned_what_it_reported(trial: TrialRecord, curve: Curve) -> bool:
    """Returns True if the returned score is that of the trial's last step or of its best step."""
    reported = curve.before_return
    if reported is None or trial.scores is None:
        return True
    for scores in (reported.scores[-1], reported.scores[reported.best]):
        pairs = zip(scores, trial.scores, strict=True)
        if all(math.isclose(one, other, rel_tol=_ROUNDING) for one, other in pairs):
            return True
    # After a `break`, the returned score has taken the place of the last step's report.
    has_lost_last_report = trial.max_steps is not None and reported.steps[-1] < trial.step
    values = [scores[0] for scores in reported.scores]
    return has_lost_last_report and min(values) <= trial.scores[0] <= max(values)
