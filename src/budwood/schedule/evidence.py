"""Whether a population's scores show more than noise.

In reinforcement learning, no member may learn anything for several rounds. Selection would then
follow the noise, and drop configurations that were about to learn.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import pairwise
from statistics import fmean, median

from budwood.core.view import TrialView
from budwood.schedule.population import loss_at

_CLEAR_GAP = 3
"""A gap is clear if it is wider than so many standard deviations of one score."""
_SCORES_FOR_LEVEL = 3
_SCORES_FOR_NOISE = 9
_MEAN_SETBACK = 1 / math.sqrt(math.pi)
"""The mean rise from one loss to the next, with a fall counted as 0, in normal noise of size 1."""


def clearly_better_donors(
    donors: list[TrialView], member: TrialView, members: list[TrialView], step: int
) -> list[TrialView]:
    """Return the donors that by `step` are clearly ahead of the member, or of where all began."""
    margin = _CLEAR_GAP * noise_of(members)
    if margin == 0:
        return donors
    first_losses = [loss for each in members if (loss := loss_at(each, 0)) is not None]
    # All members may descend from a trial that has no score.
    first_loss = median(first_losses) if first_losses else -math.inf
    loss_to_beat = max(first_loss, _level_at(member, step)) - margin
    return [donor for donor in donors if _level_at(donor, step) < loss_to_beat]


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
    end = bisect_left(trial.steps, step) + 1
    return fmean(trial.losses[:end][-_SCORES_FOR_LEVEL:])
