"""One value for each of a trial's metrics, whichever step has reported it."""

from __future__ import annotations

from typing import Any, NamedTuple

from budwood.results.trial import Trial


class TrialMetrics(NamedTuple):
    """The metrics of a trial, as its row of the table has them."""

    values: dict[str, Any]
    other_steps: dict[str, int]
    """The step of each value that is not from the step of the trial's score."""


def metrics_of(trial: Trial) -> TrialMetrics:
    """Return each metric's value at the step of the score, or else its last value.

    If the score is a mean, so are all numbers. A report of None counts as no value.
    """
    return _completed(trial, _metrics_at_score(trial), trial.step)


def latest_metrics_of(trial: Trial) -> TrialMetrics:
    """Return the last value of each metric. `other_steps` has those from before the last step."""
    last_step = trial._record.step
    return _completed(trial, trial._entry_at(last_step), last_step)


def _completed(trial: Trial, values: dict[str, Any], their_step: int) -> TrialMetrics:
    """Add the last value of each metric that `values` lacks."""
    other_steps = {}
    steps, reports = trial._decoded_reports()
    lacking = [name for name in set().union(*reports) if values.get(name) is None]
    for name in sorted(lacking):
        values[name] = None
        for step, report in zip(reversed(steps), reversed(reports), strict=True):
            if report.get(name) is not None:
                values[name] = report[name]
                if step != their_step:
                    other_steps[name] = step
                break
    return TrialMetrics(values, other_steps)


def _metrics_at_score(trial: Trial) -> dict[str, Any]:
    entry = trial._entry_at(trial.step)
    if trial._goal.score != "mean":
        return trial.scores | entry
    values_by_name: dict[str, list[float]] = {}
    for _, metrics in trial._reported_metrics():
        for name, value in metrics.items():
            if isinstance(value, int | float):
                values_by_name.setdefault(name, []).append(value)
    means = {name: sum(values) / len(values) for name, values in values_by_name.items()}
    return entry | means | trial.scores
