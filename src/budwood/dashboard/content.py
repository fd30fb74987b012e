"""The data that the page asks for. The server and the report both get their answers here."""

from __future__ import annotations

from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from budwood.errors import needs
from budwood.results import plots
from budwood.results.metrics import metrics_of
from budwood.results.plots.style import Figure
from budwood.results.selection import Selection, describe
from budwood.results.table import flatten
from budwood.results.trial import Trial
from budwood.store.reader import snapshot

STATIC = Path(str(files("budwood.dashboard"))) / "static"
SCRIPTS = ("dom.js", "figures.js", "table.js", "trial.js", "overview.js", "app.js")
_LEADER_COUNT = 8
_MAX_CURVES_OF_A_TRIAL = 6
_MAX_BYTES_OF_A_CHARACTER = 4


def plotly_script() -> Path:
    """Find the JavaScript library that the package plotly ships, without the slow import."""
    with needs("ui", "the dashboard"):
        spec = find_spec("plotly")
        if spec is None:
            raise ModuleNotFoundError(name="plotly")
    return Path(str(spec.origin)).with_name("package_data") / "plotly.min.js"


def overview(selection: Selection) -> dict[str, Any]:
    """Return the state of the run, and the views that can be drawn of it."""
    views = {
        name: {
            "title": view.title,
            "logAxes": view.log_axes,
            "metrics": plots.metrics_for(name, selection),
        }
        for name, view in plots.VIEWS.items()
        if view.requirement.is_met(selection)
    }
    return {
        **selection.summary(),
        "name": selection.run.path.name,
        "matching": len(selection.trials),
        "views": views,
        "timeSpent": selection.run.time_spent,
    }


def table(selection: Selection, only_leaders: bool = False) -> dict[str, Any]:
    """Return the table of the selected trials, best first."""
    trials = selection.sorted(None)
    if only_leaders:
        trials = trials[:_LEADER_COUNT]
    columns = selection.main_columns
    rows = [selection.row(trial) for trial in trials]
    return {"columns": columns, "rows": [list(map(row.get, columns)) for row in rows]}


def figure(selection: Selection, view: str, metric: str | None) -> dict[str, Any]:
    """Return the figure of a view, or the reason why it cannot be drawn."""
    try:
        return plots.draw(view, selection, metric)
    except ValueError as error:
        return {"unavailable": str(error)}


def trial_page(selection: Selection, trial_id: int, log_characters: int) -> dict[str, Any]:
    """Return all that the page of one trial shows, with the last `log_characters` of its log."""
    if trial_id >= len(selection.run.trials):
        return {"unavailable": f"the run has no trial {trial_id}"}
    trial = selection.run.trials[trial_id]
    with snapshot(trial._layout) as reader:
        decisions = reader.decisions(trial_id)
    # The log is cut by bytes. The extra bytes show that it was cut, and hide a split character.
    log = trial._log(-(log_characters + _MAX_BYTES_OF_A_CHARACTER))
    metrics = metrics_of(trial)
    return {
        **describe(trial),
        "config": [[name, str(value)] for name, value in flatten(trial.config)],
        "metrics": [
            [name, value, metrics.other_steps.get(name)] for name, value in metrics.values.items()
        ],
        "notes": [[name, str(value)] for name, value in trial.notes.items()],
        "error": trial.error,
        "log": log[-log_characters:],
        "isLogCut": len(log) > log_characters,
        "decisions": decisions,
        "figure": _learning_curves(selection, trial),
    }


def _learning_curves(selection: Selection, trial: Trial) -> Figure | None:
    if len(trial.history) < 2:
        return None
    last_entry = trial.history[-1]
    metrics = [
        name
        for name in plots.metrics_for("curves", selection)
        if name in trial.scores or type(last_entry.get(name)) in (int, float)
    ]
    return plots.progress.history(trial, selection.run.trials, metrics[:_MAX_CURVES_OF_A_TRIAL])
