"""How the score depends on the parameters.

A dot carries its trial's value, and its trace the column, so that dragging over dots can filter.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

from budwood.results.importance import importance_in
from budwood.results.plots import style
from budwood.results.plots.scale import Scale
from budwood.results.plots.scene import BEST, Scene
from budwood.results.plots.style import Figure, Trace, axis, text
from budwood.results.table import column_of
from budwood.results.trial import Trial

_MOST_LINES, _MOST_DOTS, _MOST_PARAMETERS = 300, 3000, 24
_LACKING = -0.08


def _scales(scene: Scene) -> tuple[list[Scale], str]:
    columns = scene.selection.parameters
    note = f"the first {_MOST_PARAMETERS} of {len(columns)} parameters"
    scales = [Scale(scene.selection, column) for column in columns[:_MOST_PARAMETERS]]
    return scales, note * (len(columns) > _MOST_PARAMETERS)


def _dots(
    scene: Scene, trials: list[Trial], column: str, place: Callable[[Trial, Any], Any], size: float
) -> Iterator[Trace]:
    rows = ((trial, scene.selection.row(trial)) for trial in trials)
    points = {}
    for trial, value in ((trial, row[column]) for trial, row in rows if column in row):
        x, y = place(trial, value)
        points[trial] = x, y, [trial.id, value if style.is_finite(value) else str(value)]
    return (trace | {"meta": scene.selection.name_of(column)} for trace in scene.dots(points, size))


def _label(x: int, y: float, words: str) -> dict[str, Any]:
    place = {"x": x, "y": y, "xanchor": "right", "xshift": -7, "showarrow": False}
    return {
        "text": words,
        "font": {"size": 11},
        "bgcolor": "rgba(0,0,0,0)",
        "name": "tick",
        **place,
    }


def parallel(scene: Scene) -> Figure:
    """The last axis goes by rank, with the best at the top."""
    assert scene.objective is not None
    (scales, cut), (trials, note) = _scales(scene), scene.thinned(scene.scored, _MOST_LINES)
    loss = scene.objective.loss
    losses = sorted(loss(scene.value(trial)) for trial in scene.scored)

    def height(value: float) -> float:
        return 1 - bisect_left(losses, loss(value)) / max(len(losses) - 1, 1)

    units = {scale.column: scale.unit for scale in scales} | {column_of(scene.metric): height}

    def path(trial: Trial) -> Iterator[style.Point]:
        row = scene.selection.row(trial)
        for x, (column, unit) in enumerate(units.items()):
            yield x, unit(row[column]) if column in row else _LACKING, trial.id

    traces, rows = [], list(map(scene.selection.row, trials))
    for name, colour, own in scene.classes(trials):
        faint = 0.3 if colour == style.GREY else 0.6
        width, opacity = (3, 1) if name == BEST else (1.2, faint)
        traces.append(style.lines(map(path, own), name, colour, width, opacity=opacity))
    for x, (column, unit) in enumerate(units.items()):
        traces += _dots(scene, trials, column, lambda _, v, x=x, unit=unit: (x, unit(v)), 4)  # type: ignore[misc]
    labels = [_label(x, s.unit(v), words) for x, s in enumerate(scales) for v, words in s.ticks()]
    lacking = (x for x, s in enumerate(scales) if any(s.column not in row for row in rows))
    labels += [_label(x, _LACKING, "unused") for x in lacking]
    scores = dict.fromkeys(map(loss, style.evenly(losses, 5)))
    labels += [_label(len(scales), height(value), f"{value:.4g}") for value in scores]
    names = [
        *(text(scale.name, max(170 // len(units), 10), keep_end=True) for scale in scales),
        f"{text(scene.metric, 24)}<br>by rank",
    ]
    ticks = {"tickvals": list(range(len(names))), "ticktext": names, "gridcolor": style.GREY}
    return style.figure(
        traces,
        440,
        "; ".join(filter(None, [note, cut])),
        xaxis=axis(range=[-0.35, len(scales) + 0.35], fixedrange=True, **ticks),
        yaxis=axis(visible=False, fixedrange=True),
        annotations=labels,
        dragmode="select",
    )


def importance(scene: Scene) -> Figure:
    shares = list(importance_in(scene.trials, scene.goal, scene.metric).items())[:_MOST_PARAMETERS]
    places, values = list(range(len(shares))), [share for _, share in shares]
    bars: Trace = {
        "type": "bar",
        "orientation": "h",
        "x": values,
        "y": places,
        "name": "importance",
    }
    bars |= {"marker": {"color": style.GREEN}, "texttemplate": "%{x:.0%}", "hoverinfo": "skip"}
    bars |= {"textposition": "outside", "cliponaxis": False, "showlegend": False}
    names = {"tickvals": places, "ticktext": [text(name, 40, keep_end=True) for name, _ in shares]}
    x = axis(f"share in how {scene.metric} varies", tickformat=".0%")
    y = axis(autorange="reversed", showgrid=False, ticklabelstandoff=6, **names)
    figure = style.figure([bars], 110 + 30 * len(shares), xaxis=x, yaxis=y)
    figure["layout"]["margin"] |= {"t": 8, "r": 40}
    return figure


def scatter(scene: Scene) -> Figure:
    scales, cut = _scales(scene)
    trials, note = scene.thinned(scene.scored, _MOST_DOTS // max(len(scales), 3))
    limits, panels = style.range_without_outliers(map(scene.value, trials)), []
    for scale in scales:

        def place(trial: Trial, value: Any, scale: Scale = scale) -> tuple[float, float]:
            aside = 0 if scale.is_numeric else (trial.id * 0.618 % 1 - 0.5) * 0.4
            return scale.position(value) + aside, scene.value(trial)

        traces = list(_dots(scene, trials, scale.column, place, 4 if note else 6))
        panels.append((traces, scale.axis(), axis(scene.metric, **limits)))
    return style.panels(panels, "; ".join(filter(None, [note, cut])), dragmode="select")
