"""What `scheduler="auto"` does: successive halving, with a quota for each rung.

ASHA promotes a trial if it ranks well among all earlier trials. Under a searcher that learns,
nearly every new trial does, and so few configurations get tried. Here only a fixed share of the
trials that have reached a rung may pass it. The promotions go to the waiting trials with the best
forecast. A rung promotes more of its trials once the run shows that the rung misleads.

Towards the end of the budget, the best trial that has not been stopped (the *front runner*) is
trained to its end. Trials are compared by what they report, and never by what they return.
"""

from __future__ import annotations

import math

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.schedule.halving.doubts import RungDoubts
from budwood.schedule.halving.forecast import best_forecast
from budwood.schedule.halving.front_runner import must_finish_now, owner_of_remaining_steps
from budwood.schedule.halving.rung import Rung
from budwood.schedule.halving.rung_steps import RungSteps, paused_by_rung, rungs_for

_FRONT_RUNNER_RESUMES = "it is in the lead as the budget runs out"


class AutoScheduler(Scheduler):
    """The default scheduler. It decides nothing unless the length of a trial is known."""

    def __init__(self) -> None:
        self._doubts = RungDoubts()

    def start(self, run: RunView) -> None:
        self._doubts = RungDoubts()

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        rungs = rungs_for(run.max_steps)
        if rungs is None:
            return None
        budget_owner = owner_of_remaining_steps(run, rungs.trial_length)
        if budget_owner is not None and budget_owner.id != trial.id:
            reason = f"the rest of the budget is for the leader, trial {budget_owner.id}"
            return Decision.pause(reason)

        rung_step = rungs.at_or_below(trial.step)
        if rung_step is None or trial.previous_step >= rung_step:
            return None  # The trial has not reached a new rung with this step.
        if trial.losses[-1] == math.inf:
            return Decision.stop(f"its score at step {trial.step} was not finite")
        if budget_owner is not None or must_finish_now(run, trial, rungs.trial_length):
            return None
        if can_afford_whole_space(run, trial, rungs.trial_length):
            return None
        rung = Rung(run, rungs, rung_step, self._doubts.at(run, rungs, rung_step))
        return _judge_at_rung(run, rungs, rung, trial)

    def next_look(self, run: RunView, trial: TrialView) -> float:
        rungs = rungs_for(run.max_steps)
        if rungs is None:
            return math.inf
        rung_step = rungs.reached_by(trial)
        return rungs.first if rung_step is None else rungs.after(rung_step)

    def on_room(self, run: RunView) -> Decision | None:
        rungs = rungs_for(run.max_steps)
        if rungs is None:
            return None
        budget_owner = owner_of_remaining_steps(run, rungs.trial_length)
        if budget_owner is not None:
            if budget_owner.status == "paused":
                return Decision.resume(budget_owner, _FRONT_RUNNER_RESUMES)
            return Decision.wait(f"the rest of the budget is for trial {budget_owner.id}")

        waiting = paused_by_rung(run, rungs)
        rung_steps = sorted(waiting, reverse=True)
        paused = [trial for rung_step in rung_steps for trial in waiting[rung_step]]
        if run.steps_left < math.inf:
            for trial in paused:
                if must_finish_now(run, trial, rungs.trial_length):
                    return Decision.resume(trial, _FRONT_RUNNER_RESUMES)

        for rung_step in rung_steps:
            rung = Rung(run, rungs, rung_step, self._doubts.at(run, rungs, rung_step))
            promoted = rung.choose_promotion(waiting[rung_step])
            if promoted is not None:
                return Decision.resume(promoted, rung.describe_place(promoted))

        if paused and not run.trials_left and run.steps_left < math.inf and not run.untried():
            promoted = best_forecast(paused, rungs.trial_length)
            return Decision.resume(promoted, "the space is used up, but the budget is not")
        return None


def _judge_at_rung(run: RunView, rungs: RungSteps, rung: Rung, trial: TrialView) -> Decision | None:
    """Decide whether a trial that has just reached a rung goes on, is paused or is stopped."""
    steps_to_next_rung = rungs.after(rung.step) - rung.step
    if trial.pause_steps > steps_to_next_rung:
        # A pause would cost more than training on to the next rung, so the trial cannot wait.
        if rung.promotes_at_once(trial):
            return None
        return Decision.stop(rung.describe_place(trial))

    if rung.is_hopeless(trial):
        return Decision.stop(rung.describe_place(trial))
    paused = paused_by_rung(run, rungs).get(rung.step, [])
    if rung.choose_promotion([trial, *paused], arriving=trial) is trial:
        return None
    return Decision.pause(f"waiting for more trials; it {rung.describe_place(trial)}")


def can_afford_whole_space(run: RunView, trial: TrialView, trial_length: int) -> bool:
    """Return whether the budget has the steps to train every configuration to its end."""
    if not run.space:
        return False
    steps_needed = run.space.size * run.repeats * trial_length
    steps_in_budget = run.steps_done + run.steps_left
    # A trial that calls `bw.suggest` shows that there are more configurations than the space has.
    return steps_needed <= steps_in_budget < math.inf and not trial.suggested
