"""The data of the page that compares runs."""

from __future__ import annotations

from typing import Any

from budwood.dashboard.wire import as_cell
from budwood.results import comparison
from budwood.results.contents import RunContents
from budwood.results.metrics import latest_metrics_of, metrics_of
from budwood.results.plots.runs import compare, metrics_for
from budwood.results.selection import Selection
from budwood.results.table import flatten
from budwood.trial.metrics import OWN_FIELDS


def runs_page(runs: dict[str, RunContents]) -> dict[str, Any]:
    """Return a column of facts for each run, and the metrics that their figure can show."""
    return {
        "areJobs": comparison.are_all_jobs(runs),
        "warnings": comparison.goal_warnings(runs),
        "metrics": metrics_for(runs),
        "runs": [_column(name, run) for name, run in runs.items()],
        "notes": [
            f"The run {name} is from a version of Budwood that recorded few of its settings."
            for name, run in runs.items()
            if not run._record.options
        ],
    }


def runs_figure(runs: dict[str, RunContents], metric: str | None) -> dict[str, Any]:
    """Return the figure of the runs, or the reason why it cannot be drawn."""
    try:
        return compare(runs, metric)
    except ValueError as error:
        return {"unavailable": str(error)}


def _column(name: str, run: RunContents) -> dict[str, Any]:
    """Names and values go as pairs, because JavaScript reorders keys that look like numbers."""
    best = run._best
    is_job = run._record.kind == "train"
    config = [] if best is None else flatten(best.config)
    metrics = {}
    if best is not None:
        metrics = (latest_metrics_of(best) if is_job else metrics_of(best)).values
    return {
        **Selection(run).summary(),
        "name": name,
        "settings": list(_settings(run).items()),
        "space": [] if is_job else list(run._record.space.items()),
        "config": [[key, str(value)] for key, value in config],
        "metrics": [[key, as_cell(each)] for key, each in metrics.items() if key not in OWN_FIELDS],
        "notes": [] if best is None else [[key, str(each)] for key, each in best.notes.items()],
    }


def _settings(run: RunContents) -> dict[str, str]:
    record = run._record
    goal = record.goal
    settings = {"started by": f"bw.{record.kind}"}
    if goal.objectives:
        objectives = [f"{each.direction} {each.metric}" for each in goal.objectives]
        settings |= {"objective": ", ".join(objectives), "score": goal.score}
    if goal.constraints:
        settings["constraints"] = ", ".join(map(str, goal.constraints))
    return settings | record.options | {"seed": str(record.seed)}
