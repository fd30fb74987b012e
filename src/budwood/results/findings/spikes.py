"""Noticing that a trial has won under `score="best"` by a spike in its curve."""

from __future__ import annotations

import math
from itertools import pairwise
from statistics import fmean, linear_regression, median, stdev
from typing import NamedTuple

from budwood.results.contents import RunContents
from budwood.results.findings.leaders import has_population, leading_trials
from budwood.results.trial import Trial
from budwood.surrogates.early_steps import rank_correlation

_STANDARD_ERRORS = 2
"""A slope, or a gap between two learning curves, is real if it has so many standard errors."""
_STANDARD_ERRORS_OF_MEASUREMENTS = 1
"""If the steps are separate measurements, the best step means little, so this gap is enough."""
_MOST_STEPS = 25
_LEAST_STEPS = 8
"""The limits on how many steps around a trial's best step show the level of its curve there."""
_MOST_DEVIATIONS = 4
"""A step counts as at most so many median deviations worse than the median step."""
_LEAST_TURNS = 0.35
"""A curve jitters if it changes direction at this share of its steps. Pure noise has two thirds."""
_CLEAR_TREND = 2.5
"""One curve with a trend of so many standard errors shows that the run's trials learn."""
_USUAL_TREND = 1
"""Separate measurements have a trend of about so many standard errors by chance."""
_SCATTER_OF_TRENDS = 1.3
"""The trend that one curve has by chance seldom exceeds the usual trend by more than this."""
_LEAST_LUCK = 0.1
"""A spike is ignored if it is below this share of the winner's lead over the median trial."""
_HUGE = 1e100
"""Larger values are left out, as their squares may overflow."""


class _Level(NamedTuple):
    """Where a curve lies around its best step."""

    loss: float
    """The value of a line through the nearby steps, at the best step."""
    mean_loss: float
    """The mean of the nearby steps."""
    standard_error: float
    jitters: bool


def spike(run: RunContents) -> str | None:
    """Say so if the winner's best step is a spike, and another leader's curve is clearly better."""
    goal = run._goal
    leaders = leading_trials(run)
    if goal.score != "best" or goal.has_front or len(leaders) < 2 or leaders[0].repeats > 1:
        return None
    winner, *rivals = leaders
    has_trend = _have_a_trend(leaders)
    level = _level_of(winner, may_slope=has_trend)
    if level is None or not level.jitters:
        return None
    best_loss = run._final.leaders[0].loss
    usual_gap = median(each.loss for each in run._final.leaders) - best_loss
    if level.loss - best_loss < _LEAST_LUCK * usual_gap:
        return None

    objective = goal.objectives[0]
    advice = 'Give score="mean" if the steps are separate measurements, or else score="last".'
    if has_population(run):
        advice = 'To judge the members by where they end, give score="last".'
    margin = _STANDARD_ERRORS if has_trend else _STANDARD_ERRORS_OF_MEASUREMENTS
    for rival in rivals:
        rivals_level = _level_of(rival, may_slope=has_trend)
        if rivals_level is None:
            continue
        # If the rival still improves, its line ends at a loss that it may never have reached. So
        # the rival gets the worse of that loss and its mean.
        rivals_loss = max(rivals_level.loss, rivals_level.mean_loss)
        standard_error = math.hypot(level.standard_error, rivals_level.standard_error)
        if level.loss - rivals_loss > margin * standard_error:
            return (
                f"The winner's best step may be luck: around it, {objective.metric} jitters about "
                f"{objective.loss(level.loss):.4g}, where trial {rival.id} has "
                f"{objective.loss(rivals_loss):.4g}. {advice}"
            )
    return None


def spike_among_measurements(run: RunContents) -> str | None:
    """Return `spike` only if the leaders' steps look like separate measurements.

    On a learning curve, however noisy, the best step is what `score="best"` asks for.
    """
    winner = run._best
    if winner is None or winner._record.step < _LEAST_STEPS or has_population(run):
        return None
    finding = spike(run)
    if finding is None or _have_a_trend(leading_trials(run)):
        return None
    return finding


def _have_a_trend(trials: list[Trial]) -> bool:
    """Return False if the trials' steps look like separate measurements."""
    curves = [trial._measurements for trial in trials]
    trends = [_trend_of(curve) for curve in curves if len(curve) >= _LEAST_STEPS]
    if not trends or max(trends) > _CLEAR_TREND:
        return True
    # Several weak trends together show as much as one clear trend.
    return fmean(trends) > _USUAL_TREND + _SCATTER_OF_TRENDS / math.sqrt(len(trends))


def _trend_of(measurements: list[float]) -> float:
    """Return how far the values follow their step or the value before, in standard errors."""
    values = [value for value in measurements if abs(value) < _HUGE]
    if len(values) < _LEAST_STEPS or len(set(values)) < 2:
        return 0
    with_step = rank_correlation(range(len(values)), values)
    with_previous = rank_correlation(values[:-1], values[1:])
    return max(abs(with_step), with_previous) * math.sqrt(len(values) - 1)


def _level_of(trial: Trial, may_slope: bool) -> _Level | None:
    """Return None if the trial has returned its score, or has too few steps near its best step."""
    if trial._record.returned:
        return None
    objective = trial._goal.objectives[0]
    values = ((step, metrics.get(objective.metric)) for step, metrics in trial._reported_metrics())
    # The first quarter of the way to the best step is steep, and says nothing of the level there.
    points = [
        (step - trial.step, objective.loss(value))
        for step, value in values
        if 4 * step > trial.step and isinstance(value, int | float) and abs(value) < _HUGE
    ]
    nearest = sorted(sorted(points, key=lambda point: abs(point[0]))[:_MOST_STEPS])
    if len(nearest) < _LEAST_STEPS:
        return None

    offsets = [offset for offset, _ in nearest]
    losses = [loss for _, loss in nearest]
    # A few far worse steps, as at the end of a warm-up, must not lift the whole level.
    middle = median(losses)
    ceiling = middle + _MOST_DEVIATIONS * median(abs(loss - middle) for loss in losses)
    losses = [min(loss, ceiling) for loss in losses]
    changes = [after - before for before, after in pairwise(losses)]
    turns = sum(before * after < 0 for before, after in pairwise(changes))
    jitters = turns >= _LEAST_TURNS * (len(changes) - 1)
    mean_loss = fmean(losses)
    if may_slope and (sloping := _sloping_line_at_zero(offsets, losses)):
        loss, standard_error = sloping
        return _Level(loss, mean_loss, standard_error, jitters)
    return _Level(mean_loss, mean_loss, stdev(losses) / math.sqrt(len(losses)), jitters)


def _sloping_line_at_zero(offsets: list[int], losses: list[float]) -> tuple[float, float] | None:
    """Return a fitted line's value at offset 0 and its standard error, if it clearly slopes."""
    count = len(losses)
    line = linear_regression(offsets, losses)
    pairs = zip(offsets, losses, strict=True)
    squares = sum((loss - line.intercept - line.slope * offset) ** 2 for offset, loss in pairs)
    variance = squares / (count - 2)
    centre = fmean(offsets)
    slope_variance = variance / sum((offset - centre) ** 2 for offset in offsets)
    if abs(line.slope) <= _STANDARD_ERRORS * math.sqrt(slope_variance):
        return None
    return line.intercept, math.sqrt(variance / count + centre**2 * slope_variance)
