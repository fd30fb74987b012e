"""The figures of how each trial, and the whole run, improves."""

from __future__ import annotations

from typing import NamedTuple

from budwood.results.plots import style
from budwood.results.plots.context import PlotContext, Tier
from budwood.results.plots.curve import Curve, non_finite_marks, note_thinning, points_of
from budwood.results.plots.style import Figure, Point, Subplot, Trace
from budwood.results.table import metric_of
from budwood.results.trial import Trial
from budwood.trial.metrics import OWN_FIELDS

_MAX_CURVES = 300
_MAX_DOTS = 1000
_MAX_POINTS_IN_ALL = 30_000
_MAX_POINTS_PER_CURVE = 2000
_MAX_POINTS_PER_SUBPLOT = 500
_MAX_METRICS_OF_A_JOB = 48
_CURVE_TEMPLATE = "trial %{customdata}<br>step %{x}<br>%{y:.5g}<extra></extra>"
_CURVE_HOVER = {"hoverinfo": None, "hovertemplate": _CURVE_TEMPLATE}


def curves(context: PlotContext) -> Figure:
    """Draw the learning curves of all trials, each with a dot at its end."""
    sample = context.sample(context.trials, _MAX_CURVES)
    count = len(sample.trials)
    max_points = min(_MAX_POINTS_IN_ALL // max(count, 1), _MAX_POINTS_PER_CURVE)
    curve_of = {
        trial: Curve.of_trial(trial, context.all_trials, context.metric, max_points)
        for trial in sample.trials
    }
    ends = {trial: curve.points[-1] for trial, curve in curve_of.items() if curve.points}
    if context.selection.is_filtered and count <= len(style.SERIES_COLOURS):
        traces = _curves_by_trial(context, curve_of)
    else:
        traces = _curves_by_tier(context, curve_of) + context.dots(ends, size=4)

    all_curves = list(curve_of.values())
    # The start, the middle and the end of each curve stand for its range.
    values = [point.y for curve in all_curves for point in style.sample_evenly(curve.points, 3)]
    y_range = style.range_without_outliers(values)
    crosses = non_finite_marks(all_curves, y_range.get("range"))
    last_step = max([*(end.x for end in ends.values()), *crosses["x"]], default=0)
    figure = style.figure(
        [*traces, crosses],
        380,
        sample.note,
        showlegend=count > 1 or bool(crosses["x"]),
        xaxis=style.counting_axis("step", last_step),
        yaxis=style.axis(context.metric, showticklabels=bool(ends), **y_range),
    )
    note_thinning(figure, all_curves)
    return figure


def _curves_by_tier(context: PlotContext, curve_of: dict[Trial, Curve]) -> list[Trace]:
    traces = []
    for tier, trials in context.by_tier(curve_of).items():
        is_bold = tier is Tier.BEST or len(curve_of) == 1
        trace = style.lines(
            [curve_of[trial].points for trial in trials],
            tier.title,
            tier.colour,
            width=3 if is_bold else 1.3,
            opacity=1 if is_bold else 0.7,
            **_CURVE_HOVER,
        )
        traces.append(trace)
    return traces


def _curves_by_trial(context: PlotContext, curve_of: dict[Trial, Curve]) -> list[Trace]:
    """Give each of a few trials its own colour. The legend lists the last trace first."""
    traces: list[Trace] = []
    for (trial, curve), colour in zip(curve_of.items(), style.SERIES_COLOURS, strict=False):
        name = f"trial {trial.id}"
        line = style.lines([curve.points], name, colour, 2, **_CURVE_HOVER)
        end = style.dots(curve.points[-1:], [context.label(trial)], name, colour)
        traces = [line, end, *traces]
    return traces


def best(context: PlotContext) -> Figure:
    """Draw each trial's score in order of creation, with a line for the best score so far."""
    # The line follows the run's own ranking, in which a lucky mean of few repeats may not lead.
    improvements: list[Trial] = []
    for trial in context.ranked:
        if not improvements or trial.id < improvements[-1].id:
            improvements.append(trial)
    improvements.reverse()
    sample = context.sample(context.scored, _MAX_DOTS)
    points = {
        trial: Point(trial.id, context.value(trial), trial.id)
        for trial in sample.trials + improvements
    }

    staircase = [Point(trial.id, context.mean(trial), trial.id) for trial in improvements]
    if staircase:
        staircase.append(staircase[-1]._replace(x=context.trials[-1].id))
    has_repeats = context.selection.run._final.noise is not None
    name = "leading mean so far" if has_repeats else "best so far"
    traces = [
        style.lines([staircase], name, style.ORANGE, 2, shape="hv", showlegend=has_repeats),
        *context.dots(points, size=4 if sample.note else 7),
    ]
    score_range = style.range_without_outliers(map(context.value, sample.trials))
    return style.figure(
        traces,
        380,
        sample.note,
        xaxis=style.counting_axis("trial", context.trials[-1].id if context.trials else 0),
        yaxis=style.axis(context.metric, **score_range),
    )


class _NamedCurve(NamedTuple):
    """The curve of one subplot, with the titles of the subplot's axes."""

    x_title: str
    metric: str
    curve: Curve


def history(trial: Trial, all_trials: list[Trial], metrics: list[str]) -> Figure:
    """Draw the learning curves of one trial, with a subplot for each metric."""
    named_curves = [
        _NamedCurve("step", name, Curve.of_trial(trial, all_trials, name, _MAX_POINTS_PER_SUBPLOT))
        for name in metrics
    ]
    return _grid_of_curves(named_curves)


def metrics_of_job(context: PlotContext) -> Figure:
    """Draw a subplot for each metric of a job, and for each metric of its monitors."""
    selection = context.selection
    numeric = list(dict.fromkeys([*context.goal.metrics, *selection.numeric_metrics]))
    named_curves = [
        _NamedCurve("step", name, Curve.of_job(context.trials, name, _MAX_POINTS_PER_SUBPLOT))
        for name in numeric[:_MAX_METRICS_OF_A_JOB]
    ]
    named_curves = [each for each in named_curves if each.curve.points or each.curve.non_finite]
    figure = _grid_of_curves(named_curves + _curves_of_monitors(context.trials))
    if len(numeric) > _MAX_METRICS_OF_A_JOB:
        share = f"the first {_MAX_METRICS_OF_A_JOB} of {len(numeric):,} metrics"
        style.add_note(figure, f"{share}: the trial's own page has them all")
    reported = map(metric_of, selection.reported_metrics)
    if others := [name for name in reported if name not in numeric]:
        style.add_note(figure, f"not drawn, as they are not numbers: {', '.join(others)}")
    return figure


def _curves_of_monitors(trials: list[Trial]) -> list[_NamedCurve]:
    points_by_metric: dict[str, list[Point]] = {}
    for trial in trials:
        entries = trial.evaluations
        for name in dict.fromkeys(name for entry in entries for name in entry):
            if name not in OWN_FIELDS and name != "version":
                points = points_of(entries, name, trial.id, x_field="version")
                points_by_metric.setdefault(name, []).extend(points)
    return [
        _NamedCurve("version", f"{name} (monitor)", Curve(points, _MAX_POINTS_PER_SUBPLOT))
        for name, points in points_by_metric.items()
        if points
    ]


def _grid_of_curves(named_curves: list[_NamedCurve]) -> Figure:
    subplots = []
    for x_title, metric, curve in named_curves:
        line = style.lines(
            [curve.points],
            "history",
            style.GREEN,
            2,
            mode="lines+markers" if len(curve.points) < 40 else "lines",
            showlegend=False,
            hoverinfo=None,
            hovertemplate=_CURVE_TEMPLATE.replace("step", x_title),
        )
        last_x = max((point.x for point in [*curve.points, *curve.non_finite]), default=0)
        x_axis = style.counting_axis(x_title, last_x)
        value_axis = style.axis(metric, showticklabels=bool(curve.points))
        subplots.append(Subplot([line, non_finite_marks([curve])], x_axis, value_axis))
    curves = [each.curve for each in named_curves]
    figure = style.grid_figure(subplots, min_height=280)
    figure["layout"]["showlegend"] = any(curve.non_finite for curve in curves)
    note_thinning(figure, curves)
    return figure
