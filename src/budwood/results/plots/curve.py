"""The points of one learning curve, and the marks for its values that cannot be drawn."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

from budwood.results.plots import style
from budwood.results.plots.style import Figure, Point, Trace
from budwood.results.trial import Trial

_MAX_MARKS_PER_CURVE = 10


def points_of(
    entries: Iterable[dict[str, Any]], metric: str, trial_id: int, x_field: str = "step"
) -> list[Point]:
    """Return a point for each entry in which the metric is a number, finite or not."""
    return [
        Point(entry[x_field], entry[metric], trial_id)
        for entry in entries
        if type(entry.get(metric)) in (int, float)
    ]


class Curve:
    """The values of one metric, as many of them as a figure has room for."""

    def __init__(self, reported: list[Point], max_points: int) -> None:
        finite = [point for point in reported if style.is_finite(point.y)]
        non_finite = [point for point in reported if not style.is_finite(point.y)]
        self.points = _thinned(finite, max_points)
        self.non_finite = style.sample_evenly(non_finite, _MAX_MARKS_PER_CURVE)
        """The points whose value is NaN or infinite, or the first, the last and some between."""
        self.is_thinned = len(self.points) < len(finite)
        self.has_unmarked_values = len(self.non_finite) < len(non_finite)

    @classmethod
    def of_trial(cls, trial: Trial, all_trials: list[Trial], metric: str, max_points: int) -> Curve:
        """Return a trial's curve. If the trial continues its parent, so does the curve."""
        entries = trial.history
        first_step = trial._record.first_step
        if trial.parent is not None and first_step > 0:
            entries = [all_trials[trial.parent]._entry_at(first_step), *entries]
        return cls(points_of(entries, metric, trial.id), max_points)

    @classmethod
    def of_job(cls, trials: list[Trial], metric: str, max_points: int) -> Curve:
        """Return a job's curve. A job that follows a schedule is a chain of trials."""
        points = [point for trial in trials for point in points_of(trial.history, metric, trial.id)]
        return cls(points, max_points)

    def height_near(self, step: int) -> float | None:
        """Return the last finite value before a step, or else the first, or None if none is."""
        if not self.points:
            return None
        index = bisect_left(self.points, step, key=lambda point: point.x)
        height: float = self.points[max(index - 1, 0)].y
        return height


def _thinned(points: list[Point], max_points: int) -> list[Point]:
    """Keep both ends, and the lowest and highest point of each stretch, so no spike is lost."""
    if len(points) <= max_points:
        return points
    stretch_count = max_points // 2 - 1
    kept = {points[0], points[-1]}
    for number in range(stretch_count):
        start = number * len(points) // stretch_count
        end = (number + 1) * len(points) // stretch_count
        kept.add(min(points[start:end], key=lambda point: point.y))
        kept.add(max(points[start:end], key=lambda point: point.y))
    return sorted(kept)


def non_finite_marks(curves: Sequence[Curve], y_range: list[float] | None = None) -> Trace:
    """Return a cross for each NaN or infinity, at the height where its curve left off.

    The crosses of a curve with no finite value are at the top. All crosses stay within `y_range`.
    """
    top = max((point.y for curve in curves for point in curve.points), default=1)
    points = []
    labels = []
    for curve in curves:
        for step, value, trial_id in curve.non_finite:
            height = curve.height_near(step)
            if height is None:
                height = top
            if y_range is not None:
                height = min(max(height, y_range[0]), y_range[1])
            points.append(Point(step, height, trial_id))
            labels.append(f"trial {trial_id}<br>step {step}<br>{json.dumps(value)}")
    marks = style.dots(points, labels, "NaN or infinite", style.RED, symbol="x", size=8)
    return marks | {"cliponaxis": False}


def note_thinning(figure: Figure, curves: Sequence[Curve]) -> None:
    """Say under the figure if it lacks any points of these curves."""
    if any(curve.is_thinned for curve in curves):
        style.add_note(figure, "long curves are thinned to their highest and lowest points")
    if any(curve.has_unmarked_values for curve in curves):
        note = f"at most {_MAX_MARKS_PER_CURVE} of a curve's NaN or infinite values are marked"
        style.add_note(figure, note)
