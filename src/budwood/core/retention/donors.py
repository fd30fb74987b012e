"""Which checkpoints other trials may start from.

An offer never depends on what a timer happened to save, or an ordered run could not repeat. A
member of a population offers its state at each interval and pause. Any other trial that offers
does so when it pauses or ends, with the state at its score.
"""

from __future__ import annotations

import math

from budwood.core.state import RunState
from budwood.protocol.records import FINISHED, Offer, Scores, TrialRecord


class Donors:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._count = max((t.offer.number for t in state.donors.values() if t.offer), default=0)

    def due_from(self, trial: TrialRecord) -> float:
        """The trial offers its first score at or after this step."""
        if (interval := self._state.plan.interval) is None:
            return math.inf
        steps = self._state.curves[trial.id].steps
        return ((steps[-1] if steps else trial.first_step) // interval + 1) * interval

    def offer_state(self, trial: TrialRecord) -> None:
        """Offer a member as it is now."""
        curve = self._state.curves[trial.id]
        if not curve.steps or curve.losses[-1] < math.inf:
            self._make(trial, trial.step, curve.scores[-1] if curve.steps else None)

    def settled(self, trial: TrialRecord) -> None:
        ever_scored = bool(self._state.curves[trial.id].steps)
        if trial.status == "failed":
            self.withdraw(trial)
        elif self._state.plan.population:
            if trial.status == "paused":
                self.offer_state(trial)
        elif trial.offers and trial.scores is not None:
            self._make(trial, trial.score_step, trial.scores)
        elif trial.offers and trial.status == "completed" and trial.latest and not ever_scored:
            self._make(trial, trial.latest.step, None)

    def _make(self, trial: TrialRecord, step: int, scores: Scores | None) -> None:
        is_new = trial.offer is None or (trial.offer.step, trial.offer.scores) != (step, scores)
        if is_new and trial.at_step(step):
            self._count += 1
            trial.offer = Offer(step, scores, self._count, trial.seat)
            self._state.donors[trial.id] = trial
            self._state.touch(trial)

    def withdraw(self, trial: TrialRecord) -> None:
        if self._state.donors.pop(trial.id, None):
            trial.offer = None
            self._state.touch(trial)

    def thin_out(self) -> None:
        """Of the finished trials' offers, each seat's best and most recent stay."""
        state = self._state
        by_seat: dict[int, list[tuple[Offer, TrialRecord]]] = {}
        for trial in list(state.donors.values()):
            if trial.keeps or trial.offer is None or trial.status not in FINISHED:
                continue
            if state.plan.population and trial.id not in state.members:
                self.withdraw(trial)
            else:
                by_seat.setdefault(trial.offer.seat, []).append((trial.offer, trial))
        for offers in by_seat.values():
            offers.sort(key=lambda pair: pair[0].number)
            best, _ = min(offers, key=lambda pair: state.plan.goal.loss(pair[0].scores))
            for offer, trial in offers[:-1]:
                if offer is not best:
                    self.withdraw(trial)
