"""How the best score of a run has improved as the run spent its trials, its steps and its time."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from budwood.results.plots import style
from budwood.results.plots.clock import steps_over_time
from budwood.results.plots.context import PlotContext
from budwood.results.plots.style import Point
from budwood.results.trial import Trial


class Staircases(NamedTuple):
    """The best score so far against each kind of cost. Each line goes on to the run's end."""

    by_trials: list[Point]
    by_steps: list[Point]
    by_seconds: list[Point]


class _Result(NamedTuple):
    """A score, and the cost at which the run had that score."""

    cost: float
    order: float
    """A result takes the lead if this is lower than that of every earlier result."""
    score: float
    trial: int


def staircases(context: PlotContext) -> Staircases:
    """Return the lines of the best score. Only the scores of trials that can win count."""
    progress = steps_over_time(context.all_trials, context.activity.clock)
    times = [each.seconds for each in progress]

    def steps_at(seconds: float) -> int:
        count = bisect_right(times, seconds)
        return progress[count - 1].steps if count else 0

    by_trials, by_seconds = _final_scores(context)
    if counts_every_report(context):
        by_seconds = _reported_scores(context)
    by_seconds = _improvements(by_seconds)
    by_steps = [result._replace(cost=steps_at(result.cost)) for result in by_seconds]
    return Staircases(
        _line(_improvements(by_trials), len(context.all_trials)),
        _line(by_steps, progress[-1].steps if progress else 0),
        _line(by_seconds, context.activity.seconds),
    )


def _final_scores(context: PlotContext) -> tuple[list[_Result], list[_Result]]:
    """Return the score of each configuration, at the number of trials and at the time that it took.

    A mean is known only once its last repeat is. The order is that of the run's own ranking, in
    which a lucky mean of few repeats may not lead.
    """
    repeats_by_first_id: defaultdict[int, list[Trial]] = defaultdict(list)
    for trial in context.ranked:
        repeats_by_first_id[trial._record.first_repeat].append(trial)
    by_trials = []
    by_seconds = []
    for rank, repeats in enumerate(repeats_by_first_id.values()):
        leader = repeats[0]
        result = _Result(0, rank, context.mean(leader), leader.id)
        by_trials.append(result._replace(cost=max(trial.id for trial in repeats) + 1))
        timestamp = max(map(_time_of_score, repeats))
        by_seconds.append(result._replace(cost=context.activity.clock.seconds_at(timestamp)))
    return by_trials, by_seconds


def _time_of_score(trial: Trial) -> float:
    rows = trial._history_rows()
    return max((row.timestamp for row in rows if row.step <= trial.step), default=0)


def counts_every_report(context: PlotContext) -> bool:
    """Return True if a run that had been ended at any moment would have had its best report."""
    goal = context.goal
    has_repeats = context.selection.run._final.noise is not None
    return goal.score == "best" and goal.is_plain and not has_repeats


def _reported_scores(context: PlotContext) -> list[_Result]:
    assert context.objective is not None
    clock = context.activity.clock
    results = []
    for trial in context.ranked:
        reported = [(_time_of_score(trial), trial.score)]
        if not trial._record.returned:  # A returned score overrides those of the steps.
            _, reports = trial._decoded_reports()
            for row, metrics in zip(trial._history_rows(), reports, strict=True):
                if row.step < trial.step:
                    reported.append((row.timestamp, metrics.get(context.metric)))
        for timestamp, score in reported:
            if score is not None and style.is_finite(score):
                loss = context.objective.loss(score)
                results.append(_Result(clock.seconds_at(timestamp), loss, score, trial.id))
    return results


def _improvements(results: list[_Result]) -> list[_Result]:
    improvements: list[_Result] = []
    for result in sorted(results):
        if not improvements or result.order < improvements[-1].order:
            improvements.append(result)
    return improvements


def _line(improvements: list[_Result], whole_cost: float) -> list[Point]:
    points = [Point(result.cost, result.score, result.trial) for result in improvements]
    if points and whole_cost > points[-1].x:
        points.append(points[-1]._replace(x=whole_cost))
    return points
