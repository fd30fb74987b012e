"""The tree-structured Parzen estimator (Bergstra et al., 2011), over all parameters at once.

The best trials make one density, and the other trials make a second. Candidates are drawn from the
first density, and the next trial is the candidate with the highest ratio of the first to the
second. Failed trials count as bad. So do running trials, which keeps parallel trials apart. Both
sets of trials are bounded in size, so a suggestion costs the same however long the run is.

The modules that need numpy are imported on first use: numpy is slow to import, and a short run
never gets past its random trials.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from budwood.core.algorithms import DeferredSuggestions, Searcher, Suggestion
from budwood.core.view import RunView, TrialView
from budwood.search.effort import is_crowded, lifetime_of_a_fit
from budwood.search.random import next_grid_cell, suggest_at_random
from budwood.space.distributions import Choice
from budwood.space.nodes import Parameter, Positions
from budwood.validate import require_int

if TYPE_CHECKING:
    from budwood.search.config_matrix import ConfigMatrix

_GOOD_SHARE = 0.15
"""The share of the trials that count as good, which the paper calls gamma."""
_MAX_GOOD = 25
_MAX_BAD = 160
_MAX_RUNNING = 64
_MAX_CANDIDATES = 4096
"""However tight the conditions are, they raise the number of candidates no further."""
_MAX_UNTRIED_OPTIONS = 16
"""Untried options get a trial each only if a choice has so few of them. Going through a long list
of options would leave no trials to the model."""
_CANDIDATES_AT_ONCE = 400
"""A fit draws about so many at a time. More would not stay in the processor's cache."""


class Demands(NamedTuple):
    """The positions that the next trial must have, whatever the model thinks."""

    fixed: Positions
    reason: str | None
    """The reason to record in place of the model's name, if the trial is for an untried option."""


class _Split(NamedTuple):
    """The ids of the trials that make up TPE's two densities."""

    good: list[int]
    """The best trials, best first."""
    bad: list[int]
    """An even sample of the other trials, and the running trials."""


class TPE(Searcher):
    """The tree-structured Parzen estimator, which learns where the good configurations lie.

    `searcher="tpe"` selects this searcher with its default settings.

    Args:
        min_trials: The number of random trials at the start of the search.
        candidates: The number of candidate configurations that are compared for each later trial.

    >>> import budwood as bw
    >>> bw.TPE(min_trials=20)
    TPE(min_trials=20, candidates=24)
    """

    def __init__(self, *, min_trials: int = 10, candidates: int = 24) -> None:
        self.min_trials = require_int("min_trials", min_trials, least=1)
        self.candidates = require_int("candidates", candidates, least=1)
        self._matrix: ConfigMatrix | None = None
        """A cache of the run's configurations, in which a trial's id is its row number."""
        self._fit: Fit | None = None
        """The latest fit, which may serve several trials."""

    def __repr__(self) -> str:
        return f"TPE(min_trials={self.min_trials}, candidates={self.candidates})"

    def start(self, run: RunView) -> None:
        self._matrix = None
        self._fit = None

    def suggest(self, run: RunView, count: int) -> Sequence[Suggestion] | DeferredSuggestions:
        grid_cell = next_grid_cell(run)
        if not run.space.parameters or not self._has_enough_results(run):
            return suggest_at_random(run, "random, until there is enough to learn from", grid_cell)

        matrix = self._updated_matrix(run)
        untried = _positions_of_an_untried_option(run, matrix)
        reason = f"tries {next(iter(untried))}'s untried option" if untried else None
        demands = Demands(grid_cell | untried, reason)
        if self._fit is not None and len(run.trials) in self._fit.later_trials:
            return self._fit.suggest(run, demands)
        return self._ask_model(run, matrix, demands, count)

    def choose(self, run: RunView, trial: TrialView, parameter: Parameter) -> Any:
        if not self._has_enough_results(run):
            return super().choose(run, trial, parameter)
        from budwood.search import parzen
        from budwood.search.config_matrix import ConfigMatrix

        split = _split_trials(run)
        bad = [trial_id for trial_id in split.bad if trial_id != trial.id]
        suggested = _expected_suggestions(run, trial, parameter, split.good)

        def positions_of(other: TrialView) -> Positions:
            in_space = run.space.locate(other.config) if run.space.parameters else {}
            return in_space | other.positions(suggested)

        matrix = ConfigMatrix([*run.space.parameters, *suggested])
        for trial_id in (*split.good, *bad):
            matrix.append(positions_of(run.trials[trial_id]))
        good_rows = list(range(len(split.good)))
        bad_rows = list(range(len(split.good), len(matrix)))
        # The values that the trial has already are held fixed.
        fixed = positions_of(trial)
        densities = parzen.Densities(matrix, good_rows, bad_rows)
        [candidates] = densities.propose(fixed, self.candidates, run.rng)
        return next(candidates)[parameter.name]

    def _has_enough_results(self, run: RunView) -> bool:
        """Return whether the model takes over from the random trials at the start of the run."""
        return len(run.estimates()) + len(run.scoreless) >= self.min_trials

    def _ask_model(
        self, run: RunView, matrix: ConfigMatrix, demands: Demands, free_slots: int
    ) -> Sequence[Suggestion] | DeferredSuggestions:
        self._fit = Fit(run, matrix, self.candidates, self._lifetime_of_a_fit(run, free_slots))
        return self._fit.suggest(run, demands)

    def _lifetime_of_a_fit(self, run: RunView, free_slots: int) -> int:
        """Return how many trials the next fit serves."""
        return lifetime_of_a_fit(run, free_slots) if is_crowded(run) else 1

    def _updated_matrix(self, run: RunView) -> ConfigMatrix:
        """Add a row for each trial that is new since the last suggestion."""
        if self._matrix is None:
            from budwood.search.config_matrix import ConfigMatrix

            self._matrix = ConfigMatrix(run.space.parameters)
        for trial in run.trials[len(self._matrix) :]:
            self._matrix.append(run.space.locate(trial.config))
        return self._matrix


