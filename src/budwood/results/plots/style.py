"""What all figures share. The colours suit both a light and a dark page."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Figure = dict[str, Any]
Trace = dict[str, Any]
Point = tuple[Any, Any, Any]
"""Its x, its y, and its trial's id; or a list of that id and more."""

ORANGE, GREEN, BLUE, SLATE, GREY = "#f08a24", "#12a574", "#3f93dd", "#8aa0bf", "#9aa2ac"
RED, YELLOW, VIOLET = "#e5534b", "#d9a514", "#9a6fe0"
STATUS_COLOURS = {"completed": GREEN, "paused": YELLOW, "stopped": SLATE, "failed": RED}
STATUS_COLOURS |= {"running": BLUE, "pending": GREY}
_GRID, _CLEAR = "rgba(135,145,160,0.2)", "rgba(0,0,0,0)"
_FONT = "system-ui, sans-serif"


def text(value: Any, most: int = 48, keep_end: bool = False) -> str:
    """Plotly reads tags and TeX in its labels, and users' values must stay text."""
    plain = f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())
    if len(plain) > most:
        plain = f"…{plain[1 - most :]}" if keep_end else f"{plain[: most - 1]}…"
    return html.escape(plain, quote=False).replace("$", "&#36;")


def is_finite(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def evenly(items: Sequence[T], most: int) -> Sequence[T]:
    """With both ends."""
    if len(items) <= most:
        return items
    return [items[n * (len(items) - 1) // (most - 1)] for n in range(most)]


def axis(title: str = "", /, **more: Any) -> dict[str, Any]:
    looks: dict[str, Any] = {"gridcolor": _GRID, "zeroline": False, "automargin": True}
    looks |= {"exponentformat": "e", "minexponent": 5, "minorloglabels": "complete"}
    return {"title": {"text": text(title, keep_end=True), "standoff": 8}, **looks, **more}


def counting_axis(title: str, most: float) -> dict[str, Any]:
    """With ticks at whole numbers only."""
    return axis(title, **{"tickvals": list(range(9))} if most < 8 else {})


def range_without_outliers(values: Iterable[Any]) -> dict[str, Any]:
    """For an axis, so that a few diverged trials do not flatten the rest."""
    ordered = sorted(filter(is_finite, values))
    if len(ordered) < 8:
        return {}
    lower, upper = ordered[len(ordered) // 5], ordered[-1 - len(ordered) // 5]
    if not (reach := 12 * (upper - lower)):
        return {}
    kept = [value for value in ordered if lower - reach <= value <= upper + reach]
    margin = (kept[-1] - kept[0]) / 20
    return {} if len(kept) == len(ordered) else {"range": [kept[0] - margin, kept[-1] + margin]}


def _trace(points: Sequence[Point], name: str, more: Trace) -> Trace:
    x, y, ids = map(list, zip(*points, strict=True)) if points else ([], [], [])
    return {"type": "scatter", "x": x, "y": y, "customdata": ids, "name": name, **more}


def lines(
    paths: Iterable[Iterable[Point]], name: str, colour: str, width: float, **more: Any
) -> Trace:
    """Many lines as one trace, which draws far sooner."""
    drawn = filter(None, map(list, paths))
    points = [point for path in drawn for point in (*path, (None, None, None))]
    looks = {"mode": "lines", "line": {"color": colour, "width": width, **more.pop("line", {})}}
    return _trace(points, name, {**looks, "legendgroup": name, "hoverinfo": "skip", **more})


def dots(points: Sequence[Point], labels: list[str], name: str, colour: str, **more: Any) -> Trace:
    looks = {"mode": "markers", "marker": {"color": colour, "size": 7, **more.pop("marker", {})}}
    hover = {"hovertext": labels, "hoverinfo": "text"}
    return _trace(points, name, {**looks, "legendgroup": name, **hover, **more})


def figure(traces: Iterable[Trace], height: int = 380, note: str = "", **layout: Any) -> Figure:
    """A name stands once in the legend, however many traces have it."""
    data, named = [trace for trace in traces if trace["x"]], set()
    for trace in data:
        trace.setdefault("showlegend", trace["name"] not in named)
        named.update([trace["name"]] * trace["showlegend"])
    corner = {"x": 1, "y": 0, "xref": "paper", "yref": "paper", "yshift": -50, "xanchor": "right"}
    remark = {"text": note, "showarrow": False, "font": {"size": 11}, "opacity": 0.75, **corner}
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "reversed"}
    shared = {
        "height": height,
        "template": {},
        "font": {"family": _FONT, "size": 12},
        "paper_bgcolor": _CLEAR,
        "plot_bgcolor": _CLEAR,
        "margin": {"l": 56, "r": 16, "t": 36, "b": 56},
        "legend": legend,
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "font": {"family": _FONT}},
        "annotations": [*layout.pop("annotations", ()), *[remark] * bool(note)],
    }
    return {"data": data, "layout": shared | layout}


Panel = tuple[list[Trace], dict[str, Any], dict[str, Any]]
"""Its traces, and its two axes."""


def panels(items: Sequence[Panel], note: str = "", least_height: int = 380, **more: Any) -> Figure:
    columns = 2 if len(items) == 4 else min(len(items), 3) or 1
    rows, traces, axes = -(-len(items) // columns) or 1, [], dict[str, Any]()
    for number, (own, x, y) in enumerate(items, 1):
        suffix = str(number) if number > 1 else ""
        traces += [trace | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"} for trace in own]
        axes |= {f"xaxis{suffix}": x, f"yaxis{suffix}": y}
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "xgap": 0.18, "ygap": 0.3}
    return figure(traces, max(least_height, 270 * rows + 40), note, grid=grid, **axes, **more)
