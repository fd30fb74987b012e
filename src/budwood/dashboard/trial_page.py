"""The data of one trial's page."""

from __future__ import annotations

from typing import Any

from budwood.dashboard.loading import checkpoint_facts
from budwood.dashboard.wire import as_cell
from budwood.results.metrics import TrialMetrics, latest_metrics_of, metrics_of
from budwood.results.plots import progress
from budwood.results.selection import Selection, describe
from budwood.results.table import flatten
from budwood.results.trial import Trial
from budwood.results.trial_files import MOST_NAMES, file_names
from budwood.store.reader import snapshot
from budwood.trial.metrics import OWN_FIELDS

_CURVES_PER_PAGE = 12


def trial_page(selection: Selection, trial_id: int, log_characters: int) -> dict[str, Any]:
    """Return what a trial's page shows beside its curves, with the end of the trial's log."""
    if trial_id >= len(selection.run.trials):
        return _no_such_trial(trial_id)
    trial = selection.run.trials[trial_id]
    with snapshot(trial._layout) as reader:
        decisions = reader.decisions(trial_id)
    # The log is cut by bytes, and one more byte is read to find out whether it has a beginning.
    log = trial._log(-(log_characters + 1)).encode()
    files = file_names(trial.dir)
    has_later_values = trial.step < trial._record.step or trial._goal.score == "mean"
    return {
        **describe(trial),
        "stepsDone": trial._record.step,
        "config": [[name, str(value)] for name, value in flatten(trial.config)],
        "metrics": _metric_rows(metrics_of(trial)),
        "latestMetrics": _metric_rows(latest_metrics_of(trial)) if has_later_values else [],
        "notes": [[name, str(value)] for name, value in trial.notes.items()],
        "checkpoint": checkpoint_facts(trial),
        "folder": str(trial.dir),
        "files": files[:MOST_NAMES],
        "hasMoreFiles": len(files) > MOST_NAMES,
        "error": trial.error,
        "log": log[-log_characters:].decode(errors="ignore"),
        "isLogCut": len(log) > log_characters,
        "decisions": decisions,
        "curveMetrics": _metrics_with_a_curve(trial),
        "curvesPerPage": _CURVES_PER_PAGE,
    }


def curve_pages(trial: Trial) -> dict[int, list[str]]:
    """Return the metrics on each page of a trial's learning curves, by the page's number."""
    metrics = _metrics_with_a_curve(trial)
    starts = range(0, len(metrics), _CURVES_PER_PAGE)
    return {
        number: metrics[start : start + _CURVES_PER_PAGE]
        for number, start in enumerate(starts, start=1)
    }


def trial_curves(selection: Selection, trial_id: int, page: int) -> dict[str, Any]:
    """Return the figure of one page of a trial's learning curves."""
    trials = selection.run.trials
    if trial_id >= len(trials):
        return _no_such_trial(trial_id)
    metrics = curve_pages(trials[trial_id]).get(page, [])
    return progress.history(trials[trial_id], trials, metrics)


def _no_such_trial(trial_id: int) -> dict[str, Any]:
    return {"unavailable": f"the run has no trial {trial_id}"}


def _metric_rows(metrics: TrialMetrics) -> list[list[Any]]:
    return [
        [name, as_cell(value), metrics.other_steps.get(name)]
        for name, value in metrics.values.items()
    ]


def _metrics_with_a_curve(trial: Trial) -> list[str]:
    """Return every metric that is a number at any step, with those of the run's goal first."""
    numeric = dict.fromkeys(
        name
        for entry in trial.history
        for name, value in entry.items()
        if type(value) in (int, float) and name not in OWN_FIELDS
    )
    if not trial.history:
        return []
    of_the_goal = [name for name in trial._goal.metrics if name in numeric]
    return list(dict.fromkeys([*of_the_goal, *numeric, "step_seconds"]))
