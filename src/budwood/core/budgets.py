"""How much of its budgets a run has spent, and keeping to `total_steps` exactly."""

from __future__ import annotations

import math
from typing import NamedTuple

from budwood.core.state import RunState
from budwood.core.trials.trial_state import TrialState


class Budget(NamedTuple):
    """How much of one budget is spent. The size is infinite if the run has no such budget."""

    spent: float
    size: float


class Budgets(NamedTuple):
    """The three budgets that can end a run."""

    trials: Budget
    steps: Budget
    seconds: Budget


def budgets_of(state: RunState) -> Budgets:
    settings = state.settings
    return Budgets(
        trials=_trial_budget(state),
        steps=Budget(state.steps_done, settings.total_steps),
        seconds=Budget(state.seconds, settings.seconds),
    )


def share_spent(state: RunState, *, counts_time: bool) -> float:
    """Returns the share, from 0 to 1, that is spent of the budget that is nearest its end."""
    budgets = budgets_of(state)
    counted = [budgets.trials, budgets.steps]
    if counts_time:
        counted.append(budgets.seconds)
    return min(max(budget.spent / budget.size for budget in counted), 1)


def _trial_budget(state: RunState) -> Budget:
    """A trial that is under way counts as a fraction, if the length of a trial is known."""
    settings = state.settings
    length = state.last_step(state.max_steps)
    if settings.population and length:
        members = state.members.values()
        shares = (1 if member.status == "completed" else member.step / length for member in members)
        return Budget(sum(shares), settings.population)

    spent: float = len(state.trials) - len(state.allocated) - len(state.queue)
    if length:
        spent += state.progress.allocated_steps.read() / length
    uses_suggest = bool(state.trials and state.trials[0].suggested)
    if not settings.space or uses_suggest or settings.confirm:
        return Budget(spent, settings.trials)
    return Budget(spent, min(settings.trials, settings.space.size * settings.repeats))


class StepBudget:
    """Sets a step of `total_steps` aside before a trial takes it, so none is taken in excess."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._total = state.settings.total_steps
        self.is_limited = self._total < math.inf

    @property
    def is_spent(self) -> bool:
        return self._state.steps_done >= self._total

    def has_free_step(self) -> bool:
        """Returns True if the budget allows one more step, beyond those that are under way."""
        state = self._state
        steps_left = self._total - state.steps_done
        if steps_left > len(state.allocated) + len(state.queue):
            return True
        return steps_left > state.progress.reserved_steps.read()

    def reserve_step(self, trial: TrialState) -> bool:
        """Set the trial's next step aside if possible. Returns True if the trial may go on."""
        if not self.is_limited:
            return True
        is_redoing_steps = trial.step < trial.furthest_step
        if is_redoing_steps or self._state.loop_is_over(trial):
            return True
        if not trial.has_reserved_step and self.has_free_step():
            trial.reserve_step()
        return trial.has_reserved_step

    def release_excess(self) -> None:
        """Take back the steps that an earlier driver set aside, if the budget was lowered since."""
        steps_left = self._total - self._state.steps_done
        for trial in self._state.queue.values():
            if steps_left <= 0:
                trial.release_reserved_step()
            elif trial.has_reserved_step:
                steps_left -= 1
