"""How much thought the default searcher gives to one trial, from what the trials cost.

The steps between the efforts are wide, so that the noise of a clock seldom changes a run's trials.
"""

from __future__ import annotations

from collections.abc import Sequence

from budwood.core.view import RunView, TrialView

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

_SHORT_RUN = 300
"""Evolution needs hundreds of trials, so a run of no more than this is left to the models."""
_ENDLESS_TRIALS = 500_000
"""A budget of more trials than this only says that something else will end the run."""
_TRIALS_SAMPLED = 16
_MAX_CHEAP_MEAN_SECONDS = 0.03

_TRIALS_FOR_EACH_USE = 32
"""A kept fit serves one trial for each so many that the run has, so it lacks only 3% of them."""
_MAX_LIFETIME = 256
_CROWD = 200
"""With so many trials running, to weigh the effort costs more than a suggestion of TPE does."""


def expected_trials(run: RunView) -> float:
    """Return how many trials the run will have in all, if they go on taking as many steps.

    A run with no end in sight is taken to be halfway.
    """
    trials = len(run.trials)
    trials_for_steps_left = run.steps_left * trials / max(run.steps_done, 1)
    trials_left = min(run.trials_left, trials_for_steps_left)
    if trials_left > _ENDLESS_TRIALS:
        trials_left = trials
    return min(trials + trials_left, run.space.size * run.repeats)


def is_long_run_of_cheap_trials(run: RunView) -> bool:
    """Return whether the run has many trials, which each take less time than a model's decision.

    The trials are sampled from the newer half of the run. Most must be that quick, but a few may be
    slower. The time of those that still run counts too, since the first trials to end are the
    quickest. Each worker's first trial is left out of the mean, as it pays for the imports.
    """
    trials = run.trials
    if expected_trials(run) <= _SHORT_RUN or _is_ordered(run):
        return False
    stride = max(len(trials) // (2 * _TRIALS_SAMPLED), 1)
    sample = trials[-1 : -1 - stride * _TRIALS_SAMPLED : -stride]
    timed = _seconds_at_rest(sample)
    quick = sum(seconds < _LEAST_DECISION_SECONDS for seconds in timed)
    workers = run.count_running() + 1
    warm = (trial for trial in sample if trial.id >= workers or trial.status == "running")
    total_seconds = sum(trial.seconds or 0 for trial in warm)
    return 2 * quick > len(timed) and total_seconds < _MAX_CHEAP_MEAN_SECONDS * len(timed)


def _seconds_at_rest(trials: Sequence[TrialView]) -> list[float]:
    """Return how long each of the trials took that has run here, and is not due to run more."""
    resting = (trial for trial in trials if trial.status not in ("pending", "running"))
    return [trial.seconds or 0 for trial in resting if not trial.is_known_result]


def _recent_mean_seconds(run: RunView, running: int) -> float:
    if running < _CROWD:
        recent = run.trials[-_TRIALS_TIMED - running :]
    else:
        # At least half of this span is at rest, once the run is that long. A sample of it will do.
        span = 2 * running
        recent = run.trials[-1 : -1 - span : -(span // (2 * _TRIALS_TIMED))]
    timed = _seconds_at_rest(recent)
    return sum(timed) / max(len(timed), 1)


def _is_ordered(run: RunView) -> bool:
    """An ordered run hides the clock from its algorithms. The run must have a trial."""
    return run.trials[-1].seconds is None


def untimed_observations(run: RunView) -> int:
    """Like `affordable_observations`, for a run whose trials must not depend on the clock."""
    return _ORDERED_OBSERVATIONS if len(run.trials) < _QUICK_TRIALS else 0


def affordable_observations(run: RunView, free_slots: int) -> int:
    """Return how many results the Gaussian process may learn from, or 0 if TPE should serve."""
    running = run.count_running()
    if _is_ordered(run):
        return untimed_observations(run)

    trial_seconds = _recent_mean_seconds(run, running)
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


def is_crowded(run: RunView) -> bool:
    """Return whether so many trials run that one result changes little for the next trial."""
    return run.count_running() >= _CROWD


def lifetime_of_a_fit(run: RunView, free_slots: int) -> int:
    """Return how many trials one fit of TPE serves: one, unless workers would wait for the fits."""
    if _is_ordered(run):
        return 1  # A fit is not recorded, and a kill must not change the trials of an ordered run.
    running = run.count_running()
    if running < _CROWD:
        seconds_between_trials = _recent_mean_seconds(run, running) / (running + free_slots)
        if seconds_between_trials >= _LEAST_DECISION_SECONDS:
            return 1
    return min(max(len(run.trials) // _TRIALS_FOR_EACH_USE, 1), _MAX_LIFETIME)
