"""What `searcher="auto"` does, unless the space is a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from budwood.core.algorithms import DeferredSuggestions, Suggestion
from budwood.core.view import RunView
from budwood.search.effort import (
    affordable_observations,
    is_long_run_of_cheap_trials,
    lifetime_of_a_fit,
)
from budwood.search.random import next_grid_cell, spread_from, suggest_at_random
from budwood.search.tpe import TPE, Demands, first_new_candidate
from budwood.space.distributions import Choice

if TYPE_CHECKING:
    from budwood.search.config_matrix import ConfigMatrix
    from budwood.search.evolution import Evolution

_MAX_RANDOM_TRIALS = 10
"""A run begins with four more random trials than the space has parameters, up to this number."""
_EXTRA_RANDOM_TRIALS = 6
"""A run that pauses trials begins with so many more, as a trial that is paused early is cheap."""
_RANDOM_TRIALS_BESIDE_GUIDES = 3
"""So many random trials test whether the guides from related results are any good."""
_MAX_GP_FEATURES = 200
_MAX_OBSERVATIONS_FOR_FAVOURITES = 400
"""The driver waits for this fit, so it stays small."""
_SHARE_BETWEEN_TIMINGS = 1 / 16
_MAX_TRIALS_BETWEEN_TIMINGS = 32
"""Whether trials are cheap is asked again once the run has grown by that share, or by so many."""


class AutoSearcher(TPE):
    """Uses Gaussian processes for as long as the trials are worth them, and else the quicker TPE.

    TPE also serves the spaces that are written as code, or that have hundreds of options. A long
    run of trials that cost less than either model is left to evolution.
    """

    _evolution: Evolution | None = None
    """It is there for as long as the trials are cheap."""
    _next_timing = 0
    """The number of trials at which they are timed again."""

    def start(self, run: RunView) -> None:
        super().start(run)
        self._evolution = None
        self._next_timing = 0

    def suggest(self, run: RunView, count: int) -> Sequence[Suggestion] | DeferredSuggestions:
        if run.members:
            # A population's first round says too little for a model, and copies need variety.
            positions = spread_from(run, run.members) | next_grid_cell(run)
            return suggest_at_random(run, "random, away from the other members", positions)
        if len(run.trials) >= self._next_timing and self._has_enough_results(run):
            self._decide_on_evolution(run)
        if self._evolution is not None and run.estimates():
            return self._evolution.suggest(run)
        return super().suggest(run, count)

    def _decide_on_evolution(self, run: RunView) -> None:
        trials = len(run.trials)
        interval = min(int(_SHARE_BETWEEN_TIMINGS * trials), _MAX_TRIALS_BETWEEN_TIMINGS)
        self._next_timing = trials + interval
        if not self._suits_evolution(run):
            self._evolution = None
        elif self._evolution is None:
            from budwood.search.evolution import Evolution  # Other runs skip this import.

            self._evolution = Evolution(run.space)

    def _suits_evolution(self, run: RunView) -> bool:
        if len(run.directions) != 1 or not run.space.parameters or not run.estimates():
            return False
        return not _is_space_as_code(run) and is_long_run_of_cheap_trials(run)

    def _has_enough_results(self, run: RunView) -> bool:
        random_trials = _MAX_RANDOM_TRIALS
        if run.space.parameters:
            random_trials = min(len(run.space.parameters) + 4, _MAX_RANDOM_TRIALS)
        if run.paused:
            random_trials += _EXTRA_RANDOM_TRIALS
        return len(run.estimates()) + len(run.scoreless) >= random_trials or _guides_lead(run)

    def _max_observations(self, run: RunView, free_slots: int) -> int:
        return affordable_observations(run, free_slots)

    def _lifetime_of_a_fit(self, run: RunView, free_slots: int) -> int:
        can_afford_more = self._max_observations(run, free_slots) > 0
        return 1 if can_afford_more else lifetime_of_a_fit(run, free_slots)

    def _ask_model(
        self, run: RunView, matrix: ConfigMatrix, demands: Demands, free_slots: int
    ) -> Sequence[Suggestion] | DeferredSuggestions:
        max_observations = self._max_observations(run, free_slots)
        if not max_observations or not _suits_a_gaussian_process(run):
            return super()._ask_model(run, matrix, demands, free_slots)
        from budwood.search import gp_search  # It needs numpy, which is slow to import.

        def finish(run: RunView, outcome: gp_search.Outcome) -> list[Suggestion]:
            reason = "Gaussian process, near the best" if outcome.is_local else "Gaussian process"
            return first_new_candidate(run, outcome.candidates, demands, reason, outcome.memo)

        choice = gp_search.TrialChoice(run, matrix, demands.fixed, max_observations)
        return DeferredSuggestions(choice.compute, finish)

    def favourites(self, run: RunView) -> Sequence[int]:
        max_observations = min(self._max_observations(run, 1), _MAX_OBSERVATIONS_FOR_FAVOURITES)
        has_model = run.space.parameters and self._has_enough_results(run)
        if not (has_model and max_observations and _suits_a_gaussian_process(run)):
            return ()
        from budwood.search import gp_search

        matrix = self._updated_matrix(run)
        return gp_search.TrialChoice(run, matrix, {}, max_observations).favourites()


def _guides_lead(run: RunView) -> bool:
    """Return whether the better half of the guides has beaten the random trials that test them.

    Such guides take the place of further random trials. Guides that are no better than chance would
    only tie the model to a mediocre region.
    """
    guides = run.guides
    if not guides:
        return False
    tested = guides[-1] + 1 + _RANDOM_TRIALS_BESIDE_GUIDES * run.repeats
    if len(run.estimates()) + len(run.scoreless) < tested:
        return False
    ranked = [trial_id for _, trial_id in run.estimates() if trial_id < tested]
    leaders = ranked[: math.ceil(len(guides) / 2)]
    return bool(leaders) and set(leaders) <= set(guides)


def _suits_a_gaussian_process(run: RunView) -> bool:
    if not run.estimates():
        return False
    distributions = (parameter.distribution for parameter in run.space.parameters)
    feature_count = sum(each.size if isinstance(each, Choice) else 1 for each in distributions)
    return feature_count <= _MAX_GP_FEATURES and not _is_space_as_code(run)


def _is_space_as_code(run: RunView) -> bool:
    """Return whether the best trial has called `bw.suggest`. Some trial must have a score."""
    _, best_id = run.estimates()[0]
    return bool(run.trials[best_id].suggested)
