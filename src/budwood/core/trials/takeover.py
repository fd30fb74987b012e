"""Picking up the trials that an earlier driver left behind, or that new settings reopen."""

from __future__ import annotations

import math

from budwood.core.budgets import StepBudget
from budwood.core.retention.policy import Retention
from budwood.core.state import RunState
from budwood.core.trials.rerun import can_run
from budwood.core.trials.settlement import Settlement
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.causes import Cause, steps_spent
from budwood.protocol.records import DRIVER_KILLED

_NOTHING_TO_GO_ON_FROM = (
    "max_steps was raised, but it has no checkpoint of step {step} to resume from, so it stays as "
    "it was. To train for longer, begin a new run at another path"
)


def take_over(
    state: RunState, step_budget: StepBudget, retention: Retention, settlement: Settlement
) -> None:
    """Call this once, before the first event."""
    settings = state.settings
    # Reopening one trial changes the ranking, so this is found out for all trials beforehand.
    lost_their_end = {
        trial.id for trial in state.trials if _may_have_lost_last_checkpoint(trial, retention)
    }
    has_budget_left = step_budget.has_free_step() and state.seconds < settings.seconds
    may_start_again = has_budget_left and not (settings.is_a_job or settings.population)
    left_short = []
    for trial in state.trials:
        was_replaced = settings.population and trial.id not in state.members
        if trial.status == "running":
            settlement.await_next_attempt(trial, DRIVER_KILLED)
        elif was_replaced:
            continue
        elif trial.status == "failed" and settings.retry_failed:
            state.reopen(trial, "it is run again after a failure")
        elif may_start_again and _was_cut_off_by_a_smaller_budget(trial, state):
            state.reopen(trial, "the budget was raised, so it is run again from its start")
        elif _was_cut_short_by_a_lower_limit(trial, settings.max_steps):
            start = trial.restart_point
            has_last_checkpoint = start is not None and start.step == trial.furthest_step
            if has_last_checkpoint or trial.id in lost_their_end:
                state.reopen(trial, "max_steps was raised")
                trial.remember_completion()
            elif may_start_again and settings.goal.score == "mean" and can_run(trial, settings):
                # A mean of fewer steps could never win against the longer trials.
                state.reopen(trial, "max_steps was raised, so it is run again")
            elif settings.is_a_job or not trial.resumable:
                left_short.append(trial)
    if left_short:
        _warn_of_trials_left_short(state, left_short)

    step_budget.release_excess()
    for trial in list(state.queue.values()):
        if settlement.can_carry_out_decision(trial):
            settlement.carry_out_decision(trial)


def _warn_of_trials_left_short(state: RunState, trials: list[TrialState]) -> None:
    first = trials[0]
    text = _NOTHING_TO_GO_ON_FROM.format(step=first.furthest_step)
    if len(trials) > 1:
        text += f". This holds for {len(trials)} trials, as the function has no state"
    state.outbox.warn(first, text)


def _was_cut_off_by_a_smaller_budget(trial: TrialState, state: RunState) -> bool:
    """Returns True if a trial with no state should be run again, as the budget has grown."""
    settings = state.settings
    if trial.status != "stopped" or trial.cause is not Cause.BUDGET_SPENT:
        return False
    # A step can come free under the same budget, when a trial ends before it takes that step.
    if trial.reason == steps_spent(settings.total_steps).text or not can_run(trial, settings):
        return False
    if state.scoreboard.terms.is_partial(trial):
        return True
    # The trial gives up a score that can win, so it must have the time to get as far again.
    attempt = trial.attempts[-1]
    seconds_taken = attempt.ended - attempt.began if attempt.began and attempt.ended else 0
    return settings.seconds - state.seconds > seconds_taken


def _was_cut_short_by_a_lower_limit(trial: TrialState, max_steps: int | None) -> bool:
    was_cut_short = trial.status == "completed" and trial.cause is Cause.REACHED_MAX_STEPS
    return was_cut_short and trial.furthest_step < (max_steps or math.inf)


def _may_have_lost_last_checkpoint(trial: TrialState, retention: Retention) -> bool:
    """Returns True if the run would keep the trial's last checkpoint, which may have been damaged.

    Such a trial goes on from an earlier point. A trial whose checkpoints were removed because it
    is not among the best stays as it is.
    """
    if not (trial.may_lack_checkpoint and trial.resumable):
        return False
    if trial.restart_point is not None:
        return True
    return trial.heritage is None and retention.is_in_contention(trial)
