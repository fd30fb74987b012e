"""The training data of the default searcher's Gaussian process.

The data are a bounded number of observations from the run's learning curves, so the cost of a fit
does not grow with the run. Trials that have not finished give observations too.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from budwood.core.view import RunView, TrialView

_BEST_SHARE = 2 / 3
"""The share of the observations that come from the best trials. The rest come from trials drawn at
random, so that the model also knows the bad regions."""
_AUGMENTATION = 0.05
"""The weight of the sum in the augmented Chebyshev scalarisation."""


class TrainingData(NamedTuple):
    """Arrays with one entry for each observation, which says how good a trial was by some time."""

    trial_ids: np.ndarray
    times: np.ndarray
    """The logarithm of the step, scaled from 0 (the first step) to 1 (a trial's end)."""
    losses: np.ndarray
    """Several objectives are combined into one loss. A trial with no result has infinity."""
    violations: np.ndarray | None
    """Above 0 where a constraint is broken. None if the run has no constraints."""
    log_costs: np.ndarray | None
    """The logarithm of the seconds that a step takes. None unless the budget is in seconds."""

    def subset(self, indexes: np.ndarray) -> TrainingData:
        violations = None if self.violations is None else self.violations[indexes]
        log_costs = None if self.log_costs is None else self.log_costs[indexes]
        trial_ids = self.trial_ids[indexes]
        return TrainingData(
            trial_ids, self.times[indexes], self.losses[indexes], violations, log_costs
        )


class _Observation(NamedTuple):
    """One result of a trial that the Gaussian process may learn from."""

    trial_id: int
    time: float
    point: tuple[float, ...]
    """The loss of each objective, and then the constraint violation, as in `TrialView.points`."""


def collect_training_data(run: RunView, rng: np.random.Generator, limit: int) -> TrainingData:
    """Choose about `limit` observations at most. Some trial of the run must have a score."""
    observations = _choose_observations(run, rng, limit)
    trial_ids = np.array([observation.trial_id for observation in observations])
    times = np.array([observation.time for observation in observations])
    points = np.array([observation.point for observation in observations])
    # One value that is not finite makes the whole observation the worst.
    points[~np.isfinite(points).all(1)] = math.inf
    losses, violations = np.hsplit(points, [len(run.directions)])
    is_feasible = np.asarray((violations <= 0).all(1))
    return TrainingData(
        trial_ids=trial_ids,
        times=times.astype(float),
        losses=_scalarise(losses, is_feasible, rng),
        violations=_compress(violations[:, 0]) if violations.size else None,
        log_costs=_log_costs(run, trial_ids) if run.seconds_left < math.inf else None,
    )


def _log_costs(run: RunView, trial_ids: np.ndarray) -> np.ndarray:
    trials = [run.trials[trial_id] for trial_id in trial_ids]
    log_costs = np.log(np.maximum([trial.step_seconds or 0 for trial in trials], 1e-3))
    # What a known result has cost is not recorded, so it counts as a usual trial.
    is_timed = np.array([not trial.is_known_result for trial in trials])
    if is_timed.any():
        log_costs[~is_timed] = np.median(log_costs[is_timed])
    return np.asarray(log_costs)


def _choose_observations(run: RunView, rng: np.random.Generator, limit: int) -> list[_Observation]:
    """Observe the best trials, and then other trials at random, until there are enough."""
    ranked = [trial_id for _, trial_id in run.estimates()[:]]
    best_trials = [run.trials[trial_id] for trial_id in ranked[:limit]]
    observer = _CurveObserver(run, best_trials)

    observations: list[_Observation] = []
    unobserved = iter(ranked)
    for trial_id in unobserved:
        observations += observer.observe(run.trials[trial_id])
        if len(observations) >= _BEST_SHARE * limit:
            break
    for trial_id in rng.permutation([*unobserved, *run.scoreless]).tolist():
        if len(observations) >= limit:
            break
        observations += observer.observe(run.trials[trial_id])
    return observations


class _CurveObserver:
    """Takes up to three observations from a trial's learning curve.

    A trial is observed at its latest step, at half of that step, and at the first step at which
    trials are cut short. So the model can compare a long trial with those that ended early.

    If steps are on another scale than scores, a trial is observed once, by its score at its end.
    """

    def __init__(self, run: RunView, best_trials: list[TrialView]) -> None:
        self._last_step = max(run.max_steps or 0, 2, *(trial.steps[-1] for trial in best_trials))
        cut_steps = [
            trial.steps[-1] for trial in best_trials if trial.status in ("paused", "stopped")
        ]
        self._first_cut_step = max(min(cut_steps, default=self._last_step), 1)
        # A trial with no result counts as the worst result, at the time when trials are first
        # judged.
        self._observes_steps = run.steps_give_scores
        self._failure_time = 0 if cut_steps and self._observes_steps else 1
        self._failure_point = (math.inf,) * len(best_trials[0].points[0])

    def observe(self, trial: TrialView) -> list[_Observation]:
        score_index = trial.score_index
        if score_index is None or trial.status == "failed":
            return [_Observation(trial.id, self._failure_time, self._failure_point)]
        if not self._observes_steps:
            return [_Observation(trial.id, 1.0, trial.estimate or self._failure_point)]

        steps = trial.steps[:]
        points = trial.points
        last_index = len(steps) - 1
        indexes = {last_index}
        for step in (self._first_cut_step, steps[-1] // 2):
            if step >= self._first_cut_step and step >= steps[0]:
                indexes.add(bisect_right(steps, step) - 1)

        observations = []
        for index in sorted(indexes):
            if index == last_index and trial.status == "completed":
                time = 1.0
            else:
                time = math.log(max(steps[index], 1)) / math.log(self._last_step)
            # From the step of its score onwards, a trial counts with that score.
            observations.append(_Observation(trial.id, time, points[min(score_index, index)]))
        return observations


def _compress(violations: np.ndarray) -> np.ndarray:
    """Shrink large violations by arcsinh, which keeps the sign and the distances near 0."""
    typical_size = np.median(abs(violations[np.isfinite(violations)])) or 1
    return np.asarray(np.arcsinh(np.clip(violations / typical_size, -20, 20)))


def _scalarise(losses: np.ndarray, is_feasible: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Combine the objectives, which are the columns of `losses`, into one loss for each row.

    This is the augmented Chebyshev scalarisation of ParEGO (Knowles, 2006). The weights are drawn
    anew for each suggestion, so that the trials spread along the Pareto front.
    """
    if losses.shape[1] == 1:
        return losses[:, 0]
    is_finite = np.isfinite(losses[:, 0])
    is_usable = is_finite & is_feasible
    reference = losses[is_usable] if is_usable.any() else losses[is_finite]

    # Each objective is scaled by the extent of the front, which is estimated from the points that
    # are best in one objective. Where that extent is 0, the extent of all points is used.
    ideal = reference.min(0)
    extreme_points = reference[reference.argmin(0)]
    spans = extreme_points.max(0) - ideal
    spans = np.where(spans > 0, spans, reference.max(0) - ideal)
    spans = np.where(spans > 0, spans, 1)

    weighted = (losses - ideal) / spans * rng.dirichlet(np.ones(len(spans)))
    return np.asarray(weighted.max(1) + _AUGMENTATION * weighted.sum(1))
