"""Extrapolating a trial's curve to its last step."""

from __future__ import annotations

import math
from bisect import bisect_right

from budwood.core.view import TrialView
from budwood.protocol.goal import INFEASIBLE

_EXPECTED_GAIN = 0.5
"""What each doubling of the steps will probably gain, as a multiple of the last one's gain."""
_OPTIMISTIC_GAIN = 2
"""What each doubling of the steps will gain at best, as a multiple of the last one's gain."""


def best_forecast(trials: list[TrialView], trial_length: int) -> TrialView:
    """Return the trial that will probably end best."""
    return min(trials, key=lambda trial: expected_loss(trial, trial_length))


def expected_loss(trial: TrialView, trial_length: int) -> float:
    """Return the loss that the trial will probably end with."""
    return _forecast(trial, None, _EXPECTED_GAIN, trial_length)


def best_case(trial: TrialView, trial_length: int, score_count: int | None = None) -> float:
    """Return the least loss that the trial may hope for, going by all or by its first scores."""
    return _forecast(trial, score_count, _OPTIMISTIC_GAIN, trial_length)


def _forecast(
    trial: TrialView, score_count: int | None, gain_factor: float, trial_length: int
) -> float:
    """Extrapolate the trial's loss to its last step, along a straight line over log(step).

    Each doubling of the steps is taken to gain `gain_factor` times what the last doubling gained.
    """
    loss = trial.loss if score_count is None else min(trial.losses[:score_count])
    steps = trial.steps[:score_count]
    step = steps[-1]
    scores_by_halfway = bisect_right(steps, step // 2)
    halfway_loss = min(trial.losses[:scores_by_halfway], default=math.inf)
    if loss < INFEASIBLE <= halfway_loss < math.inf:
        # The trial has become feasible since. Its gain is that of the objective alone.
        halfway_loss = trial.points[scores_by_halfway - 1][0]
    last_gain = max(halfway_loss - loss, 0) if halfway_loss < math.inf else 0

    doublings_left = math.log2(max((trial.max_steps or trial_length) / step, 1))
    forecast = loss - gain_factor * last_gain * doublings_left
    if loss >= INFEASIBLE:
        # The most to hope of an infeasible trial is that it becomes feasible.
        return max(forecast, INFEASIBLE)
    return forecast
