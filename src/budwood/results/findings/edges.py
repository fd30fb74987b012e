"""Noticing that the best value of a parameter lies at the edge of its range."""

from __future__ import annotations

import math
from statistics import median
from typing import Literal

from budwood.results.contents import RunContents
from budwood.results.table import parameters_of
from budwood.results.trial import Trial
from budwood.space.limits import Limits, limits_of
from budwood.space.suggested import rebuild

_EDGE = 0.03
"""A value is at an edge if it lies within this share of its range."""
_LEADERS = 3
"""The number of the best configurations whose values are looked at."""
_NEAR_THE_EDGE = 0.25
"""Most of the leading configurations must lie within this share of the range, too."""
_LEAST_TRIALS = 10
"""With fewer trials, a parameter is named only if it is the only one that varies."""
_LEAST_IMPORTANCE = 0.25
"""A parameter matters if its importance is at least this share of the average parameter's."""

End = Literal["lowest", "highest"]


def best_at_an_edge(run: RunContents) -> str | None:
    """Say so if the winner has a parameter at an end of its range, and that parameter matters."""
    leaders = [run.trials[each.best] for each in run._final.leaders]
    if len(leaders) < _LEADERS or run._goal.has_front or leaders[0].parent is not None:
        return None
    all_limits = run._record.limits | _limits_of_suggested(leaders[0])
    ends = {name: _end_reached(name, limits, leaders) for name, limits in all_limits.items()}
    names = [name for name, end in ends.items() if end is not None]
    if names:
        names = _those_that_matter(names, run)
    if not names:
        return None
    values = dict(parameters_of(leaders[0].config))
    places = []
    for name in names:
        bound = all_limits[name].low if ends[name] == "lowest" else all_limits[name].high
        places.append(f"{name}={values[name]:.4g} (the {ends[name]} is {bound:g})")
    return (
        f"The best configuration lies at the edge of the space: {', '.join(places)}. "
        "A wider range may hold a better one."
    )


def _limits_of_suggested(trial: Trial) -> dict[str, Limits]:
    pairs = ((each.name, limits_of(rebuild(each.distribution))) for each in trial._record.suggested)
    return {name: limits for name, limits in pairs if limits is not None}


def _end_reached(name: str, limits: Limits, leaders: list[Trial]) -> End | None:
    """Return the end of the range at which the winner lies, if the range could go on there."""
    values = [dict(parameters_of(trial.config)).get(name) for trial in leaders[:_LEADERS]]
    # After an edit of the space, or in another branch, a trial may have any value or none.
    inside = [
        value
        for value in values
        if isinstance(value, int | float) and limits.low <= value <= limits.high
    ]
    if not inside or inside[0] is not values[0] or leaders[0].mean == leaders[1].mean:
        return None
    units = [_to_unit(value, limits) for value in inside]
    end: End = "lowest" if units[0] < 0.5 else "highest"
    distances = units if end == "lowest" else [1 - unit for unit in units]
    if _is_natural(limits, end):
        return None
    if limits.is_coarse:
        return end if distances[0] == 0 else None
    if distances[0] > _EDGE or median(distances) > _NEAR_THE_EDGE:
        return None
    return None if _is_resolved(name, limits, end, distances, leaders) else end


def _is_resolved(
    name: str, limits: Limits, end: End, distances: list[float], ranked: list[Trial]
) -> bool:
    """Return True if the leaders agree on an inner value, and a trial nearer the end was worse."""
    nearest = min(distances)
    if max(distances) >= 2 * nearest:
        return False
    for trial in ranked[_LEADERS:]:
        value = dict(parameters_of(trial.config)).get(name)
        if isinstance(value, int | float) and limits.low <= value <= limits.high:
            unit = _to_unit(value, limits)
            if (unit if end == "lowest" else 1 - unit) < nearest / 2:
                return True
    return False


def _to_unit(value: float, limits: Limits) -> float:
    if limits.log:
        return math.log(value / limits.low) / math.log(limits.high / limits.low)
    return (value - limits.low) / (limits.high - limits.low)


def _is_natural(limits: Limits, end: End) -> bool:
    """Return True for a bound that probably cannot move: no dropout, one layer, or all the data."""
    if end == "lowest":
        return limits.low == 0 or (limits.integer and limits.low == 1)
    return not limits.log and limits.low >= 0 and 0.99 <= limits.high <= 1


def _those_that_matter(names: list[str], run: RunContents) -> list[str]:
    """Return the names of the parameters that affect the score.

    A searcher may also drive a parameter to an edge if that parameter makes no difference.
    """
    scored = [trial for trial in run.trials if trial.score is not None and trial.status != "failed"]
    if len(scored) < _LEAST_TRIALS:
        configs = [dict(parameters_of(trial.config)) for trial in scored]
        varied = {name for each in configs for name in each if each[name] != configs[0].get(name)}
        return [name for name in names if varied == {name}]
    from budwood.results.importance import metric_importance  # It needs numpy.

    shares = metric_importance(run.trials, run._goal, None)
    return [name for name in names if shares.get(name, 0) * len(shares) >= _LEAST_IMPORTANCE]
