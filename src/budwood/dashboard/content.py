"""What the page asks for, as plain data. The server and the report give the same."""

from __future__ import annotations

from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from budwood.errors import needs
from budwood.results import plots
from budwood.results.plots.scene import Scene
from budwood.results.selection import Selection, describe
from budwood.results.table import flatten
from budwood.store.reader import snapshot

STATIC = Path(str(files("budwood.dashboard"))) / "static"
SCRIPTS = ("dom.js", "figures.js", "table.js", "trial.js", "app.js")
_LEADERS = 8


def plotly_script() -> Path:
    with needs("ui", "the dashboard"):
        if (spec := find_spec("plotly")) is None:
            raise ModuleNotFoundError(name="plotly")
    return Path(str(spec.origin)).with_name("package_data") / "plotly.min.js"


def overview(selection: Selection) -> dict[str, Any]:
    views = {
        name: {
            "title": v.title,
            "logAxes": v.log_axes,
            "metrics": plots.metrics_for(name, selection),
        }
        for name, v in plots.VIEWS.items()
        if v.need.is_met(selection)
    }
    more = {"name": selection.run.path.name, "matching": len(selection.trials), "views": views}
    return selection.summary() | more | {"timeSpent": selection.run.time_spent}


def table(selection: Selection, only_leaders: bool = False) -> dict[str, Any]:
    """Best first."""
    columns = selection.main_columns
    rows = map(selection.row, selection.sorted(None)[: _LEADERS if only_leaders else None])
    return {"columns": columns, "rows": [list(map(row.get, columns)) for row in rows]}


def figure(selection: Selection, view: str, metric: str | None) -> dict[str, Any]:
    try:
        return plots.draw(view, selection, metric)
    except ValueError as error:
        return {"unavailable": str(error)}


def trial(selection: Selection, number: int, log_characters: int) -> dict[str, Any]:
    if number >= len(selection.run.trials):
        return {"unavailable": f"the run has no trial {number}"}
    own = selection.run.trials[number]
    with snapshot(own._layout) as reader:
        decisions = reader.decisions(number)
    alone = Selection(selection.run)
    alone.trials = [own]
    log, last = own._log(-log_characters - 4), own.history[-1] if own.history else {}
    numbers = [name for name, value in last.items() if type(value) in (int, float)]
    offered = plots.metrics_for("curves", selection)
    metrics = [name for name in offered if name in (*numbers, *own.scores)][:6]
    return describe(own) | {
        "config": [[name, str(value)] for name, value in flatten(own.config)],
        "metrics": list(own._entry_at(own.step).items()),
        "error": own.error,
        "log": log[-log_characters:],
        "isLogCut": len(log) > log_characters,
        "decisions": decisions,
        "figure": plots.progress.history(Scene(alone, None), metrics) if own.history[1:] else None,
    }
