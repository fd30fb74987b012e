"""The figures of a single training job: its throughput, and the number of its workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from budwood.results.plots import style
from budwood.results.plots.clock import TimeUnit, steps_over_time, unit_for
from budwood.results.plots.context import PlotContext
from budwood.results.plots.intervals import Activity, Interval, IntervalEnd
from budwood.results.plots.job_events import EventKind, events_of
from budwood.results.plots.style import Axis, Figure, Point, Subplot, Trace, label_text

SAMPLE_RATE = "samples_per_second"
"""The metric that a parameter server reports. The record has no other count of samples."""
_MAX_WINDOWS = 200
_MAX_POINTS = 2000
_HEIGHT = 320
_MARK_OF_EVENT = {
    EventKind.FAULT: (style.RED, "x"),
    EventKind.RESTART: (style.YELLOW, "triangle-right"),
    EventKind.JOINED: (style.VIOLET, "triangle-up"),
    EventKind.LEFT: (style.VIOLET, "triangle-down"),
}


class Window(NamedTuple):
    """A stretch of time, and the number of steps that a job has finished in it."""

    start: float
    end: float
    steps: int

    @property
    def rate(self) -> float:
        return self.steps / (self.end - self.start)


def throughput(context: PlotContext) -> Figure:
    """Draw the steps a second against time and, if the job reports them, the samples a second."""
    activity = context.activity
    unit = unit_for(activity.seconds)
    windows = _windows(context)
    trial_id = context.all_trials[-1].id
    path = [Point(window.start / unit.seconds, window.rate, trial_id) for window in windows]
    if windows:
        path.append(path[-1]._replace(x=windows[-1].end / unit.seconds))
    traces = [
        _area(path, "steps a second", style.GREEN),
        *_event_marks(context, unit, [EventKind.FAULT, EventKind.RESTART], lambda seconds: 0),
    ]
    time_axis = _time_axis(activity, unit)
    subplots = [Subplot(traces, time_axis, style.axis("steps a second", rangemode="tozero"))]

    sample_rates = [
        Point(activity.clock.seconds_at(entry["timestamp"]) / unit.seconds, rate, trial.id)
        for trial in context.trials
        for entry in trial.history
        if style.is_finite(rate := entry.get(SAMPLE_RATE))
    ]
    notes = ["the time includes starts, saves and faults, and a step that was redone counts once"]
    if sample_rates:
        shown = style.sample_evenly(sample_rates, _MAX_POINTS)
        line = style.lines([shown], "samples a second", style.BLUE, 2, **_hover("samples a second"))
        rate_axis = style.axis("samples a second", rangemode="tozero")
        subplots.append(Subplot([line | {"mode": "lines+markers"}], dict(time_axis), rate_axis))
        if len(shown) < len(sample_rates):
            notes.append(f"the samples are those of {len(shown):,} of {len(sample_rates):,} steps")
    figure = style.grid_figure(subplots, min_height=_HEIGHT, showlegend=True)
    figure["layout"]["legend"]["traceorder"] = "normal"
    style.add_note(figure, *notes, activity.clock.note)
    return figure


def _windows(context: PlotContext) -> list[Window]:
    """Divide the job's time at the ends of its steps. Short steps share a window."""
    clock = context.activity.clock
    progress = steps_over_time(context.trials, clock)
    shortest = progress[-1].seconds / _MAX_WINDOWS if progress else 0
    windows: list[Window] = []
    start = 0.0
    steps_at_start = 0
    for seconds, steps in progress:
        if seconds > start and seconds - start >= shortest:
            windows.append(Window(start, seconds, steps - steps_at_start))
            start = seconds
            steps_at_start = steps
    if windows:
        # The steps after the last whole window join it, as a rate over an instant means little.
        last = windows.pop()
        seconds, steps = progress[-1]
        windows.append(Window(last.start, seconds, last.steps + steps - steps_at_start))
    return windows


def workers(context: PlotContext) -> Figure:
    """Draw the number of workers against time, and that of the servers if there are any."""
    activity = context.activity
    unit = unit_for(activity.seconds)
    selected = [interval for interval in activity.intervals if interval.trial in context.trials]
    worker_counts = _counts([each for each in selected if not each.process.is_server])
    server_counts = _counts([each for each in selected if each.process.is_server])

    def path(counts: dict[float, int]) -> list[Point]:
        return [Point(seconds / unit.seconds, count, None) for seconds, count in counts.items()]

    def workers_at(moment: float) -> int:
        earlier = [count for seconds, count in worker_counts.items() if seconds <= moment]
        return earlier[-1] if earlier else 0

    servers = style.lines([path(server_counts)], "servers", style.SLATE, 2, shape="hv")
    servers["line"]["dash"] = "dash"
    traces = [
        _area(path(worker_counts), "workers", style.BLUE),
        servers,
        *_event_marks(context, unit, list(_MARK_OF_EVENT), workers_at),
    ]
    most = max([*worker_counts.values(), *server_counts.values()], default=1)
    count_axis = style.counting_axis("workers", most) | {"range": [-0.08 * most, 1.15 * most]}
    time_axis = _time_axis(activity, unit)
    figure = style.figure(traces, _HEIGHT, xaxis=time_axis, yaxis=count_axis, showlegend=True)
    figure["layout"]["legend"]["traceorder"] = "normal"
    style.add_note(figure, activity.clock.note)
    return figure


def _counts(intervals: list[Interval]) -> dict[float, int]:
    """Return the number of processes after each change, by the time of the change."""
    changes: Counter[float] = Counter()
    for interval in intervals:
        changes[interval.start] += 1
        changes[interval.end] -= 0 if interval.ending is IntervalEnd.RUNNING else 1
    times = sorted(changes)
    return dict(zip(times, accumulate(changes[time] for time in times), strict=True))


def _time_axis(activity: Activity, unit: TimeUnit) -> Axis:
    end = activity.seconds / unit.seconds or 1
    return style.axis(unit.title, range=[-0.02 * end, 1.02 * end])


def _area(path: list[Point], name: str, colour: str) -> Trace:
    fill = {"fill": "tozeroy", "fillcolor": style.faded(colour)}
    return style.lines([path], name, colour, 2, shape="hv", **_hover(name), **fill)


def _hover(unit: str) -> dict[str, str | None]:
    return {"hoverinfo": None, "hovertemplate": f"%{{y:.4g}} {unit}<extra></extra>"}


def _event_marks(
    context: PlotContext,
    unit: TimeUnit,
    kinds: list[EventKind],
    height_at: Callable[[float], float],
) -> list[Trace]:
    selected_ids = {trial.id for trial in context.trials}
    events = [event for event in events_of(context.activity) if event.trial in selected_ids]
    traces = []
    for kind in kinds:
        colour, symbol = _MARK_OF_EVENT[kind]
        of_kind = [event for event in events if event.kind is kind]
        points = [
            Point(event.seconds / unit.seconds, height_at(event.seconds), event.trial)
            for event in of_kind
        ]
        labels = [label_text(event.text, 100) for event in of_kind]
        trace = style.dots(points, labels, kind.value, colour, symbol=symbol, size=12)
        traces.append(trace | {"cliponaxis": False})
    return traces
