"""The figures of how the score depends on the parameters."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

from budwood.results.importance import MAX_TRIALS, metric_importance
from budwood.results.plots import style
from budwood.results.plots.context import PlotContext, Tier
from budwood.results.plots.scale import Scale
from budwood.results.plots.style import Axis, Figure, Point, Trace, label_text
from budwood.results.table import column_of
from budwood.results.trial import Trial

_MAX_LINES = 300
_MAX_DOTS = 3000
_MAX_PARAMETERS = 24
_UNUSED_HEIGHT = -0.08
"""The line of a trial that lacks a conditional parameter passes this far below that axis."""


def _parameter_scales(context: PlotContext) -> list[Scale]:
    columns = context.selection.parameters[:_MAX_PARAMETERS]
    return [Scale(context.selection, column) for column in columns]


def _note(context: PlotContext, note_on_trials: str) -> str:
    """Return a note on all that the figure leaves out, of both trials and parameters."""
    notes = [note_on_trials] if note_on_trials else []
    count = len(context.selection.parameters)
    if count > _MAX_PARAMETERS:
        notes.append(f"the first {_MAX_PARAMETERS} of {count} parameters")
    return "; ".join(notes)


def _selectable_dots(
    context: PlotContext,
    trials: list[Trial],
    column: str,
    locate: Callable[[Trial, Any], tuple[float, float]],
    size: float,
) -> list[Trace]:
    """Return dots over which the user can drag to filter by this column.

    Each dot carries its trial's value, and each trace carries the column's name, from which the
    page writes the filter. `locate` takes a trial and its value, and returns the dot's x and y.
    """
    points = {}
    for trial in trials:
        row = context.selection.row(trial)
        if column in row:
            value = row[column]
            x, y = locate(trial, value)
            value_for_filter = value if style.is_finite(value) else str(value)
            points[trial] = Point(x, y, [trial.id, value_for_filter])
    traces = context.dots(points, size)
    return [trace | {"meta": context.selection.shortest_name(column)} for trace in traces]


def parallel(context: PlotContext) -> Figure:
    """Draw each trial as a line across the vertical axes of the parameters and the score."""
    sample = context.sample(context.scored, _MAX_LINES)
    chart = _ParallelChart(context, sample.trials)
    return style.figure(
        chart.lines() + chart.dots(),
        440,
        _note(context, sample.note),
        xaxis=chart.axis_of_names(),
        yaxis=style.axis(visible=False, fixedrange=True),
        annotations=chart.tick_labels(),
        dragmode="select",
    )


class _ParallelChart:
    """Parallel coordinates. Each vertical axis is at a whole x, and reaches from y = 0 to 1.

    The last axis shows the score by rank, with the best at the top.
    """

    def __init__(self, context: PlotContext, trials: list[Trial]) -> None:
        assert context.objective is not None
        self._context = context
        self._objective = context.objective
        self._trials = trials
        self._scales = _parameter_scales(context)
        self._sorted_losses = sorted(
            self._objective.loss(context.value(trial)) for trial in context.scored
        )
        self._height_functions: dict[str, Callable[[Any], float]] = {
            scale.column: scale.fraction for scale in self._scales
        }
        """The function that gives the height of a value, for the column of each axis in order."""
        self._height_functions[column_of(context.metric)] = self._height_of_score

    def _height_of_score(self, score: float) -> float:
        rank = bisect_left(self._sorted_losses, self._objective.loss(score))
        return 1 - rank / max(len(self._sorted_losses) - 1, 1)

    def lines(self) -> list[Trace]:
        traces = []
        for tier, trials in self._context.by_tier(self._trials).items():
            width = 3 if tier is Tier.BEST else 1.2
            opacity = {Tier.BEST: 1, Tier.REST: 0.3, Tier.PARTIAL: 0.3}.get(tier, 0.6)
            paths = [self._path(trial) for trial in trials]
            traces.append(style.lines(paths, tier.title, tier.colour, width, opacity=opacity))
        return traces

    def _path(self, trial: Trial) -> list[Point]:
        row = self._context.selection.row(trial)
        path = []
        for x, (column, height_of) in enumerate(self._height_functions.items()):
            y = height_of(row[column]) if column in row else _UNUSED_HEIGHT
            path.append(Point(x, y, trial.id))
        return path

    def dots(self) -> list[Trace]:
        traces = []
        for x, column in enumerate(self._height_functions):
            locate = partial(self._locate, x, column)
            traces += _selectable_dots(self._context, self._trials, column, locate, size=4)
        return traces

    def _locate(self, x: int, column: str, trial: Trial, value: Any) -> tuple[float, float]:
        return x, self._height_functions[column](value)

    def tick_labels(self) -> list[dict[str, Any]]:
        labels = []
        for x, scale in enumerate(self._scales):
            for tick in scale.ticks():
                labels.append(_tick_label(x, scale.fraction(tick.value), tick.label))
        rows = [self._context.selection.row(trial) for trial in self._trials]
        for x, scale in enumerate(self._scales):
            if any(scale.column not in row for row in rows):
                labels.append(_tick_label(x, _UNUSED_HEIGHT, "unused"))
        for loss in dict.fromkeys(style.sample_evenly(self._sorted_losses, 5)):
            score = self._objective.loss(loss)  # This only sets the sign, so it is its own inverse.
            height = self._height_of_score(score)
            labels.append(_tick_label(len(self._scales), height, f"{score:.4g}"))
        return labels

    def axis_of_names(self) -> Axis:
        """Return the x axis, whose grid lines serve as the vertical axes."""
        max_length = max(170 // len(self._height_functions), 10)
        names = [label_text(scale.name, max_length, keep_end=True) for scale in self._scales]
        names.append(f"{label_text(self._context.metric, 24)}<br>by rank")
        return style.axis(
            range=[-0.35, len(self._scales) + 0.35],
            fixedrange=True,
            tickvals=list(range(len(names))),
            ticktext=names,
            gridcolor=style.GREY,
        )


def _tick_label(x: int, y: float, text: str) -> dict[str, Any]:
    return {
        "name": "tick",  # The page finds these labels by name, to give them its background colour.
        "text": text,
        "x": x,
        "y": y,
        "xanchor": "right",
        "xshift": -7,
        "showarrow": False,
        "font": {"size": 11},
        "bgcolor": style.TRANSPARENT,
    }


def importance(context: PlotContext) -> Figure:
    """Draw a bar for each parameter's share in how the metric varies."""
    shares = metric_importance(context.trials, context.goal, context.metric)
    names = list(shares)[:_MAX_PARAMETERS]
    rows = list(range(len(names)))
    bars = {
        "type": "bar",
        "orientation": "h",
        "name": "importance",
        "x": [shares[name] for name in names],
        "y": rows,
        "marker": {"color": style.GREEN},
        "texttemplate": "%{x:.0%}",
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "skip",
        "showlegend": False,
    }
    share_axis = style.axis(f"share in how {context.metric} varies", tickformat=".0%")
    name_axis = style.axis(
        autorange="reversed",
        showgrid=False,
        tickvals=rows,
        ticktext=[label_text(name, 40, keep_end=True) for name in names],
    )
    figure = style.figure([bars], 110 + 30 * len(names), xaxis=share_axis, yaxis=name_axis)
    if len(shares) > len(names):
        style.add_note(figure, f"the {len(names)} most important of {len(shares)} parameters")
    if len(context.scored) > MAX_TRIALS:
        style.add_note(figure, f"estimated from {MAX_TRIALS} of {len(context.scored):,} trials")
    figure["layout"]["margin"] |= {"t": 8, "r": 40}
    return figure


def scatter(context: PlotContext) -> Figure:
    """Draw the score against each parameter, with a subplot for each parameter."""
    scales = _parameter_scales(context)
    sample = context.sample(context.scored, _MAX_DOTS // max(len(scales), 3))
    score_range = style.range_without_outliers(map(context.value, sample.trials))
    dot_size = 4 if sample.note else 6

    def locate(scale: Scale, trial: Trial, value: Any) -> tuple[float, float]:
        jitter = 0 if scale.is_numeric else _jitter(trial)
        return scale.position(value) + jitter, context.value(trial)

    subplots = []
    for scale in scales:
        locate_on_scale = partial(locate, scale)
        traces = _selectable_dots(context, sample.trials, scale.column, locate_on_scale, dot_size)
        score_axis = style.axis(context.metric, **score_range)
        subplots.append(style.Subplot(traces, scale.axis(), score_axis))
    return style.grid_figure(subplots, _note(context, sample.note), dragmode="select")


def _jitter(trial: Trial) -> float:
    """Return a small sideways offset, so that the dots of one category do not hide each other.

    Multiples of the golden ratio spread evenly, and a trial's offset is the same at every redraw.
    """
    return (trial.id * 0.618 % 1 - 0.5) * 0.4
