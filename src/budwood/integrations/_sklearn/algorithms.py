"""The default searcher and scheduler, as a search over an estimator's parameters needs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from budwood.core.algorithms import Decision, DeferredSuggestions, Suggestion
from budwood.core.view import RunView, TrialView
from budwood.schedule.paired import PairedScheduler
from budwood.search.auto import AutoSearcher
from budwood.search.effort import untimed_observations
from budwood.search.random import next_grid_cell, spread_from, suggest_at_random


class CandidateSearcher(AutoSearcher):
    """Spreads the first candidates evenly, and ignores the clock so that a seed repeats a search.

    A short search seldom finds its way to a region that its first candidates have missed.
    """

    def suggest(self, run: RunView, count: int) -> Sequence[Suggestion] | DeferredSuggestions:
        if self._has_enough_results(run):
            return super().suggest(run, count)
        positions = spread_from(run, list(run.trials)) | next_grid_cell(run)
        return suggest_at_random(run, "random, away from the other candidates", positions)

    def _max_observations(self, run: RunView, free_slots: int) -> int:
        return untimed_observations(run)

    def _lifetime_of_a_fit(self, run: RunView, free_slots: int) -> int:
        return 1

    def _suits_evolution(self, run: RunView) -> bool:
        return False


class FoldScheduler(PairedScheduler):
    """Drops a candidate only in favour of a whole one, so that the winner has run every fold."""

    def __init__(self, may_drop: Callable[[], bool]) -> None:
        self._may_drop = may_drop

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        if not self._may_drop() or not run.ranking():
            return None
        return super().after_step(run, trial)
