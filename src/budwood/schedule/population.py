"""Where the members of a population stand, worked out from the view alone.

A member's *place* outlives the member: the trial that replaces it takes the place over. *Round* r
ends at a trial's first score at or after step r * interval. A member has *died* if it has failed,
or was stopped for any reason but to be replaced.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from budwood.core.view import RunView, TrialView


def place_holders(member: TrialView | None) -> Iterator[TrialView]:
    """Yield the member, and then the trials that held its place before, newest first."""
    while member is not None:
        yield member
        member = member.replaces


def last_finite_step(trial: TrialView) -> int:
    """Return the last step with a finite loss, or else the step from which the trial started."""
    losses = trial.losses
    for index in reversed(range(len(losses))):
        if losses[index] < math.inf:
            return trial.steps[index]
    return trial.first_step


def last_round(trial: TrialView, interval: int) -> int:
    """Return the last round that the trial has ended. A death ends the current round."""
    rounds_ended = last_finite_step(trial) // interval
    return rounds_ended + 1 if trial.died else rounds_ended


def loss_at(trial: TrialView, step: int) -> float | None:
    """Return the trial's first loss at or after `step`, or else its latest loss.

    For a step from before the trial began, the loss is that of the ancestor which ran the step.
    """
    while (parent := trial.parent) is not None:
        if trial.first_step < step and trial.steps:
            break
        step = min(step, trial.first_step)
        trial = parent
    steps = trial.steps
    if not steps:
        return None
    return trial.losses[min(bisect_left(steps, step), len(steps) - 1)]


def rank_members(members: list[TrialView], round_: int, interval: int) -> list[TrialView]:
    """Sort the members by their places' losses at the end of a round, best first.

    A member whose place has no loss yet is left out. Losses from later rounds are not looked at, or
    whoever is ahead would always seem strong. A place that has changed hands since the round counts
    with the trial that held it then, so the ranking stays the same while the weak members are
    replaced one by one.
    """
    sort_keys: dict[int, tuple[float, int]] = {}
    for member in members:
        holder = _holder_in_round(member, round_, interval)
        had_died = holder.died and last_round(holder, interval) <= round_
        loss = math.inf if had_died else loss_at(holder, round_ * interval)
        if loss is not None:
            sort_keys[member.id] = loss, holder.id
    ranked = [member for member in members if member.id in sort_keys]
    return sorted(ranked, key=lambda member: sort_keys[member.id])


def _holder_in_round(member: TrialView, round_: int, interval: int) -> TrialView:
    """Return the latest trial that ended the round in the member's place.

    If no trial has ended the round there yet, the result is the member itself.
    """
    holder = member
    while (predecessor := holder.replaces) is not None:
        if last_round(predecessor, interval) < round_:
            break
        began_before_the_end = holder.first_step < round_ * interval
        if began_before_the_end and last_round(holder, interval) >= round_:
            break
        holder = predecessor
    return holder


def deaths_without_progress(member: TrialView) -> int:
    """Count the deaths in a dead member's place since a trial there last got further than before.

    The count is 0 for a member that is alive.
    """
    if not member.died:
        return 0
    deaths = 0
    furthest_step = -1
    for trial in reversed(list(place_holders(member))):
        step = last_finite_step(trial)
        if step > furthest_step:
            furthest_step = step
            deaths = 0
        if trial.died:
            deaths += 1
    return deaths


class Population:
    """The members at the moment of one decision. A fact about them all is worked out only once."""

    def __init__(self, run: RunView, interval: int) -> None:
        self.members = run.members
        self.interval = interval
        self._rankings: dict[int, dict[TrialView, int]] = {}

    def ranks(self, round_: int) -> dict[TrialView, int]:
        """Return the rank of each member by `rank_members`, from 1 and in that order."""
        if round_ not in self._rankings:
            ranked = rank_members(self.members, round_, self.interval)
            self._rankings[round_] = {member: rank for rank, member in enumerate(ranked, start=1)}
        return self._rankings[round_]

    def can_donate(self, donor: TrialView, min_step: int = 0) -> bool:
        """Return whether the donor offers a checkpoint from `min_step` on, with steps left."""
        offer = donor.offer
        if offer is None or not min_step <= offer.step < (donor.max_steps or math.inf):
            return False
        return offer.step not in self._last_steps

    @cached_property
    def _last_steps(self) -> set[int]:
        """A function that does not state its length shows its last step only by returning there."""
        completed = (member for member in self.members if member.status == "completed")
        return {member.step for member in completed if member.max_steps is None}
