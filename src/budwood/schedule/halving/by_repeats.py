"""The default scheduler of a run with `repeats`: the rungs promote configurations, and not trials.

A trial waits at a rung until its repeats have got there too. The rung then goes by their mean, and
once one of them has passed the rung, all of them do.
"""

from __future__ import annotations

import math

from budwood.core.algorithms import Decision
from budwood.core.view import RunView, TrialView
from budwood.schedule.auto import AutoScheduler, can_afford_whole_space
from budwood.schedule.halving.front_runner import BUDGET_MARGIN, is_worth_finishing
from budwood.schedule.halving.rung import promotion_rate
from budwood.schedule.halving.rung_steps import RungSteps, paused_by_rung, rungs_for
from budwood.schedule.repeats import judge_at_once

_DUE = ("running", "pending")
_UNFINISHED = (*_DUE, "paused")


class HalvingByRepeats(AutoScheduler):
    """Successive halving of configurations, each of which is known by its first trial."""

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        rungs = rungs_for(run.max_steps)
        if rungs is None:
            return None
        owner = _owner_of_the_budget(run, rungs)
        is_owner = owner == trial.repeats[0]
        # Trials that run in parallel take steps from each other, but no time.
        if owner is not None and not is_owner and run.total_steps < math.inf:
            return Decision.pause(f"the rest of the budget is for the leader, trial {owner.id}")

        rung_step = rungs.at_or_below(trial.step)
        if rung_step is None or trial.previous_step >= rung_step:
            return None
        if trial.losses[-1] == math.inf:
            return Decision.stop(f"its score at step {trial.step} was not finite")
        if is_owner or can_afford_whole_space(run, trial, rungs.trial_length):
            return None
        if _has_passed(trial, rungs, rung_step):
            return None

        place = _describe_place(run, trial, rung_step)
        if trial.pause_steps <= rungs.after(rung_step) - rung_step:
            return Decision.pause(f"{place} so far")
        ranking = run.mean_ranking(rung_step)
        is_in_top = ranking.place(trial.repeats[0]) < self._quota(run, rungs, rung_step)
        return judge_at_once(run, trial, rung_step, None if is_in_top else Decision.stop(place))

    def on_room(self, run: RunView) -> Decision | None:
        rungs = rungs_for(run.max_steps)
        if rungs is None:
            return None
        if (owner := _owner_of_the_budget(run, rungs)) is not None:
            for trial in owner.repeats:
                if trial.status == "paused":
                    return Decision.resume(trial, "its repeats lead as the budget runs out")
            if run.total_steps < math.inf:
                return Decision.wait(f"the rest of the budget is for trial {owner.id}")

        for trial in run.paused:
            if rungs.reached_by(trial) is None:  # A budget that has since been raised paused it.
                return Decision.resume(trial, "its repeats wait for it at the first rung")
        waiting = paused_by_rung(run, rungs)
        rung_steps = sorted(waiting, reverse=True)
        for rung_step in rung_steps:
            for trial in waiting[rung_step]:
                if _has_passed(trial, rungs, rung_step):
                    return Decision.resume(trial, "another of its repeats has been promoted")
        for rung_step in rung_steps:
            promoted = self._choose_promotion(run, rungs, rung_step, waiting[rung_step])
            if promoted is not None:
                return Decision.resume(promoted, _describe_place(run, promoted, rung_step))

        if waiting and not run.trials_left and run.steps_left < math.inf and not run.untried():
            best = _best_by_mean(run, waiting[rung_steps[0]], rung_steps[0])
            return Decision.resume(best, "the space is used up, but the budget is not")
        return None

    def _quota(self, run: RunView, rungs: RungSteps, rung_step: int) -> float:
        """Return how many configurations the rung may promote."""
        rate = promotion_rate(run, rungs, rung_step)
        rate += self._doubts.at(run, rungs, rung_step) * (1 - rate)
        return rate * len(run.mean_ranking(rung_step))

    def _choose_promotion(
        self, run: RunView, rungs: RungSteps, rung_step: int, paused: list[TrialView]
    ) -> TrialView | None:
        ready = [trial for trial in paused if _have_all_arrived(trial, rungs, rung_step)]
        if not ready:
            return None
        best = _best_by_mean(run, ready, rung_step)
        first = best.repeats[0]
        place = run.mean_ranking(rung_step).place(first)
        quota = self._quota(run, rungs, rung_step)
        # While more trials may come, a fraction of a promotion waits for them.
        quota = math.floor(quota) if run.trials_left else math.ceil(quota)
        if place == 0 and quota:
            return best

        promoted = run.configurations_past(rung_step, rungs.after(rung_step))
        others_promoted = len(promoted) - (first.id in promoted)
        return best if others_promoted < quota else None


def _best_by_mean(run: RunView, trials: list[TrialView], rung_step: int) -> TrialView:
    ranking = run.mean_ranking(rung_step)
    return min(trials, key=lambda trial: ranking.place(trial.repeats[0]))


def _describe_place(run: RunView, trial: TrialView, rung_step: int) -> str:
    ranking = run.mean_ranking(rung_step)
    place = ranking.place(trial.repeats[0]) + 1
    return f"the mean of its repeats ranked {place} of {len(ranking)} at step {rung_step}"


def _has_passed(trial: TrialView, rungs: RungSteps, rung_step: int) -> bool:
    """Return whether another repeat of the trial's configuration has gone on from the rung."""
    for other in trial.repeats:
        reached = rungs.reached_by(other)
        if other == trial or reached is None or reached < rung_step:
            continue
        if reached > rung_step or other.status == "completed":
            return True
        if other.status in _DUE and other.previous_step >= rung_step:
            return True
    return False


def _have_all_arrived(trial: TrialView, rungs: RungSteps, rung_step: int) -> bool:
    """Return whether no repeat of the trial's configuration is on its way to the rung."""
    unfinished = (other for other in trial.repeats if other.status in _UNFINISHED)
    return all((rungs.reached_by(other) or 0) >= rung_step for other in unfinished)


def _owner_of_the_budget(run: RunView, rungs: RungSteps) -> TrialView | None:
    """Return the leading configuration, if the budget barely lets its repeats get to their end."""
    steps_left = run.steps_left
    most_needed = BUDGET_MARGIN * run.repeats * rungs.trial_length + run.count_running()
    if steps_left > most_needed or len(run.directions) > 1:
        return None
    leader = _front_runner(run, rungs)
    if leader is None:
        return None
    unfinished = [trial for trial in leader.repeats if trial.status in _UNFINISHED]
    steps_needed = sum((trial.max_steps or rungs.trial_length) - trial.step for trial in unfinished)
    # Each running trial takes one more step before it can be paused.
    is_tight = steps_left < BUDGET_MARGIN * steps_needed + run.count_running()
    if steps_needed > 0 and is_tight and is_worth_finishing(run, steps_left, steps_needed):
        return leader
    return None


def _front_runner(run: RunView, rungs: RungSteps) -> TrialView | None:
    """Return the best configuration of the highest rung that has one which was not stopped."""
    for rung_step in reversed(rungs.steps):
        for _, first_id in run.mean_ranking(rung_step):
            first = run.trials[first_id]
            if not all(trial.died for trial in first.repeats):
                return first
    return None
