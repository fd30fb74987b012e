"""How much thought the default searcher gives to one trial, from what the trials cost.

The steps between the efforts are wide, so that the noise of a clock seldom changes a run's trials.
"""

from __future__ import annotations

from statistics import fmean

from budwood.core.view import RunView

_SHARE_OF_A_TRIAL = 0.01
"""A worker may wait for its next trial for this share of the time that a trial takes."""
_BUSY_SHARE = 0.25
"""The searcher may be busy for this share of the time. With more, many workers would queue."""
_OBSERVATIONS_BY_SECONDS = {1.0: 1600, 0.2: 800, 0.05: 400, 0.015: 200, 0.008: 100}
"""The number of observations that one core can learn from in so many seconds, roughly."""

_LEAST_OBSERVATIONS = 100
_FREE_TRIALS = 100
"""So many trials get the Gaussian process however quick they are. That takes under a second."""
_QUICK_TRIALS = 500
"""So many trials get the process if a decision takes more than its share, but less than a trial."""
_LEAST_DECISION_SECONDS = min(_OBSERVATIONS_BY_SECONDS)
_ORDERED_OBSERVATIONS = 200
"""An ordered run may not go by the clock. It has this effort, for `_QUICK_TRIALS` trials."""
_TRIALS_TIMED = 32
_MANY_RUNNING = 16
_LONGEST_QUEUE = 2
"""If many quick trials run and more workers than this are free, the process has fallen behind."""


def untimed_observations(run: RunView) -> int:
    """Like `affordable_observations`, for a run whose trials must not depend on the clock."""
    return _ORDERED_OBSERVATIONS if len(run.trials) < _QUICK_TRIALS else 0


def affordable_observations(run: RunView, free_slots: int) -> int:
    """Return how many results the Gaussian process may learn from, or 0 if TPE should serve."""
    running = len(run.running)
    recent = run.trials[-_TRIALS_TIMED - running :]
    if recent[-1].seconds is None:
        return untimed_observations(run)

    resting = (trial for trial in recent if trial.status not in ("pending", "running"))
    timed = [trial.seconds or 0 for trial in resting if not trial.is_known_result]
    trial_seconds = fmean(timed or [0])
    seconds_between_trials = trial_seconds / (running + free_slots)
    # The last of the free workers also waits while the others get their trials.
    allowed_wait = _SHARE_OF_A_TRIAL * trial_seconds / free_slots
    allowed = min(allowed_wait, _BUSY_SHARE * seconds_between_trials)
    for needed, observations in _OBSERVATIONS_BY_SECONDS.items():
        if allowed >= needed:
            return observations

    if running >= _MANY_RUNNING and free_slots > _LONGEST_QUEUE:
        return 0
    is_instant = seconds_between_trials < _LEAST_DECISION_SECONDS
    last_trial = _FREE_TRIALS if is_instant else _QUICK_TRIALS
    return _LEAST_OBSERVATIONS if len(run.trials) < last_trial else 0
