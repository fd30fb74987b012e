"""Bayesian optimisation with a Gaussian process and a confidence bound (GP-UCB).

The process models a trial's loss from its configuration and from how far it has trained. So a trial
that was paused or stopped early counts as a result at that early time, and not as a final result.

Losses are minimised, so the acquisition function is the lower confidence bound,
mean - exploration * standard deviation. Its minimum is sought by random and then local search.
"""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Real

import numpy as np

from budwood.core.view import RunView
from budwood.search.config_matrix import Array, ConfigMatrix
from budwood.search.gp_training_data import TrainingData, collect_training_data
from budwood.space.distributions import Choice, Distribution, Numeric
from budwood.space.tree import Positions
from budwood.surrogates.gaussian_process import GaussianProcess, single_blas_thread

_EXPLORATION = 1.7
"""How many standard deviations the confidence bound lies below the mean."""
_MIN_HORIZON = 0.6
"""The time that is forecast if most trials end sooner. Later forecasts would be too uncertain."""
_MAX_EXTRAPOLATION = 0.3
"""How far the time that is forecast may lie beyond the latest observation."""
_VIOLATION_PENALTY = 50
"""What a candidate's bound rises by, for each unit of constraint violation that is expected."""
_VIOLATION_MARGIN = 0.01
"""The penalty begins this far inside the feasible region."""
_MAX_PENDING = 32
"""How many of the running trials the model is told about."""
_MAX_LEVELS = 32
"""A numeric parameter with more values than this is treated as continuous."""

_RANDOM_CANDIDATES = 100
_INCUMBENTS = 5
"""How many of the best trials the local search starts from."""
_LOCAL_CANDIDATES = 150
_LOCAL_RADIUS = 0.15
_REFINEMENT_RADII = (0.1, 0.03)
"""For each radius in turn, more candidates are drawn around the best candidates so far."""
_REFINEMENT_CENTRES = 4
_REFINEMENT_CANDIDATES = 60
_MOVE_PROBABILITY = 0.6
"""The chance that a neighbour differs from its centre in a given numeric parameter."""


def propose(run: RunView, matrix: ConfigMatrix, fixed: Positions) -> Iterator[Positions]:
    """Return candidates that have the `fixed` positions, with the most promising first.

    `matrix` must have a row for each trial of the run, and some trial must have a score.
    """
    rng = np.random.default_rng(run.rng.getrandbits(64))
    data = collect_training_data(run, rng)
    pending = [trial.id for trial in run.running[-_MAX_PENDING:] if not trial.steps]
    observed = matrix.rows[np.unique(data.trial_ids)]

    with single_blas_thread():
        acquisition = _LowerConfidenceBound(matrix, data, pending, fixed)
        means = acquisition.evaluate(observed, exploration=0)
        incumbents = observed[np.argsort(means)[:_INCUMBENTS]]

        anywhere = _random_rows(matrix, _RANDOM_CANDIDATES, rng)
        nearby = _neighbours(matrix, incumbents, _LOCAL_CANDIDATES, _LOCAL_RADIUS, rng)
        candidates = np.vstack([anywhere, nearby])
        bounds = acquisition.evaluate(candidates)

        for radius in _REFINEMENT_RADII:
            centres = candidates[np.argsort(bounds)[:_REFINEMENT_CENTRES]]
            nearby = _neighbours(matrix, centres, _REFINEMENT_CANDIDATES, radius, rng)
            bounds = np.append(bounds, acquisition.evaluate(nearby))
            candidates = np.vstack([candidates, nearby])

    return map(matrix.decode, candidates[np.argsort(bounds, kind="stable")])


class _LowerConfidenceBound:
    """The acquisition function: an optimistic forecast of a candidate's loss. Lower is better.

    If the run has constraints, a second process models their violation, which is penalised.
    """

    def __init__(
        self, matrix: ConfigMatrix, data: TrainingData, pending: list[int], fixed: Positions
    ) -> None:
        self._matrix = matrix
        self._fixed = fixed
        self._features = _FeatureMap(matrix)
        usual_time = max(np.median(data.times), _MIN_HORIZON)
        self._horizon = min(usual_time, data.times.max() + _MAX_EXTRAPOLATION)
        """The time for which every candidate's loss is forecast."""

        points = self._features.points(matrix.rows[data.trial_ids], data.times)
        groups = self._features.groups
        self._loss_model = GaussianProcess(points, data.losses, groups, data.trial_ids)
        self._loss_model.add_pending(self._features.points(matrix.rows[pending], self._horizon))
        self._violation_model: GaussianProcess | None = None
        if data.violations is not None:
            self._violation_model = GaussianProcess(points, data.violations, groups, data.trial_ids)

    def evaluate(self, candidates: Array, exploration: float = _EXPLORATION) -> Array:
        """Give the candidates the fixed positions, in place, and return each one's bound."""
        self._matrix.constrain(candidates, self._fixed)
        points = self._features.points(candidates, self._horizon)
        mean, std = self._loss_model.predict(points)
        if self._violation_model is not None:
            violation, violation_std = self._violation_model.predict(points)
            # The forecast of a violation is far less optimistic than the forecast of the loss.
            violation_bound = violation - exploration / 8 * violation_std
            mean += _VIOLATION_PENALTY * np.maximum(violation_bound + _VIOLATION_MARGIN, 0)
        return np.asarray(mean - exploration * std)


