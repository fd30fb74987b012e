"""How the default scheduler judges a configuration by the mean of its repeats.

A scheduler that judges each trial alone finishes only a configuration's luckiest seeds, and the
configuration is then ranked by those seeds. So repeats go on together, or not at all.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from statistics import fmean

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.space.tree import Space

_CLEARLY_BEHIND = 2.5
"""A trial that cannot wait for its repeats is stopped only if their mean so far is so many standard
errors behind the leader's."""
_MOST_PEERS = 16
"""So many of the best configurations show how far repeats scatter."""
_LEAST_REPEATS_TO_FORGIVE_ONE = 3
"""With so many repeats, one poor start is put down to bad luck if the next repeat leads. With
fewer, the configuration would be ranked by that one lucky repeat alone."""


class RepeatsTogether(Scheduler):
    """Lets a scheduler that only stops trials decide, as far as the mean of the repeats agrees."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def check(self, space: Space) -> None:
        self._scheduler.check(space)

    def start(self, run: RunView) -> None:
        self._scheduler.start(run)

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        if trial.losses[-1] == math.inf:
            return self._scheduler.after_step(run, trial)
        if any(other.step > trial.step and _is_sound(other) for other in trial.repeats):
            return None
        return judge_at_once(run, trial, trial.step, self._scheduler.after_step(run, trial))


def judge_at_once(
    run: RunView, trial: TrialView, step: int, proposal: Decision | None
) -> Decision | None:
    """Decide on a trial that cannot wait for its repeats, none of which has got past `step`.

    `proposal` is the decision that the scores so far would call for, if they had no noise.
    """
    stopped = [
        each
        for each in trial.repeats
        if each.status == "stopped" and each.step >= step and _is_sound(each)
    ]
    if stopped:
        # The final mean leaves out a stopped repeat, so it takes a lead to go on without it.
        if run.mean_ranking(step).place(trial.repeats[0]) == 0:
            return None
        may_forgive = len(stopped) == 1 and run.repeats >= _LEAST_REPEATS_TO_FORGIVE_ONE
        if may_forgive and _leads_by_itself(run, trial, step):
            return None
        return Decision.stop(f"it is a repeat of trial {stopped[0].id}, which was stopped")
    if proposal is not None and _is_clearly_behind(run, trial, step):
        return proposal
    return None


def _is_sound(trial: TrialView) -> bool:
    """Return whether the trial has neither failed nor diverged."""
    return trial.status != "failed" and bool(trial.losses) and trial.losses[-1] < math.inf


def _leads_by_itself(run: RunView, trial: TrialView, step: int) -> bool:
    """Return whether the trial beats the mean of the leader's repeats in every objective."""
    leader = run.trials[run.mean_ranking(step)[0][1]]
    for objective in range(len(run.directions)):
        own = _losses_at(run, [trial], step, objective)
        leaders = _losses_at(run, leader.repeats, step, objective)
        if not (own and leaders) or own[0] >= fmean(leaders):
            return False
    return True


def _is_clearly_behind(run: RunView, trial: TrialView, step: int) -> bool:
    """Return whether the configuration is behind the leader in every objective, beyond doubt."""
    peers = [run.trials[first_id] for _, first_id in run.mean_ranking(step)[:_MOST_PEERS]]
    if trial.repeats[0] not in peers:
        peers.append(trial.repeats[0])
    for objective in range(len(run.directions)):
        samples = {peer: _losses_at(run, peer.repeats, step, objective) for peer in peers}
        own = samples[trial.repeats[0]]
        leader = samples[peers[0]]
        variances = [_variance(losses) for losses in samples.values() if len(losses) > 1]
        if not (variances and own and leader):
            return False
        standard_error = math.sqrt(fmean(variances) * (1 / len(own) + 1 / len(leader)))
        if fmean(own) - fmean(leader) <= _CLEARLY_BEHIND * standard_error:
            return False
    return True


def _losses_at(run: RunView, repeats: list[TrialView], step: int, objective: int) -> list[float]:
    """Return the loss at this step, or the mean up to it, of each repeat that has got so far."""
    losses = []
    for repeat in repeats:
        index = bisect_left(repeat.steps, step)
        points = repeat.reported_points
        if index < len(points):
            counted = points[: index + 1] if run.scores_are_means else [points[index]]
            losses.append(sum(point[objective] for point in counted) / len(counted))
    return [loss for loss in losses if abs(loss) < 1e100]


def _variance(values: list[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)
