"""Where the members of a population stand, worked out from the view alone.

A member's *place* outlives it: the trial that replaces it takes the place over. Round r ends at a
trial's first score at or after step r * interval.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator

from budwood.core.view import TrialView


def holders(member: TrialView | None) -> Iterator[TrialView]:
    """The trials that have held its place, newest first."""
    while member is not None:
        yield member
        member = member.replaces


def last_good_step(trial: TrialView) -> int:
    steps, losses = trial.steps, trial.losses
    finite = (steps[index] for index in reversed(range(len(steps))) if losses[index] < math.inf)
    return next(finite, trial.first_step)


def round_of(trial: TrialView, interval: int) -> int:
    """The last round that it has ended. One that died is counted as ending the round it was in."""
    return last_good_step(trial) // interval + trial.died


def loss_at(trial: TrialView, step: int) -> float | None:
    """Its first loss at or after `step`, through its ancestors; or else its latest."""
    while (parent := trial.parent) and (trial.first_step >= step or not trial.steps):
        trial, step = parent, min(step, trial.first_step)
    if not trial.steps:
        return None
    return trial.losses[min(bisect_left(trial.steps, step), len(trial.steps) - 1)]


def standings(members: list[TrialView], round_: int, interval: int) -> list[TrialView]:
    """The members whose places have a score, by how those stood at the end of a round, best first.

    Scores from later rounds are not looked at, or whoever is ahead would always seem strong. A
    place that has changed hands since counts with the trial that held it then, so the ranking stays
    the same while the weak are replaced one by one.
    """
    ranked = []
    for member in members:
        then = member
        while (before := then.replaces) and round_of(before, interval) >= round_:
            if then.first_step < round_ * interval and round_of(then, interval) >= round_:
                break
            then = before
        died = then.died and round_of(then, interval) <= round_
        loss = math.inf if died else loss_at(then, round_ * interval)
        if loss is not None:
            ranked.append((loss, then.id, member))
    return [member for *_, member in sorted(ranked, key=lambda entry: entry[:2])]