class _FeatureMap:
    """Turns rows of the matrix into the process's inputs, between which distance has a meaning."""

    def __init__(self, matrix: ConfigMatrix) -> None:
        self._choice_columns = set(matrix.choice_columns)
        self._levels = [_level_features(parameter.distribution) for parameter in matrix.parameters]
        feature_counts = [1 if levels is None else levels.shape[1] for levels in self._levels]
        self.groups: list[int] = np.repeat(range(len(feature_counts)), feature_counts).tolist()
        """The index of the parameter that each feature belongs to."""

    def points(self, rows: Array, times: Array | float) -> Array:
        """Return the features of each row, with its time as the last column.

        A parameter that a row lacks is put in the middle of its values.
        """
        features = []
        for column, (cells, levels) in enumerate(zip(rows.T, self._levels, strict=True)):
            is_missing = np.isnan(cells)[:, None]
            values = np.nan_to_num(cells)[:, None]
            if levels is None:
                features.append(np.where(is_missing, 0.5, values))
                continue
            if column in self._choice_columns:
                level = values[:, 0].astype(int)
            else:
                level = abs(values - levels.T).argmin(1)
            features.append(np.where(is_missing, levels.mean(0), levels[level]))
        return np.column_stack([*features, np.broadcast_to(times, len(rows))])


def _level_features(distribution: Distribution) -> Array | None:
    """Return a row of features for each value of a parameter, or None if it is continuous."""
    if isinstance(distribution, Choice):
        options = distribution.options
        if len(options) > 1 and all(isinstance(option, Real) for option in options):
            # Numbers keep their order: each is encoded as its rank, scaled to [0, 1].
            ranks = np.argsort(np.argsort(options))
            return ranks[:, None] / (len(options) - 1)
        # The one-hot encoding is scaled so that any two options are at a distance of 1.
        return np.eye(len(options)) / 2**0.5
    assert isinstance(distribution, Numeric)
    if distribution.size > _MAX_LEVELS:
        return None
    return np.array([[distribution.to_unit(value)] for value in distribution.positions()])


def _random_rows(matrix: ConfigMatrix, count: int, rng: np.random.Generator) -> Array:
    choices = matrix.choice_columns
    rows = rng.random((count, len(matrix.parameters)))
    rows[:, choices] = np.floor(rows[:, choices] * matrix.option_counts)
    return rows


def _neighbours(
    matrix: ConfigMatrix, centres: Array, count: int, radius: float, rng: np.random.Generator
) -> Array:
    """Return `count` rows, each near one of the `centres`.

    Most numbers take a Gaussian step, and a few choices are drawn again. So is every parameter that
    the centre lacks, since the neighbour may take another branch.
    """
    numbers = matrix.numeric_columns
    choices = matrix.choice_columns
    rows = centres[rng.integers(len(centres), size=count)]
    random_rows = _random_rows(matrix, count, rng)
    chance = rng.random(rows.shape)

    # Each row has its own log-normal radius, so that steps of many sizes are tried. The floor lets
    # a discrete parameter reach its next value.
    radii = radius * np.exp(0.7 * rng.standard_normal((count, 1)))
    radii = np.maximum(radii, matrix.half_steps)
    steps = radii * rng.standard_normal((count, len(numbers)))
    steps = np.where(chance[:, numbers] < _MOVE_PROBABILITY, steps, 0)
    rows[:, numbers] = np.clip(rows[:, numbers] + steps, 0, 1)

    is_redrawn = np.isnan(rows)
    is_redrawn[:, choices] |= chance[:, choices] < 1 / (len(choices) + 3)
    return np.where(is_redrawn, random_rows, rows)
