"""Which checkpoints other trials may start from.

A trial that makes such an *offer* is a *donor*. An offer never depends on what a timer happened to
save, because an ordered run could then not be repeated. A population member offers its state at
each interval and at each pause. Any other donor offers the state at its score, when it pauses or
ends.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from budwood.core.state import RunState
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.records import FINISHED, Offer, Scores


class _Donor(NamedTuple):
    """A trial, with the offer that it is known to have."""

    trial: TrialState
    offer: Offer


class Donors:
    """Makes and withdraws the offers of a run's trials."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        numbers = [trial.offer.number for trial in state.donors.values() if trial.offer]
        self._last_number = max(numbers, default=0)
        self._feed = state.new_feed()
        self._finished_by_slot: dict[int, set[int]] = {}
        """The ids of the finished donors whose offers stood when their slot was last thinned."""

    def offer_current_state(self, member: TrialState) -> None:
        """Offer a population member as it is now, unless its last score is not finite."""
        curve = self._state.curves[member.id]
        if not curve.steps:
            self._offer(member, member.step, None)
        elif curve.losses[-1] < math.inf:
            self._offer(member, member.step, curve.scores[-1])

    def trial_settled(self, trial: TrialState) -> None:
        """Make or withdraw the offer of a trial that has paused or finished."""
        if trial.status == "failed":
            self.withdraw(trial)
        elif self._state.settings.population:
            if trial.status == "paused":
                self.offer_current_state(trial)
        elif trial.offers and trial.scores is not None:
            self._offer(trial, trial.score_step, trial.scores)
        elif trial.offers and trial.status == "completed":
            # A trial that needs no score offers its last state. One that diverged offers nothing.
            has_ever_scored = bool(self._state.curves[trial.id].steps)
            if trial.latest is not None and not has_ever_scored:
                self._offer(trial, trial.latest.step, None)

    def _offer(self, trial: TrialState, step: int, scores: Scores | None) -> None:
        old = trial.offer
        is_new = old is None or old.step != step or old.scores != scores
        if is_new and trial.at_step(step) is not None:
            self._last_number += 1
            self._state.set_offer(trial, Offer(step, scores, self._last_number, trial.slot))

    def withdraw(self, trial: TrialState) -> None:
        if trial.offer is not None:
            self._state.set_offer(trial, None)

    def withdraw_if_checkpoint_is_gone(self, trial: TrialState) -> None:
        if trial.offered is None:
            self.withdraw(trial)

    def thin_out(self) -> None:
        """Withdraw the offers of finished trials, except each slot's best and most recent offer."""
        state = self._state
        slots = set()
        for trial in self._feed.take():
            if trial.offer is None or not _may_lose_its_offer(trial):
                continue
            if state.settings.population and trial.id not in state.members:
                self.withdraw(trial)
            else:
                self._finished_by_slot.setdefault(trial.offer.slot, set()).add(trial.id)
                slots.add(trial.offer.slot)
        for slot in sorted(slots):
            self._thin_out_slot(slot)

    def _thin_out_slot(self, slot: int) -> None:
        trials = [self._state.trials[trial_id] for trial_id in self._finished_by_slot[slot]]
        donors = [
            _Donor(trial, trial.offer)
            for trial in trials
            if trial.offer is not None and trial.offer.slot == slot and _may_lose_its_offer(trial)
        ]
        donors.sort(key=lambda donor: donor.offer.number)
        best = min(donors, key=lambda donor: self._state.settings.goal.loss(donor.offer.scores))
        for donor in donors[:-1]:
            if donor is not best:
                self.withdraw(donor.trial)
        self._finished_by_slot[slot] = {best.trial.id, donors[-1].trial.id}


def _may_lose_its_offer(trial: TrialState) -> bool:
    return trial.status in FINISHED and not trial.keeps_offer
