"""Whether a population's scores show more than noise.

In reinforcement learning, no member may learn anything for several rounds. Selection would then
follow the noise, and drop configurations that were about to learn.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from functools import cache, cached_property
from itertools import pairwise
from statistics import fmean, median

from budwood.core.view import RunView, TrialView
from budwood.schedule.lineage import Lineage
from budwood.schedule.population import loss_at
from budwood.schedule.run_cache import cache_of

_CLEAR_GAP = 3
"""A gap is clear if it is wider than so many standard deviations of one score."""
_SCORES_FOR_LEVEL = 3
_SCORES_FOR_NOISE = 9
_MEAN_SETBACK = 1 / math.sqrt(math.pi)
"""The mean rise from one loss to the next, with a fall counted as 0, in normal noise of size 1."""


class Evidence:
    """What the members' scores show at the moment of one decision."""

    def __init__(self, run: RunView, members: list[TrialView]) -> None:
        self._run = run
        self._members = members
        self._level_at = cache(_level_at)

    def clearly_better_donors(
        self, donors: list[TrialView], member: TrialView, step: int
    ) -> list[TrialView]:
        """Return the donors that by `step` are clearly ahead of the member, or of the start."""
        if self._margin == 0:
            return donors
        loss_to_beat = max(self._first_loss, self._level_at(member, step)) - self._margin
        return [donor for donor in donors if self._level_at(donor, step) < loss_to_beat]

    @cached_property
    def _margin(self) -> float:
        return _CLEAR_GAP * noise_of(self._members)

    @cached_property
    def _first_loss(self) -> float:
        """The loss at which the population began."""
        lineage = cache_of(self._run, Lineage)
        ancestors = [lineage.first_ancestor(self._run, member) for member in self._members]
        first_losses = [ancestor.losses[0] for ancestor in ancestors if ancestor.steps]
        # All members may descend from a trial that has no score.
        return median(first_losses) if first_losses else -math.inf


def noise_of(members: list[TrialView]) -> float:
    """Estimate the standard deviation of one score, from how much the members' losses rise.

    So the noise is 0 if most members improve at every step, however steep their curves are.
    """
    setbacks = []
    for member in members:
        losses = [loss for loss in member.losses[-_SCORES_FOR_NOISE:] if math.isfinite(loss)]
        if len(losses) > 1:
            setbacks.append(fmean(max(after - before, 0) for before, after in pairwise(losses)))
    return median(setbacks) / _MEAN_SETBACK if setbacks else 0


def _level_at(trial: TrialView, step: int) -> float:
    """Return the mean of the trial's last few losses up to `step`, or else its ancestor's loss."""
    if trial.first_step >= step or not trial.steps:
        loss = loss_at(trial, step)
        return math.inf if loss is None else loss
    end = min(bisect_left(trial.steps, step) + 1, len(trial.steps))
    return fmean(trial.losses[max(end - _SCORES_FOR_LEVEL, 0) : end])
