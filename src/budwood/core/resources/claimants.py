"""Which trials have a slot and wait for their next attempt."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter

from budwood.core.budgets import StepBudget
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.trial_state import TrialState


class Claimants:
    """Finds the *claimants*, which are the trials that have a slot and no attempt.

    A trial whose attempt is ending for lack of a step is a claimant too, as it keeps its claim to
    the next free step of `total_steps`.
    """

    def __init__(
        self, state: RunState, live: Mapping[int, LiveAttempt], step_budget: StepBudget
    ) -> None:
        self._allocated = state.allocated
        self._live = live
        self._step_budget = step_budget
        self._feed = state.new_feed()
        self._short_of_a_step: dict[int, TrialState] = {}
        """Under `total_steps`: the claimants that have no step set aside."""

    def take(self) -> list[TrialState]:
        """Returns the claimants that may have become able to run since the last call, in turn."""
        counts_steps = self._step_budget.is_limited
        claimants = {}
        for trial in self._feed.take():
            self._short_of_a_step.pop(trial.id, None)
            live = self._live.get(trial.id)
            is_waiting = live is None or (counts_steps and live.is_suspended)
            if is_waiting and trial.id in self._allocated:
                claimants[trial.id] = trial
                if counts_steps and not trial.has_reserved_step:
                    self._short_of_a_step[trial.id] = trial
        if self._short_of_a_step and self._step_budget.has_free_step():
            claimants |= self._short_of_a_step
        return sorted(claimants.values(), key=attrgetter("turn"))
