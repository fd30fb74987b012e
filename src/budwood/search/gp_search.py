"""Bayesian optimisation with Gaussian processes: the choice of one trial.

A process models a trial's loss from its configuration and from how far it has trained. So a trial
that was paused or stopped early counts as a result at that early time, and not as a final result.

Two kinds of choice take turns. A *global* choice models the whole space, and may go anywhere. A
*local* choice fits a second process to the neighbours of the best configuration alone. That process
sees differences which are far too small for the first, so it closes in on an optimum quickly.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from budwood.core.view import RunView
from budwood.search.config_matrix import Array, ConfigMatrix
from budwood.search.gp_acquisition import (
    DistanceToTarget,
    Fits,
    LowerConfidenceBound,
    Models,
    Region,
)
from budwood.search.gp_candidates import CandidateSearch
from budwood.search.gp_features import FeatureMap
from budwood.search.gp_training_data import collect_training_data
from budwood.space.nodes import Positions
from budwood.surrogates.gaussian_process import Assumptions, blas_libraries, single_blas_thread
from budwood.surrogates.kernels import Prior
from budwood.surrogates.warp import compress_outliers, warp

_GLOBAL = Assumptions(noise=Prior(0.01, 2), is_additive=True)
_MARGINS = (0.1, 0.6)
"""A global choice aims to beat the best trial by one of these margins, in standard deviations.
They ignore the budget, so a run whose budget is raised goes on like a run that always had it."""
_BOLD_MARGIN = 0.8
"""If poor trials are stopped early, a bold choice costs little. It has this margin, and grows rare
as the budget is spent, which the default scheduler goes by as well."""
_INCUMBENTS = 5
"""A global choice draws many of its candidates near so many of the best trials."""

_LOCAL = Assumptions(length_scale=1, noise=Prior(0.003, 2), is_quadratic=True)
_LOCAL_EXPLORATION = 0.7
_FIRST_LOCAL_TRIAL = 14
_LOCAL_PERIOD = 2
_LOCAL_PERIOD_WITH_STEPS = 3
"""One in so many choices is local. If trials are stopped early, most are too short to refine."""
_NEIGHBOURS = 10
_NEIGHBOURS_PER_NUMBER = 3
_FINE_HALF_STEP = 0.01
"""A local choice needs some parameter whose values lie closer together than twice this."""
_CONVERGED = 1e-6
"""If the three best losses differ by less than this share, there is nothing left to refine."""

_MIN_HORIZON = 0.6
"""The time that is forecast if most trials end sooner. Later forecasts would be too uncertain."""
_MAX_EXTRAPOLATION = 0.3
"""How far the time that is forecast may lie beyond the latest observation."""
_MAX_PENDING = 32
"""How many of the running trials the model is told about."""
_MEMOS_READ = 32


class Outcome(NamedTuple):
    """The candidates for one trial."""

    is_local: bool
    candidates: Iterator[Positions]
    """The most promising candidate comes first."""
    memo: str
    """The fitted hyperparameters. The next fit begins with them, also in a continued run."""


class TrialChoice:
    """Copies what it needs of the run when it is made, so that `compute` may go on any thread.

    `matrix` must have a row for each trial of the run, and some trial must have a score.
    """

    def __init__(
        self, run: RunView, matrix: ConfigMatrix, fixed: Positions, max_observations: int
    ) -> None:
        blas_libraries()
        rng = np.random.default_rng(run.rng.getrandbits(64))
        self._matrix = matrix
        self._feature_map = FeatureMap(matrix)
        self._candidates = CandidateSearch(matrix, self._feature_map, fixed, rng)
        self._data = collect_training_data(run, rng, max_observations)
        self._rows = matrix.rows[self._data.trial_ids]
        self._features = self._feature_map.of(self._rows)
        pending = [trial.id for trial in run.running[-_MAX_PENDING:] if not trial.steps]
        self._pending_features = self._feature_map.of(matrix.rows[pending])
        self._earlier_fits = _latest_fits(run)

        times = self._data.times
        usual_time = max(np.median(times), _MIN_HORIZON)
        self._horizon = min(usual_time, times.max() + _MAX_EXTRAPOLATION)
        has_steps = times.min() < 1
        if has_steps:
            self._margin = _BOLD_MARGIN if rng.random() > run.share_spent else min(_MARGINS)
        else:
            self._margin = rng.choice(_MARGINS)
        period = _LOCAL_PERIOD_WITH_STEPS if has_steps else _LOCAL_PERIOD
        turn = run.configurations - _FIRST_LOCAL_TRIAL
        self._is_local_turn = turn >= 0 and turn % period == 0

    def compute(self) -> Outcome:
        with single_blas_thread():
            models = self._global_models()
            _, firsts = np.unique(self._data.trial_ids, return_index=True)
            means = models.forecast(self._features[firsts]).mean
            best_rows = self._rows[firsts[np.argsort(means)[:_INCUMBENTS]]]

            local = self._local_models(best_rows[0], models) if self._is_local_turn else None
            if local is None:
                models.add_pending(self._pending_features)
                distance = DistanceToTarget(models, means.min() - self._margin)
                rows = self._candidates.everywhere(distance, best_rows)
            else:
                local.add_pending(self._pending_features)
                bound = LowerConfidenceBound(local, _LOCAL_EXPLORATION)
                rows = self._candidates.nearby(bound, best_rows[0])
        memo = json.dumps({"fits": models.fits}, separators=(",", ":"))
        return Outcome(local is not None, map(self._matrix.decode, rows), memo)

    def favourites(self) -> list[int]:
        """Return the observed trials by their forecasts, in which neighbours even out the luck."""
        trial_ids, firsts = np.unique(self._data.trial_ids, return_index=True)
        with single_blas_thread():
            means = self._global_models().forecast(self._features[firsts]).mean
        ranked: list[int] = trial_ids[np.argsort(means, kind="stable")].tolist()
        return ranked

    def _global_models(self) -> Models:
        data = self._data._replace(losses=warp(self._data.losses))
        groups = self._feature_map.groups
        cube = Region(np.zeros(len(groups)), np.ones(len(groups)))
        return Models(
            data, self._features, groups, cube, self._horizon, _GLOBAL, self._earlier_fits
        )

    def _local_models(self, best_row: Array, global_models: Models) -> Models | None:
        """Model the neighbours of `best_row`, or return None if there is nothing to refine."""
        half_steps = self._matrix.half_steps
        is_active = ~np.isnan(best_row[self._matrix.numeric_columns])
        if not (is_active & (half_steps < _FINE_HALF_STEP)).any():
            return None

        # Distances are in length scales, so a parameter that matters little has a wide region.
        scales = global_models.length_scales
        scales = np.minimum(scales, 2 * np.median(scales))
        [centre] = self._feature_map.of(best_row[None])
        squares = ((self._features - centre) / scales) ** 2
        count = _NEIGHBOURS + _NEIGHBOURS_PER_NUMBER * is_active.sum()
        nearest = np.argsort(squares.sum(1), kind="stable")[:count]
        data = self._data.subset(nearest)
        if _has_converged(data.losses):
            return None

        numbers = len(half_steps)
        usual_distance = np.median(squares[nearest, :numbers].sum(1) / is_active.sum()) ** 0.5
        radii = np.ones(len(centre))
        radii[:numbers] = np.maximum(2 * usual_distance * scales[:numbers], 3 * half_steps) + 1e-9
        region = Region(np.maximum(centre - radii, 0), np.minimum(centre + radii, 1))
        data = data._replace(losses=compress_outliers(data.losses), log_costs=None)
        groups = self._feature_map.groups
        return Models(data, self._features[nearest], groups, region, self._horizon, _LOCAL, {})


def _has_converged(losses: Array) -> bool:
    best, *_, third = np.sort(np.pad(losses, (0, 1), "maximum"))[:3].tolist()
    return not third - best > _CONVERGED * abs(best)


def _latest_fits(run: RunView) -> Fits:
    """Return the hyperparameters in the memo of the newest trial that this searcher has chosen."""
    for trial in reversed(run.trials[-_MEMOS_READ:]):
        if trial.memo and trial.memo.startswith('{"fits":'):
            fits: Fits = json.loads(trial.memo)["fits"]
            return fits
    return {}
