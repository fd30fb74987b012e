"""The figures of how each trial, and the whole run, improves."""

from __future__ import annotations

from budwood.results.plots import style
from budwood.results.plots.context import PlotContext, Tier
from budwood.results.plots.curve import Curve, non_finite_marks, note_thinning
from budwood.results.plots.style import Figure, Point, Subplot
from budwood.results.trial import Trial

_MAX_CURVES = 300
_MAX_DOTS = 1000
_MAX_POINTS_IN_ALL = 30_000
_MAX_POINTS_PER_CURVE = 2000
_MAX_POINTS_PER_SUBPLOT = 500
_CURVE_HOVER = {
    "hoverinfo": None,
    "hovertemplate": "trial %{customdata}<br>step %{x}<br>%{y:.5g}<extra></extra>",
}


def curves(context: PlotContext) -> Figure:
    """Draw the learning curves of all trials, each with a dot at its end."""
    sample = context.sample(context.trials, _MAX_CURVES)
    count = len(sample.trials)
    max_points = min(_MAX_POINTS_IN_ALL // max(count, 1), _MAX_POINTS_PER_CURVE)
    curve_of = {
        trial: Curve(trial, context.all_trials, context.metric, max_points)
        for trial in sample.trials
    }
    traces = []
    for tier, trials in context.by_tier(sample.trials).items():
        is_bold = tier is Tier.BEST or count == 1
        trace = style.lines(
            [curve_of[trial].points for trial in trials],
            tier.title,
            tier.colour,
            width=3 if is_bold else 1.3,
            opacity=1 if is_bold else 0.7,
            **_CURVE_HOVER,
        )
        traces.append(trace)
    ends = {trial: curve.points[-1] for trial, curve in curve_of.items() if curve.points}
    traces += context.dots(ends, size=4)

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


def best(context: PlotContext) -> Figure:
    """Draw each trial's score in order of creation, with a line for the best score so far."""
    improvements: list[Trial] = []
    for trial in sorted(context.ranked, key=lambda trial: trial.id):
        if not improvements or context.loss(trial) < context.loss(improvements[-1]):
            improvements.append(trial)
    sample = context.sample(context.scored, _MAX_DOTS)
    points = {
        trial: Point(trial.id, context.value(trial), trial.id)
        for trial in sample.trials + improvements
    }

    staircase = [Point(trial.id, context.mean(trial), trial.id) for trial in improvements]
    if staircase:
        staircase.append(staircase[-1]._replace(x=context.trials[-1].id))
    traces = [
        style.lines([staircase], "best so far", style.ORANGE, 2, shape="hv", showlegend=False),
        *context.dots(points, size=4 if sample.note else 7),
    ]
    score_range = style.range_without_outliers(map(context.value, sample.trials))
    return style.figure(
        traces,
        380,
        sample.note,
        xaxis=style.counting_axis("trial", len(context.all_trials)),
        yaxis=style.axis(context.metric, **score_range),
    )


def history(trial: Trial, all_trials: list[Trial], metrics: list[str]) -> Figure:
    """Draw the learning curves of one trial, with a subplot for each metric."""
    curve_of = {
        metric: Curve(trial, all_trials, metric, _MAX_POINTS_PER_SUBPLOT) for metric in metrics
    }
    subplots = []
    for metric, curve in curve_of.items():
        mode = "lines+markers" if len(curve.points) < 40 else "lines"
        line = style.lines(
            [curve.points], "history", style.GREEN, 2, mode=mode, showlegend=False, **_CURVE_HOVER
        )
        step_axis = style.counting_axis("step", trial._record.step)
        value_axis = style.axis(metric, showticklabels=bool(curve.points))
        subplots.append(Subplot([line, non_finite_marks([curve])], step_axis, value_axis))
    figure = style.grid_figure(subplots, min_height=280)
    figure["layout"]["showlegend"] = any(curve.non_finite for curve in curve_of.values())
    note_thinning(figure, list(curve_of.values()))
    return figure