class Fit:
    """TPE's densities as they are now, from which the next `lifetime` trials are drawn.

    Attributes:
        later_trials: The ids of those trials, apart from the first.
    """

    def __init__(self, run: RunView, matrix: ConfigMatrix, candidates: int, lifetime: int) -> None:
        from budwood.search import parzen

        self.later_trials = range(len(run.trials) + 1, len(run.trials) + lifetime)
        self._densities = parzen.Densities(matrix, *_split_trials(run))
        # About `candidates` of the candidates are to meet the conditions.
        needed = math.ceil(candidates / run.space.allowed_share)
        self._candidates = min(needed, max(candidates, _MAX_CANDIDATES))
        self._drawn_ahead: list[Iterator[Positions]] = []
        """The candidates for each of the next trials, as long as those have no fixed positions."""

    def suggest(self, run: RunView, demands: Demands) -> list[Suggestion]:
        if demands.fixed:
            [candidates] = self._draw(run, demands.fixed, trials=1)
            return first_new_candidate(run, candidates, demands, "TPE")
        if not self._drawn_ahead:
            trials_left = self.later_trials.stop - len(run.trials)
            trials = min(trials_left, math.ceil(_CANDIDATES_AT_ONCE / self._candidates))
            self._drawn_ahead = self._draw(run, {}, trials)
        return first_new_candidate(run, self._drawn_ahead.pop(), demands, "TPE")

    def _draw(self, run: RunView, fixed: Positions, trials: int) -> list[Iterator[Positions]]:
        from budwood.surrogates.gaussian_process import single_blas_thread

        with single_blas_thread():
            return self._densities.propose(fixed, self._candidates, run.rng, trials)


def first_new_candidate(
    run: RunView,
    candidates: Iterator[Positions],
    demands: Demands,
    model_name: str,
    memo: str | None = None,
) -> list[Suggestion]:
    """Suggest the most promising of a model's candidates that repeats no trial."""
    for positions in candidates:
        config = run.space.sample(run.rng, positions)
        if run.is_new(config):
            return [Suggestion(config, demands.reason or model_name, memo=memo)]
    reason = "random, as the model's candidates were all tried or not allowed"
    return suggest_at_random(run, reason, demands.fixed)


def _split_trials(run: RunView) -> _Split:
    ranking = run.estimates()
    scoreless = run.scoreless
    good_count = min(math.ceil(_GOOD_SHARE * (len(ranking) + len(scoreless))), _MAX_GOOD)
    good = [trial_id for _, trial_id in ranking[:good_count]]

    # The other trials are thinned out by a stride, from a random offset.
    other_count = len(ranking) - len(good) + len(scoreless)
    stride = math.ceil((other_count + 1) / _MAX_BAD)
    offset = run.rng.randrange(stride)
    bad = [trial_id for _, trial_id in ranking[good_count + offset :: stride]]
    bad += scoreless[offset::stride]

    sampled = set(bad)
    bad += [trial.id for trial in run.running[-_MAX_RUNNING:] if trial.id not in sampled]
    return _Split(good, bad)


def _expected_suggestions(
    run: RunView, trial: TrialView, parameter: Parameter, good: list[int]
) -> list[Parameter]:
    """Return all that `trial` has asked `bw.suggest` for, and all that it will probably ask for.

    The later calls are guessed from the best trial that also asked for `parameter`, so that
    `parameter` is chosen together with them.
    """
    so_far = [*trial.suggested, parameter]
    names = {earlier.name for earlier in so_far}
    for trial_id in good:
        of_good_trial = run.trials[trial_id].suggested
        if parameter in of_good_trial:
            return so_far + [later for later in of_good_trial if later.name not in names]
    return so_far


def _positions_of_an_untried_option(run: RunView, matrix: ConfigMatrix) -> Positions:
    """Return positions that lead to an option with no trial yet, as after an edit of the space.

    The first key is the name of that option's choice. The result is empty if there is no such
    option, and for every second trial, which is left to the model.
    """
    if len(run.trials) % 2 == 0:
        return {}
    for parameter in run.space.parameters:
        distribution = parameter.distribution
        if not isinstance(distribution, Choice) or distribution.grid:
            continue
        untried = matrix.untried_options(parameter)
        if not 0 < len(untried) <= _MAX_UNTRIED_OPTIONS:
            continue
        positions = {parameter.name: run.rng.choice(untried)} | _path_to(parameter, run)
        # An option that is equal to an earlier option is located as the earlier one. It would seem
        # untried for ever, so it is passed over.
        located = run.space.locate(run.space.sample(run.rng, positions))
        if located.items() >= positions.items():
            return positions
    return {}


def _path_to(parameter: Parameter, run: RunView) -> Positions:
    """Return the option that each enclosing choice must take for `parameter` to be active."""
    by_name = {other.name: other for other in run.space.parameters}
    positions = {}
    while parameter.branch is not None:
        choice, option = parameter.branch
        positions[choice] = option
        parameter = by_name[choice]
    return positions
