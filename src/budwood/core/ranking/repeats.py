"""The repeats of one configuration, taken together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from budwood.core.ranking.terms import Terms
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scores, TrialRecord


class Repeats(NamedTuple):
    """What the repeats of a configuration have scored."""

    size: int
    """The number of repeats that count."""
    means: Scores
    loss: float
    """The loss of those means."""
    squares: float
    """The sum of the squared distances of the first objective's scores from their mean."""
    best: int
    """The id of the trial that stands for the configuration."""
    has_raced: bool = False
    """Some of the repeats that count were made by `confirm`."""

    @property
    def standard_error(self) -> float | None:
        """The standard error of the first objective's mean, or None with only one repeat."""
        if self.size < 2:
            return None
        return math.sqrt(self.squares / (self.size - 1) / self.size)


def take_together(trials: Sequence[TrialRecord], goal: Goal, terms: Terms) -> Repeats | None:
    """Returns the summary of one configuration's trials, or None if none of them has a score."""
    counted = repeats_that_count(trials, terms)
    if not counted:
        return None
    rows = [trial.scores for trial in counted if trial.scores is not None]
    if len(rows) == 1:
        return Repeats(1, rows[0], goal.loss(rows[0]), 0, counted[0].id)
    means = tuple(mean_of(column) for column in zip(*rows, strict=True))
    distances = [row[0] - means[0] for row in rows]
    squares = sum(distance * distance for distance in distances)
    # A repeat that `confirm` has made stands for the configuration, if there is one. The earlier
    # trials may have lost their checkpoints by then.
    candidates = [trial for trial in counted if trial.confirms] or counted
    candidates = [trial for trial in candidates if trial.status == "completed"] or candidates
    best = min(candidates, key=lambda trial: goal.losses(trial.scores))
    return Repeats(len(counted), means, goal.loss(means), squares, best.id, best.confirms)


def repeats_that_count(trials: Sequence[TrialRecord], terms: Terms) -> list[TrialRecord]:
    """Returns the repeats that make up their configuration's mean.

    A repeat counts if it has a whole score, and ran the newest code of any of them. It must also
    have completed, or have done more than half as many steps as the longest repeat.
    """
    scored = [trial for trial in trials if has_whole_score(trial, terms)]
    if len(scored) < 2:
        return scored
    revision = max(trial.revisions[-1] for trial in scored)
    scored = [trial for trial in scored if trial.revisions[-1] == revision]
    furthest = max(trial.step for trial in scored)
    return [trial for trial in scored if trial.status == "completed" or 2 * trial.step > furthest]


def has_whole_score(trial: TrialRecord, terms: Terms) -> bool:
    return trial.scores is not None and trial.status != "failed" and not terms.is_partial(trial)


def mean_of(values: Sequence[float]) -> float:
    """Returns the mean, which is exact if the values are all equal."""
    first = values[0]
    return first + sum(value - first for value in values) / len(values)


def pooled_noise(configurations: Iterable[Repeats]) -> float | None:
    """Returns the standard deviation of a score between repeats, or None if none was repeated."""
    squares = 0.0
    degrees_of_freedom = 0
    for repeats in configurations:
        squares += repeats.squares
        degrees_of_freedom += repeats.size - 1
    if not degrees_of_freedom:
        return None
    return math.sqrt(squares / degrees_of_freedom)
