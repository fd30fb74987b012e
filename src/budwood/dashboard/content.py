"""The data that the page asks for. The server and the report both get their answers here."""

from __future__ import annotations

import re
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from budwood.dashboard.wire import as_cell
from budwood.errors import needs
from budwood.results import plots
from budwood.results.plots.style import SERIES_COLOURS
from budwood.results.selection import Selection
from budwood.results.table import CONFIG_PREFIX, STEP_PREFIX, Row

STATIC = Path(str(files("budwood.dashboard"))) / "static"
ASSET_TAG = re.compile(r'<(?:link|script) [^>]*"(?P<name>\w+\.(?:js|css))">(?:</script>)?')
"""Matches a tag of index.html that loads one of the page's own files."""
_LEADER_COUNT = 8


def page_html() -> str:
    return (STATIC / "index.html").read_text("utf-8")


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
        "isJob": selection.run._record.kind == "train",
        "parameters": plots.parameter_names(selection),
        "colours": SERIES_COLOURS,
        "timeSpent": selection.run.time_spent,
    }


def table(
    selection: Selection, only_leaders: bool = False, all_columns: bool = False
) -> dict[str, Any]:
    """Return the table of the selected trials, best first."""
    trials = selection.sorted(None)
    if only_leaders:
        trials = trials[:_LEADER_COUNT]
    *columns, reason = selection.main_columns
    other_steps = [column for column in selection.columns if column.startswith(STEP_PREFIX)]
    more_columns = [*selection.constants, *selection.further_columns, *other_steps]
    if all_columns:
        columns += more_columns
    columns.append(reason)
    rows = [selection.row(trial) for trial in trials]
    return {
        "columns": columns,
        "rows": [[_cell(row, column) for column in columns] for row in rows],
        "moreColumnCount": len(more_columns),
    }


def _cell(row: Row, column: str) -> Any:
    value = row.get(column)
    # None is a value in a configuration. In any other column it means that there is no value.
    if value is None and column in row and column.startswith(CONFIG_PREFIX):
        return "None"
    return as_cell(value)


def figure(
    selection: Selection, view: str, metric: str | None, pair: tuple[str, str] | None = None
) -> dict[str, Any]:
    """Return the figure of a view, or the reason why it cannot be drawn."""
    try:
        return plots.draw(view, selection, metric, chosen_parameters=pair)
    except ValueError as error:
        return {"unavailable": str(error)}
