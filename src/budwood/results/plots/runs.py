"""The figure that compares several runs."""

from __future__ import annotations

from itertools import cycle

from budwood.results import comparison
from budwood.results.contents import RunContents
from budwood.results.plots import style
from budwood.results.plots.clock import unit_for
from budwood.results.plots.context import PlotContext
from budwood.results.plots.curve import Curve, non_finite_marks, note_thinning
from budwood.results.plots.leaders import counts_every_report, staircases
from budwood.results.plots.style import Figure, Point, Subplot, Trace, label_text
from budwood.results.selection import Selection

_MAX_POINTS_PER_CURVE = 1000
_HEIGHT = 400


def metrics_for(runs: dict[str, RunContents]) -> list[str]:
    """Return the metrics by which the runs can be compared, with the default first."""
    names = [objective.metric for run in runs.values() for objective in run._goal.objectives]
    if comparison.are_all_jobs(runs):
        names += [name for run in runs.values() for name in Selection(run).numeric_metrics]
        names.append("step_seconds")
    return list(dict.fromkeys(names))


def compare(runs: dict[str, RunContents], metric: str | None) -> Figure:
    """Draw the learning curves of jobs, or else the best score so far of each run."""
    offered = metrics_for(runs)
    if not offered:
        raise ValueError("none of the runs has an objective, so they have no scores to compare")
    if metric is not None and metric not in offered:
        raise ValueError(f"the view 'runs' takes one of {offered}, not {metric!r}")
    metric = metric or offered[0]
    contexts = {name: PlotContext(Selection(run), metric) for name, run in runs.items()}
    draw = _curves_of_jobs if comparison.are_all_jobs(runs) else _best_scores
    figure = draw(contexts, metric)
    figure["layout"]["showlegend"] = True
    figure["layout"]["legend"]["traceorder"] = "normal"
    style.add_note(figure, *{context.activity.clock.note for context in contexts.values()})
    return figure


def _line(path: list[Point], name: str, colour: str, x_title: str, shape: str) -> Trace:
    hover = f"%{{fullData.name}}<br>trial %{{customdata}}<br>{x_title}: %{{x:.6~g}}<br>%{{y:.5g}}"
    return style.lines(
        [path],
        label_text(name, keep_end=True),
        colour,
        2,
        shape=shape,
        mode="lines" if len(path) > 1 else "lines+markers",
        hoverinfo=None,
        hovertemplate=f"{hover}<extra></extra>",
    )


def _best_scores(contexts: dict[str, PlotContext], metric: str) -> Figure:
    unit = unit_for(max(context.activity.seconds for context in contexts.values()))
    directions = {each.objective.direction for each in contexts.values() if each.objective}
    traces: dict[str, list[Trace]] = {"trials": [], "steps": [], unit.title: []}
    scores = []
    notes = []
    for (name, context), colour in zip(contexts.items(), cycle(style.SERIES_COLOURS)):
        if context.objective is None:
            notes.append(f"the run {name} is not drawn, as {metric} is not an objective there")
            continue
        by_trials, by_steps, by_seconds = staircases(context)
        if not by_trials:
            notes.append(f"the run {name} has no score that can win")
        by_time = [point._replace(x=point.x / unit.seconds) for point in by_seconds]
        label = f"{name} ({context.objective.direction})" if len(directions) > 1 else name
        for x_title, path in zip(traces, (by_trials, by_steps, by_time), strict=True):
            traces[x_title].append(_line(path, label, colour, x_title, "hv"))
        scores += [point.y for point in by_trials]

    drawn = {name: context for name, context in contexts.items() if context.objective}
    late_names = [name for name, context in drawn.items() if not counts_every_report(context)]
    if 0 < len(late_names) < len(drawn):
        notes.append(f"only the trials' final scores count in {', '.join(late_names)}")

    score_range = style.range_without_outliers(scores)
    subplots = []
    for x_title, lines in traces.items():
        x_axis = style.axis(x_title)
        if x_title != unit.title:
            highest = max((x or 0 for line in lines for x in line["x"]), default=0)
            x_axis = style.counting_axis(x_title, highest)
        y_axis = style.axis(f"best {metric} so far", **score_range)
        subplots.append(Subplot(lines, x_axis | {"rangemode": "tozero"}, y_axis))
    figure = style.grid_figure(subplots, min_height=_HEIGHT)
    style.add_note(figure, *notes)
    return figure


def _curves_of_jobs(contexts: dict[str, PlotContext], metric: str) -> Figure:
    unit = unit_for(max(context.activity.seconds for context in contexts.values()))
    by_step = []
    by_time = []
    curves = []
    notes = []
    for (name, context), colour in zip(contexts.items(), cycle(style.SERIES_COLOURS)):
        curve = Curve.of_job(context.all_trials, metric, _MAX_POINTS_PER_CURVE)
        curves.append(curve)
        if not (curve.points or curve.non_finite):
            notes.append(f"the run {name} has reported no {metric}")
        time_of_step = {
            row.step: context.activity.clock.seconds_at(row.timestamp) / unit.seconds
            for trial in context.all_trials
            for row in trial._history_rows()
        }
        timed_points = [point._replace(x=time_of_step[point.x]) for point in curve.points]
        crosses = non_finite_marks([curve])
        crosses["name"] = f"{label_text(name)}: {crosses['name']}"
        crosses["legendgroup"] = crosses["name"]
        timed_crosses = crosses | {"x": [time_of_step[step] for step in crosses["x"]]}
        by_step += [_line(curve.points, name, colour, "step", "linear"), crosses]
        by_time += [_line(timed_points, name, colour, unit.title, "linear"), timed_crosses]

    last_step = max((x or 0 for trace in by_step for x in trace["x"]), default=0)
    subplots = [
        Subplot(by_step, style.counting_axis("step", last_step), style.axis(metric)),
        Subplot(by_time, style.axis(unit.title), style.axis(metric)),
    ]
    figure = style.grid_figure(subplots, min_height=_HEIGHT)
    note_thinning(figure, curves)
    style.add_note(figure, *notes)
    return figure
