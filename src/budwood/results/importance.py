"""Finding out which parameters a result depends on.

A Gaussian process is fitted to the trials. A parameter's importance is how much the model's
predictions change when that parameter is drawn anew from all over its range. The importance
therefore includes the effects that the parameter has only together with other parameters.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from budwood.core.ranking.curves import Curve
from budwood.core.ranking.estimates import BEST_REFERENCES, SPREAD_REFERENCES, Estimator, Reference
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scores
from budwood.results.table import parameters_of
from budwood.results.trial import Trial
from budwood.surrogates.gaussian_process import GaussianProcess, single_blas_thread
from budwood.surrogates.warp import compress_outliers

_MIN_TRIALS = 5
MAX_TRIALS = 400
"""A larger run is sampled, as the time to fit the model grows with the cube of the trials."""
_MAX_CATEGORIES = 32
_REDRAWS = 8
_ABSENT = object()
"""Stands for the value of a conditional parameter in a trial that does not have it."""


def metric_importance(trials: Iterable[Trial], goal: Goal, metric: str | None) -> dict[str, float]:
    """Return each parameter's share in how a metric varies. The default is the first objective."""
    names = goal.metrics
    if not names or metric not in (None, *names):
        raise ValueError(f"importance is for what the run is judged by ({names}), not {metric!r}")
    metric = metric or names[0]
    scored = [trial for trial in trials if trial.score is not None and trial.status != "failed"]
    scores = _on_one_scale(scored, goal)
    scored = list(scores)
    losses = [each[names.index(metric)] for each in scores.values()]
    for objective in goal.objectives:
        if objective.metric == metric:
            losses = [objective.loss(value) for value in losses]
            break
    return importance([trial.config for trial in scored], losses)


def _on_one_scale(trials: list[Trial], goal: Goal) -> dict[Trial, Scores]:
    """Return the trials' scores, with an estimate in place of each partial score."""
    scores = {trial: trial._record.scores for trial in trials if trial._record.scores}
    whole = [trial for trial in scores if not trial.partial]
    if len(whole) == len(scores):
        return scores

    def as_references(chosen: list[Trial]) -> list[Reference]:
        return [Reference(_reported_curve(trial, goal), scores[trial]) for trial in chosen]

    best = sorted(whole, key=lambda trial: goal.loss(scores[trial]))[:BEST_REFERENCES]
    estimator = Estimator(goal, as_references(best), as_references(whole[:SPREAD_REFERENCES]))
    estimates = {}
    for trial in list(scores)[:: math.ceil(len(scores) / MAX_TRIALS)]:
        estimate: Scores | None = scores[trial]
        if trial.partial:
            estimate = estimator.estimate(_reported_curve(trial, goal))
        if estimate is not None and all(map(math.isfinite, estimate)):
            estimates[trial] = estimate
    return estimates


def _reported_curve(trial: Trial, goal: Goal) -> Curve:
    curve = Curve()
    for step, metrics in trial._reported_metrics():
        curve.extend(goal, step, metrics)
    return curve


def importance(configs: list[dict[str, Any]], losses: list[float]) -> dict[str, float]:
    """Return each parameter's share in how the losses vary, largest first."""
    if len(configs) < _MIN_TRIALS:
        raise ValueError(
            f"importance needs at least {_MIN_TRIALS} trials with a score, not {len(configs)}"
        )
    rng = np.random.default_rng(0)
    sample = rng.permutation(len(configs))[:MAX_TRIALS]
    rows = [dict(parameters_of(configs[index])) for index in sample]
    features = _features_by_parameter(rows)
    if not features:
        return {}

    widths = [columns.shape[1] for columns in features.values()]
    parameter_of_column = np.repeat(range(len(features)), widths)
    # The model takes its last column for the time, which is the same for all trials here.
    points = np.column_stack([*features.values(), np.zeros(len(rows))])
    targets = compress_outliers(np.array(losses)[sample])
    effects = np.zeros(len(features))
    with single_blas_thread():
        model = GaussianProcess(points, targets, parameter_of_column.tolist())
        predictions = model.mean(points)
        for index, name in enumerate(features):
            rows_with_parameter = np.flatnonzero([name in row for row in rows])
            columns = np.flatnonzero(parameter_of_column == index)
            # Each distinct value is equally likely, however often the searcher tried it.
            distinct_values = np.unique(features[name][rows_with_parameter].round(1), axis=0)
            for _ in range(_REDRAWS):
                redrawn = points.copy()
                new_values = rng.choice(distinct_values, len(rows_with_parameter))
                redrawn[np.ix_(rows_with_parameter, columns)] = new_values
                effects[index] += ((model.mean(redrawn) - predictions) ** 2).sum()

    effects += 1e-12  # If no parameter makes a difference, all have an equal share.
    shares = zip(features, (effects / effects.sum()).tolist(), strict=True)
    return dict(sorted(shares, key=lambda name_and_share: -name_and_share[1]))


def _features_by_parameter(rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Encode each parameter that varies as a matrix, with a row for each trial."""
    features = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name, _ABSENT) for row in rows]
        present = [value for value in values if value is not _ABSENT]
        if len(set(map(repr, present))) < 2:
            continue
        encoded = _scale_to_unit(present) if all(map(_is_finite, present)) else _one_hot(present)
        # A trial that lacks the parameter gets the mean, which favours no value.
        features[name] = np.tile(encoded.mean(axis=0), (len(values), 1))
        features[name][[value is not _ABSENT for value in values]] = encoded
    return features


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and abs(float(value)) < np.inf


def _scale_to_unit(values: list[Any]) -> np.ndarray:
    """Return a column from 0 to 1, on the linear or the log scale, whichever spreads it better."""
    numbers = np.array(values, float)[:, None]
    scales = [numbers, np.log(numbers)] if numbers.min() > 0 else [numbers]
    candidates = [(scale - scale.min()) / (np.ptp(scale) or 1) for scale in scales]
    column: np.ndarray = max(candidates, key=lambda candidate: len(np.unique(candidate.round(1))))
    return column


def _one_hot(values: list[Any]) -> np.ndarray:
    """Return a column for each common value, scaled so that any two values are 1 apart."""
    labels = [_category_of(value) for value in values]
    categories = [label for label, _ in Counter(labels).most_common(_MAX_CATEGORIES)]
    columns: np.ndarray = np.equal.outer(labels, categories) / 2**0.5
    return columns


def _category_of(value: Any) -> str:
    """Different objects may have one repr, but all trials of an option hold the same object."""
    if isinstance(value, list | tuple):
        return repr([type(value), *map(_category_of, value)])
    is_plain = isinstance(value, str | Real | dict | None)
    return repr(value) if is_plain else f"object {id(value)}"
