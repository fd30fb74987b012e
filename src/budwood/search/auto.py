"""What `searcher="auto"` does, unless the space is a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from budwood.core.algorithms import DeferredSuggestions, Suggestion
from budwood.core.view import RunView
from budwood.search.effort import affordable_observations
from budwood.search.random import next_grid_cell, spread_from, suggest_at_random
from budwood.search.tpe import TPE, Demands, first_new_candidate
from budwood.space.distributions import Choice

if TYPE_CHECKING:
    from budwood.search.config_matrix import ConfigMatrix

_MAX_RANDOM_TRIALS = 10
"""A run begins with four more random trials than the space has parameters, up to this number."""
_EXTRA_RANDOM_TRIALS = 6
"""A run that pauses trials begins with so many more, as a trial that is paused early is cheap."""
_RANDOM_TRIALS_BESIDE_GUIDES = 3
"""So many random trials test whether the guides from related results are any good."""
_MAX_GP_FEATURES = 200
_MAX_OBSERVATIONS_FOR_FAVOURITES = 400
"""The driver waits for this fit, so it stays small."""


class AutoSearcher(TPE):
    """Uses Gaussian processes for as long as the trials are worth them, and else the quicker TPE.

    TPE also serves the spaces that are written as code, or that have hundreds of options.
    """

    def suggest(self, run: RunView, count: int) -> Sequence[Suggestion] | DeferredSuggestions:
        if run.members:
            # A population's first round says too little for a model, and copies need variety.
            positions = spread_from(run, run.members) | next_grid_cell(run)
            return suggest_at_random(run, "random, away from the other members", positions)
        return super().suggest(run, count)

    def _has_enough_results(self, run: RunView) -> bool:
        random_trials = _MAX_RANDOM_TRIALS
        if run.space.parameters:
            random_trials = min(len(run.space.parameters) + 4, _MAX_RANDOM_TRIALS)
        if run.paused:
            random_trials += _EXTRA_RANDOM_TRIALS
        return len(run.estimates()) + len(run.scoreless) >= random_trials or _guides_lead(run)

    def _max_observations(self, run: RunView, free_slots: int) -> int:
        return affordable_observations(run, free_slots)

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
    ranking = run.estimates()
    if not ranking:
        return False
    distributions = (parameter.distribution for parameter in run.space.parameters)
    feature_count = sum(each.size if isinstance(each, Choice) else 1 for each in distributions)
    _, best_id = ranking[0]
    is_space_as_code = bool(run.trials[best_id].suggested)
    return feature_count <= _MAX_GP_FEATURES and not is_space_as_code
