"""The building blocks that all figures share, as plotly's plain data.

The colours suit both a light and a dark page.
"""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from budwood.protocol.goal import Objective

T = TypeVar("T")
Figure = dict[str, Any]
Trace = dict[str, Any]
Axis = dict[str, Any]

ORANGE = "#f08a24"
GREEN = "#12a574"
BLUE = "#3f93dd"
SLATE = "#8aa0bf"
GREY = "#9aa2ac"
RED = "#e5534b"
YELLOW = "#d9a514"
VIOLET = "#9a6fe0"
TRANSPARENT = "rgba(0,0,0,0)"
STATUS_COLOURS = {
    "completed": GREEN,
    "paused": YELLOW,
    "stopped": SLATE,
    "failed": RED,
    "running": BLUE,
    "pending": GREY,
}
SERIES_COLOURS = (BLUE, ORANGE, GREEN, VIOLET, "#e06aa8", YELLOW, "#2ab7c9", "#a67c5b")
"""These tell a few trials or runs apart. Red is left for faults."""
_GRID_COLOUR = "rgba(135,145,160,0.2)"
_NOTE_PIXELS = 15
_FONT = "system-ui, sans-serif"


class Point(NamedTuple):
    """One point of a line, or one dot."""

    x: Any
    y: Any
    data: Any
    """The trial's id, by which a click opens the trial; or a list that begins with that id."""


_LINE_BREAK = Point(None, None, None)


class Subplot(NamedTuple):
    """One of the plots in a figure that has several."""

    traces: list[Trace]
    x_axis: Axis
    y_axis: Axis


def label_text(value: Any, max_length: int = 48, keep_end: bool = False) -> str:
    """Return a user's value as a short label, in which plotly finds neither tags nor TeX."""
    text = f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())
    if len(text) > max_length:
        kept = max_length - 1
        text = f"…{text[-kept:]}" if keep_end else f"{text[:kept]}…"
    return _escaped(text)


def _escaped(text: str) -> str:
    return html.escape(text, quote=False).replace("$", "&#36;")


def faded(colour: str) -> str:
    """Return one of the colours above as a faint fill."""
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},0.14)"


def is_finite(value: Any) -> bool:
    """Tell whether `value` is a number that can be drawn. A bool is not."""
    return type(value) in (int, float) and math.isfinite(value)


def sample_evenly(items: Sequence[T], count: int) -> Sequence[T]:
    """Return at most `count` evenly spaced items, including the first and the last."""
    if len(items) <= count:
        return items
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]


def axis(title: str = "", /, **options: Any) -> Axis:
    """Return an axis in the common style. `options` are plotly's attributes of an axis."""
    return {
        "title": {"text": label_text(title, keep_end=True), "standoff": 8},
        "gridcolor": _GRID_COLOUR,
        "zeroline": False,
        "ticklabelstandoff": 5,
        "automargin": True,
        "exponentformat": "e",
        "minexponent": 5,
        "minorloglabels": "complete",
        **options,
    }


def objective_axis(objective: Objective) -> Axis:
    return axis(f"{objective.metric} ({objective.direction})")


def counting_axis(title: str, highest: float) -> Axis:
    """Return an axis for counts. On a short axis, plotly would put ticks at fractions."""
    if highest < 8:
        return axis(title, tickvals=list(range(9)))
    return axis(title)


def range_without_outliers(values: Iterable[Any]) -> dict[str, Any]:
    """Return the options of an axis on which a few diverged trials do not flatten the rest."""
    ordered = sorted(filter(is_finite, values))
    if len(ordered) < 8:
        return {}
    fifth = len(ordered) // 5
    typical_low = ordered[fifth]
    typical_high = ordered[-1 - fifth]
    reach = 12 * (typical_high - typical_low)
    if reach == 0:
        return {}
    kept = [value for value in ordered if typical_low - reach <= value <= typical_high + reach]
    if len(kept) == len(ordered):
        return {}
    margin = (kept[-1] - kept[0]) / 20
    return {"range": [kept[0] - margin, kept[-1] + margin]}


def _scatter_trace(points: Sequence[Point], name: str) -> Trace:
    return {
        "type": "scatter",
        "x": [point.x for point in points],
        "y": [point.y for point in points],
        "customdata": [point.data for point in points],
        "name": name,
        "legendgroup": name,
    }


