"""Which trials are good enough to keep a checkpoint for their score, and which no longer are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import islice

from budwood.core.ranking.curves import Ranking
from budwood.core.ranking.final import FinalRanking
from budwood.core.state import RunState
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.records import FINISHED


class Merit:
    """Answers each way in which a trial's checkpoints depend on the scores of other trials."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._settings = state.settings
        self._finished = state.rankings.finished.entries
        self._last_cutoff = math.inf
        self._last_terms = state.scoreboard.terms
        self._last_leading_ids: set[int] = set()
        self._winner_ids: set[int] = set()
        """The winners that retraining serves. The rankings of a live run may favour others."""
        retrained = {trial.id for trial in state.trials if _was_retrained(trial)}
        if retrained:
            winner_ids = FinalRanking(state.trials, state.settings.goal).winners
            self._winner_ids = retrained.intersection(winner_ids)

    def cutoff(self) -> float:
        """Returns the loss to beat for a place among the best trials.

        Only finished trials count. A trial that may still fail or be rolled back cannot be relied
        on to hold the best checkpoint.
        """
        places = self._settings.keep_checkpoints
        if len(self._finished) < places:
            return math.inf
        loss, _ = self._finished[places - 1]
        return loss

    def is_among_best_finished(self, trial: TrialState, places: int) -> bool:
        loss = self._finished.keys.get(trial.id)
        if loss is None:
            return False
        return len(self._finished) <= places or (loss, trial.id) <= self._finished[places - 1]

    def may_win_otherwise(self, trial: TrialState) -> bool:
        """Returns True if the trial may win by other means than its own first objective."""
        return self.is_winner(trial) or self._is_on_front(trial) or self._stands_for_a_leader(trial)

    def _is_on_front(self, trial: TrialState) -> bool:
        front = self._state.rankings.front
        if front is None or trial.scores is None:
            return False
        return not front.is_dominated(trial.id, trial.scores)

    def _stands_for_a_leader(self, trial: TrialState) -> bool:
        """Returns True if the trial is the best repeat of a configuration that may yet win."""
        scoreboard = self._state.scoreboard
        if not scoreboard.has_repeats:
            return False
        summary = scoreboard.summary_of(trial)
        if summary is None or summary.best != trial.id:
            return False
        if trial.confirms or any(each.turn is not None for each in scoreboard.repeats_of(trial)):
            return True
        if self._settings.goal.has_front:
            return scoreboard.at_rest().place(trial.id) == 0
        return trial.id in self._leading_ids()

    def _leading_ids(self) -> set[int]:
        """Returns the trials that stand for the best of the configurations at rest."""
        ranking = self._state.scoreboard.at_rest()
        if not isinstance(ranking, Ranking):
            return set(ranking.front_ids())
        # A known result has no checkpoint, and so takes no place.
        trials = self._state.trials
        trained = (each for _, each in ranking.entries if not trials[each].is_known_result)
        return set(islice(trained, self._settings.keep_checkpoints))

    # The winners.

    def is_winner(self, trial: TrialState) -> bool:
        return trial.id in self._winner_ids

    def set_winners(self, ids: set[int]) -> None:
        for trial_id in self._winner_ids - ids:
            self._state.trials[trial_id].touch()
        self._winner_ids = ids

    # What the changes of some trials do to the others.

    def take_overtaken(self, changed: Sequence[TrialState], holder_ids: Iterable[int]) -> set[int]:
        """Returns the ids of the trials that may have lost their merit since the last call.

        Args:
            changed: The trials that have changed since then.
            holder_ids: All the trials that have checkpoints.
        """
        state = self._state
        ids = self._fallen_behind_the_cutoff()
        newcomers = sum(trial.status in FINISHED for trial in changed)
        if newcomers:
            ids.update(self._just_behind(self._settings.keep_checkpoints, newcomers))
            if self._settings.population:
                ids.update(self._just_behind(1, newcomers))
        front = state.rankings.front
        if front is not None and (moved_ids := front.take_changed_ids()):
            ids.update(moved_ids)
            ids.update(each.id for each in state.paused.values() if len(each.checkpoints) > 1)
        if state.scoreboard.has_repeats:
            ids.update(self._affected_by_means(changed))
        if state.scoreboard.terms != self._last_terms:
            self._last_terms = state.scoreboard.terms
            ids.update(holder_ids)
        return ids

    def _fallen_behind_the_cutoff(self) -> set[int]:
        old_cutoff = self._last_cutoff
        self._last_cutoff = cutoff = self.cutoff()
        if cutoff >= old_cutoff:
            return set()
        entries = self._state.ranking.entries
        start = entries.count_below(cutoff, math.inf)
        end = entries.count_below(old_cutoff, math.inf)
        return {trial_id for _, trial_id in entries[start:end]}

    def _just_behind(self, places: int, count: int) -> list[int]:
        """Each trial that finishes can push one other trial out of the best `places`."""
        return [trial_id for _, trial_id in self._finished[places : places + count]]

    def _affected_by_means(self, changed: Sequence[TrialState]) -> set[int]:
        """Returns the repeats of the changed trials, and the trials that no longer lead."""
        leading_ids = self._leading_ids()
        ids = self._last_leading_ids - leading_ids
        self._last_leading_ids = leading_ids
        for trial in changed:
            repeats = self._state.scoreboard.repeats_of(trial)
            ids.update(each.id for each in repeats if each.status != "running")
        return ids


def _was_retrained(trial: TrialState) -> bool:
    return bool(trial.attempts) and trial.attempts[-1].is_retraining
