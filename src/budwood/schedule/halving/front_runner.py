"""Training the best trial that has not been stopped to its end, as the budget runs out."""

from __future__ import annotations

import math

from budwood.core.view import RunView, TrialView

BUDGET_MARGIN = 1.2
"""The front runner is given the budget once that is down to this multiple of the steps it needs."""
_SEARCH_SHARE = 0.5
"""This share of the budget goes to the search, if the front runner is slow or cannot finish."""


def must_finish_now(run: RunView, trial: TrialView, trial_length: int) -> bool:
    """Return whether the trial is the front runner, with barely the budget to reach its end."""
    steps_left = run.steps_left
    if steps_left == math.inf:
        return False
    steps_needed = (trial.max_steps or trial_length) - trial.step
    # The running trials share the steps that are left.
    is_tight = steps_left <= BUDGET_MARGIN * steps_needed * max(run.count_running(), 1)
    if not is_tight and run.seconds_left < math.inf:
        # A trial that is slower than the rest needs to begin sooner, but may not end the search.
        seconds_needed = steps_needed * (trial.step_seconds or 0)
        is_slow = run.seconds_left <= BUDGET_MARGIN * seconds_needed
        is_tight = is_slow and run.share_spent >= _SEARCH_SHARE
    if not is_tight or trial.score is None or not _is_in_front(run, trial):
        return False
    return is_worth_finishing(run, steps_left, steps_needed)


def _is_in_front(run: RunView, trial: TrialView) -> bool:
    """Return whether all the trials that are ahead of this trial have been stopped."""
    ranking = run.reported_ranking()
    ahead = (run.trials[ranking[place][1]] for place in range(ranking.place(trial)))
    return all(other.status == "stopped" for other in ahead)


def owner_of_remaining_steps(run: RunView, trial_length: int) -> TrialView | None:
    """Return the front runner, if other trials would use up the `total_steps` that it needs.

    A budget of seconds has no owner, since trials that run in parallel take no time from each
    other.
    """
    steps_left = run.total_steps - run.steps_done
    if steps_left > 3 * trial_length or len(run.directions) > 1:
        return None
    ranked = (run.trials[trial_id] for _, trial_id in run.reported_ranking())
    front_runner = next((trial for trial in ranked if trial.status != "stopped"), None)
    if front_runner is None:
        return None
    steps_needed = (front_runner.max_steps or trial_length) - front_runner.step
    if steps_needed <= 0 or front_runner.status not in ("running", "pending", "paused"):
        return None
    # Each running trial takes one more step before it can be paused.
    is_tight = steps_left < BUDGET_MARGIN * steps_needed + run.count_running()
    if is_tight and is_worth_finishing(run, steps_left, steps_needed):
        return front_runner
    return None


def is_worth_finishing(run: RunView, steps_left: float, steps_needed: int) -> bool:
    """Return whether the front runner should get the steps that are left.

    If they are too few to bring it to its end in any case, half of the budget goes to searching.
    """
    return steps_left >= steps_needed or run.share_spent >= _SEARCH_SHARE