def lines(
    paths: Iterable[Sequence[Point]],
    name: str,
    colour: str,
    width: float,
    *,
    shape: str | None = None,
    **options: Any,
) -> Trace:
    """Return many lines as one trace, which plotly draws far sooner than a trace for each."""
    points: list[Point] = []
    for path in paths:
        if path:
            points += path
            points.append(_LINE_BREAK)
    line = {"color": colour, "width": width}
    if shape is not None:
        line["shape"] = shape
    trace = _scatter_trace(points, name)
    return {**trace, "mode": "lines", "line": line, "hoverinfo": "skip", **options}


def dots(
    points: Sequence[Point], labels: list[str], name: str, colour: str, **marker: Any
) -> Trace:
    """Return a trace of dots, each of which shows its label when the pointer is over it."""
    return {
        **_scatter_trace(points, name),
        "mode": "markers",
        "marker": {"color": colour, "size": 7, **marker},
        "hovertext": labels,
        "hoverinfo": "text",
    }


def figure(
    traces: Iterable[Trace],
    height: int = 380,
    note: str = "",
    *,
    annotations: Iterable[dict[str, Any]] = (),
    **layout: Any,
) -> Figure:
    """Return a figure of the traces that have points. `note` is shown under the plot."""
    data = [trace for trace in traces if trace["x"]]
    _list_each_name_once(data)
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "reversed"}
    common_layout = {
        "height": height,
        "template": {},
        "font": {"family": _FONT, "size": 12},
        "paper_bgcolor": TRANSPARENT,
        "plot_bgcolor": TRANSPARENT,
        "margin": {"l": 56, "r": 16, "t": 36, "b": 56},
        "legend": legend,
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "font": {"family": _FONT}},
        "annotations": list(annotations),
    }
    result = {"data": data, "layout": common_layout | layout}
    add_note(result, note)
    if any(_reaches_beyond_its_axis(trace, layout) for trace in data):
        add_note(result, "some far outliers lie beyond the axis, and a double click shows them")
    return result


def _reaches_beyond_its_axis(trace: Trace, layout: dict[str, Any]) -> bool:
    """Tell whether the range of the trace's y axis hides any of the trace's points."""
    y_axis = layout.get(trace.get("yaxis", "y").replace("y", "yaxis"), {})
    if "range" not in y_axis or y_axis.get("type") == "log":
        return False
    low, high = sorted(y_axis["range"])
    return any(is_finite(y) and not low <= y <= high for y in trace.get("y", ()))


def _list_each_name_once(traces: list[Trace]) -> None:
    """Show only the first trace of each name in the legend."""
    listed_names = set()
    for trace in traces:
        trace.setdefault("showlegend", trace["name"] not in listed_names)
        if trace["showlegend"]:
            listed_names.add(trace["name"])


def add_note(figure: Figure, *texts: str) -> None:
    """Say under the plot what the figure leaves out. Each text gets a line of its own."""
    for text in filter(None, texts):
        _add_line_of_notes(figure["layout"], text)


def _add_line_of_notes(layout: dict[str, Any], text: str) -> None:
    note_count = sum(each.get("name") == "note" for each in layout["annotations"])
    note = {
        "name": "note",  # The page finds the notes by this name, to show them as its own text.
        "text": _escaped(text),
        "showarrow": False,
        "font": {"size": 11},
        "opacity": 0.75,
        "x": 1,
        "y": 0,
        "xref": "paper",
        "yref": "paper",
        "yshift": -50 - _NOTE_PIXELS * note_count,
        "xanchor": "right",
    }
    layout["annotations"].append(note)
    if note_count > 0:
        layout["margin"]["b"] += _NOTE_PIXELS


def grid_figure(
    subplots: Sequence[Subplot], note: str = "", min_height: int = 380, **layout: Any
) -> Figure:
    """Return a figure with these subplots in rows of up to three, or four of them in a square."""
    count = max(len(subplots), 1)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    traces = []
    for number, subplot in enumerate(subplots, start=1):
        suffix = str(number) if number > 1 else ""  # Plotly's axes are x, x2, x3 and so on.
        traces += [
            trace | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"} for trace in subplot.traces
        ]
        layout[f"xaxis{suffix}"] = subplot.x_axis
        layout[f"yaxis{suffix}"] = subplot.y_axis
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "xgap": 0.18, "ygap": 0.3}
    return figure(traces, max(min_height, 270 * rows + 40), note, grid=grid, **layout)
