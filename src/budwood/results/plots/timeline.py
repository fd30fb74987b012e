"""The figure of what each process did, and when."""

from __future__ import annotations

from typing import Any

from budwood.results.plots import style
from budwood.results.plots.clock import unit_for
from budwood.results.plots.context import PlotContext
from budwood.results.plots.intervals import Interval, IntervalEnd, Lane
from budwood.results.plots.style import Axis, Figure, Point, Trace

_MAX_INTERVALS = 1500
_MAX_LANE_LABELS = 32
_COLOURS = style.STATUS_COLOURS | {IntervalEnd.KILLED: style.RED, IntervalEnd.LEFT: style.VIOLET}
_END_SYMBOLS = {IntervalEnd.KILLED: "x", IntervalEnd.FAILED: "x", IntervalEnd.LEFT: "triangle-down"}

# A place along an interval is given as a share of the interval's length.
_START = 0
_MIDDLE = 0.5
_END = 1


def timeline(context: PlotContext) -> Figure:
    """Draw a bar for each process of each attempt, in a lane for each worker and server."""
    all_intervals = context.activity.intervals
    selected_trials = set(context.trials)
    selected = [interval for interval in all_intervals if interval.trial in selected_trials]
    shown = selected[-_MAX_INTERVALS:]
    note = ""
    if len(shown) < len(selected):
        note = f"the last {len(shown):,} of {len(selected):,} attempts"
    # The lanes are those of the whole run, so that no filter moves a bar.
    lanes = sorted({interval.lane for interval in all_intervals})
    chart = _TimelineChart(context, shown, lanes)
    figure = style.figure(
        chart.bars() + chart.event_marks(),
        chart.height,
        note,
        xaxis=chart.time_axis(),
        yaxis=chart.lane_axis(),
        showlegend=True,
    )
    style.add_note(figure, context.activity.clock.note)
    return figure


class _TimelineChart:
    """Lays out intervals, and makes their traces and axes."""

    def __init__(self, context: PlotContext, intervals: list[Interval], lanes: list[Lane]) -> None:
        self._context = context
        self._intervals = intervals
        self._lanes = lanes
        self._row_by_lane = {lane: row for row, lane in enumerate(lanes)}
        self._start = intervals[0].start if intervals else 0
        self._end = max((interval.end for interval in intervals), default=1)
        self._unit = unit_for(self._end)
        self.height = min(130 + 44 * len(lanes), 760)
        lane_pixels = (self.height - 100) / max(len(lanes), 1)
        self._bar_pixels = max(min(lane_pixels * 0.6, 24), 1)

    def bars(self) -> list[Trace]:
        traces = []
        for ending, colour in _COLOURS.items():
            name = str(ending)
            intervals = [interval for interval in self._intervals if interval.ending == ending]
            paths = [self._bar_path(interval) for interval in intervals]
            opacity = 0.55 if ending in _END_SYMBOLS else 0.9
            traces.append(style.lines(paths, name, colour, self._bar_pixels, opacity=opacity))
            # Plotly shows labels only at points, so each bar has an invisible dot in its middle.
            traces.append(
                self._dots(intervals, _MIDDLE, name, colour, opacity=0, size=self._bar_pixels)
            )
        return traces

    def _bar_path(self, interval: Interval) -> list[Point]:
        """Return the ends of a bar. A bar stops a little early, so that a gap parts neighbours."""
        gap_seconds = (self._end - self._start) / 1200
        seconds = (interval.end - interval.start) or 1
        share = max(1 - gap_seconds / seconds, 0.6)
        return [self._point(interval, _START), self._point(interval, share)]

    def event_marks(self) -> list[Trace]:
        """Return the symbols for processes that were killed, failed, left or joined."""
        looks = {"size": 13, "line": {"width": 1, "color": "white"}}
        traces = []
        for ending, symbol in _END_SYMBOLS.items():
            ended = [interval for interval in self._intervals if interval.ending is ending]
            colour = _COLOURS[ending]
            traces.append(self._dots(ended, _END, ending.value, colour, symbol=symbol, **looks))
        joined = [interval for interval in self._intervals if interval.process.joined]
        traces.append(
            self._dots(joined, _START, "joined", style.VIOLET, symbol="triangle-up", **looks)
        )
        return traces

    def time_axis(self) -> Axis:
        seconds = self._unit.seconds
        margin = (self._end - self._start) / seconds / 100
        limits = [self._start / seconds - margin, self._end / seconds + margin]
        return style.axis(self._unit.title, range=limits)

    def lane_axis(self) -> Axis:
        has_several_hosts = len({lane.host for lane in self._lanes}) > 1
        rows = list(style.sample_evenly(range(len(self._lanes)), _MAX_LANE_LABELS))
        labels = []
        for row in rows:
            lane = self._lanes[row]
            host = f"{lane.host} " if has_several_hosts else ""
            labels.append(style.label_text(f"{host}{lane.role} {lane.number}"))
        return style.axis(
            range=[len(self._lanes) - 0.5, -0.5],
            showgrid=False,
            tickvals=rows,
            ticktext=labels,
        )

    def _point(self, interval: Interval, share: float) -> Point:
        time = interval.start + share * (interval.end - interval.start)
        return Point(time / self._unit.seconds, self._row_by_lane[interval.lane], interval.trial.id)

    def _dots(
        self, intervals: list[Interval], share: float, name: str, colour: str, **marker: Any
    ) -> Trace:
        points = [self._point(interval, share) for interval in intervals]
        labels = [self._label(interval) for interval in intervals]
        return style.dots(points, labels, name, colour, **marker)

    def _label(self, interval: Interval) -> str:
        attempt = f"attempt {interval.attempt.number}, from step {interval.attempt.from_step}"
        result = f"{interval.ending}, {interval.end - interval.start:.3g} s"
        return f"{self._context.label(interval.trial)}<br><i>{attempt}: {result}</i>"
