"""Estimating the score that a trial would have had, if it had got to its end.

The trial is compared with *whole* trials, which did get to their end, on the steps that both have
done. So a trial that has done only an easy fold gets no credit for the ease of that fold.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from budwood.core.ranking.curves import Curve
from budwood.core.ranking.repeats import mean_of
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scores

BEST_REFERENCES = 8
"""The number of the best whole trials with which a partial trial is compared."""
SPREAD_REFERENCES = 16
"""The number of the earliest whole trials that show how returned and reported scores relate."""


class Reference(NamedTuple):
    """A trial that got to its end."""

    reported: Curve
    scores: Scores


class Estimator:
    """Turns what a trial has reported into an estimate on the scale of the whole scores.

    Args:
        best: The best of the whole trials, best first.
        spread: Whole trials, good and poor, which show how returned and reported scores relate.
    """

    def __init__(self, goal: Goal, best: Sequence[Reference], spread: Sequence[Reference]) -> None:
        self._goal = goal
        self._best = [each for each in best if _has_finite_mean(each.reported)]
        self._slopes = [1.0] * len(goal.metrics)
        if goal.score != "mean":
            usable = [each for each in spread if _has_finite_mean(each.reported)]
            self._slopes = [_slope(usable, index) for index in range(len(goal.metrics))]
        self._fallback = best[-1].scores if best else None

    def estimate(self, reported: Curve) -> Scores | None:
        """Returns None for a trial that has reported no score."""
        if not reported.steps:
            return None
        own = reported.mean(len(reported.steps))
        if not _has_finite_mean(reported):
            return own
        if not self._best:
            return self._fallback or own

        rows = [self._paired_with(reference, reported, own) for reference in self._best]
        scores = tuple(mean_of(column) for column in zip(*rows, strict=True))
        if self._goal.score == "mean":
            return scores
        # Better reports need not lead to a better returned score. So an estimate is never better
        # than the median of the best whole trials.
        middle = self._best[len(self._best) // 2].scores
        if self._goal.has_front or self._goal.loss(scores) > self._goal.loss(middle):
            return scores
        return middle

    def _paired_with(self, reference: Reference, reported: Curve, own: Scores) -> Scores:
        """Returns the reference's scores, moved by the gap on the steps that both have done."""
        other = reference.reported
        if self._goal.score == "mean":
            count = min(len(reported.steps), len(other.steps))
        else:
            count = max(bisect_right(other.steps, reported.steps[-1]), 1)
        columns = zip(reference.scores, self._slopes, own, other.mean(count), strict=True)
        return tuple(whole + slope * (mine - theirs) for whole, slope, mine, theirs in columns)


def _has_finite_mean(curve: Curve) -> bool:
    return bool(curve.steps) and all(map(math.isfinite, curve.mean(len(curve.steps))))


def _slope(references: Sequence[Reference], index: int) -> float:
    """Returns by how much one returned metric varies, for each unit that its reports vary."""
    returned = [each.scores[index] for each in references]
    reported = [each.reported.mean(len(each.reported.steps))[index] for each in references]
    if len(set(returned)) < 2 or len(set(reported)) < 2:
        return 1
    return _scatter(returned) / _scatter(reported)


def _scatter(values: Sequence[float]) -> float:
    mean = mean_of(values)
    return sum(abs(value - mean) for value in values)
