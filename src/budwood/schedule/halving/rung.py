"""Which trials may pass a rung."""

from __future__ import annotations

import math
from bisect import bisect_right
from functools import cached_property
from itertools import islice

from budwood.core.view import RunView, TrialView
from budwood.protocol.goal import INFEASIBLE
from budwood.schedule.halving.forecast import best_case
from budwood.schedule.halving.rung_steps import PausedTrials, RungSteps
from budwood.schedule.run_cache import cache_of

_FIRST_PROMOTION_RATE = 0.4
"""The share of its trials that the first rung promotes."""
_PROMOTION_RATE = 0.5
"""The share of its trials that each later rung promotes."""
_PAUSED_SHARE = 0.7
"""This share of a rung's trials, the best, are worth a checkpoint. The others are stopped."""
_MIN_TRIALS_TO_STOP = 12
"""So many trials must have reached a rung before its worst are stopped."""
_MIN_TRIALS_TO_EXCEED_QUOTA = 24
"""In a run with so many trials, the best trial of a rung is promoted even if the quota is full."""


class Rung:
    """One rung at the moment of one decision: its ranking, and whom its quota lets it promote.

    `doubt` says how far the rung misleads. At 0 it has its usual quota, and at 1 all may pass.
    """

    def __init__(self, run: RunView, rungs: RungSteps, step: int, doubt: float) -> None:
        self._run = run
        self._rungs = rungs
        self.step = step
        self._has_several_objectives = len(run.directions) > 1
        self._can_rule_trials_out = not self._has_several_objectives and step >= 4 * rungs.first
        usual_rate = promotion_rate(run, rungs, step)
        self._promotion_rate = usual_rate + doubt * (1 - usual_rate)
        self._paused_share = _PAUSED_SHARE + doubt * (1 - _PAUSED_SHARE)
        self.ranking = run.ranking(step)
        self._losses_to_match: dict[int, float] = {}

    def describe_place(self, trial: TrialView) -> str:
        return f"ranked {self.ranking.place(trial) + 1} of {len(self.ranking)} at step {self.step}"

    def is_hopeless(self, trial: TrialView) -> bool:
        """Return whether the trial ranks too low to be worth a checkpoint."""
        has_enough_trials = len(self.ranking) >= _MIN_TRIALS_TO_STOP
        return has_enough_trials and not self._is_in_top(self._paused_share, trial)

    def _is_in_top(self, share: float, trial: TrialView) -> bool:
        return self.ranking.place(trial) < share * len(self.ranking)

    def choose_promotion(
        self, waiting: list[TrialView], arriving: TrialView | None = None
    ) -> TrialView | None:
        """Return the trial among `waiting` that may pass the rung now, if any may.

        `arriving` is a running trial that has just reached the rung, and so has not passed it yet.
        """
        promoted_count = self._count_promoted(arriving)
        no_more_trials = not self._run.trials_left
        if no_more_trials or len(self._run.trials) >= _MIN_TRIALS_TO_EXCEED_QUOTA:
            for trial in self._in_first_place(waiting):
                if not promoted_count or self._may_catch_up(trial):
                    return trial

        # While more trials may come, a fraction of a promotion waits for them.
        exact_quota = self._promotion_rate * len(self.ranking)
        quota = math.ceil(exact_quota) if no_more_trials else math.floor(exact_quota)
        if promoted_count >= quota:
            return None
        candidates = waiting
        if promoted_count and self._can_rule_trials_out:
            candidates = [trial for trial in waiting if self._may_catch_up(trial)]
        if not candidates:
            return None
        if self._has_several_objectives:
            return min(candidates, key=self.ranking.place)
        if self._run.seconds_left < math.inf:
            return min(candidates, key=self._place_times_cost)
        prospects_of = self._paused_trials.prospects_of
        return min(candidates, key=lambda trial: prospects_of(trial, self._rungs).expected_loss)

    def _in_first_place(self, trials: list[TrialView]) -> list[TrialView]:
        """To look a place up is slow, and only a tie calls for that."""
        if not self._has_several_objectives and len(self.ranking) > 1:
            (best_loss, best_id), (second_loss, _) = islice(self.ranking, 2)
            if best_loss < second_loss:
                return [trial for trial in trials if trial.id == best_id]
        return [trial for trial in trials if self.ranking.place(trial) == 0]

    @cached_property
    def _paused_trials(self) -> PausedTrials:
        return cache_of(self._run, PausedTrials)

    def _place_times_cost(self, trial: TrialView) -> float:
        """Return a sort key. A trial may rank twice as far down if its steps take half as long."""
        return (self.ranking.place(trial) + 0.5) * (trial.step_seconds or 0)

    def promotes_at_once(self, trial: TrialView) -> bool:
        """Return whether a trial that cannot wait at the rung may pass it.

        The trial must rank within the promotion rate. If the rung has promoted more than its quota,
        the rate shrinks steeply until the quota has caught up.
        """
        promoted_count = self._count_promoted(trial)
        if not promoted_count:
            return self._is_in_top(self._promotion_rate, trial)
        quota = self._promotion_rate * len(self.ranking)
        shrinkage = min(quota / promoted_count, 1) ** 4
        return self._is_in_top(self._promotion_rate * shrinkage, trial) and self._may_catch_up(
            trial
        )

    def _count_promoted(self, arriving: TrialView | None) -> int:
        """Count the trials that have reached the next rung, or are running towards it."""
        run = self._run
        next_step = self._rungs.after(self.step)
        on_their_way = run.count_running(self.step)
        if self.step < self._rungs.last:
            on_their_way -= run.count_running(next_step)
        if arriving is not None and self._rungs.reached_by(arriving) == self.step:
            on_their_way -= 1
        return len(run.ranking(next_step)) + on_their_way

    def _may_catch_up(self, trial: TrialView) -> bool:
        """Return whether the trial may yet beat the front runner.

        A trial cannot if its curve is too flat to reach the best score, and it is also behind where
        the front runner was at the same step. The first two rungs are too early to tell. So is any
        rung from which the front runner itself went on to beat its best case.
        """
        if not self._can_rule_trials_out or self._overall_best is None:
            return True
        best_loss, front_runner = self._overall_best
        hope = self._paused_trials.prospects_of(trial, self._rungs).best_case
        if hope <= best_loss or hope == INFEASIBLE:
            return True
        return trial.losses[-1] <= self._loss_to_match(front_runner, best_loss, trial.steps[-1])

    @cached_property
    def _overall_best(self) -> tuple[float, TrialView] | None:
        """The best loss of the whole run, and the front runner, which has that loss."""
        for loss, trial_id in self._run.reported_ranking():
            return loss, self._run.trials[trial_id]
        return None

    def _loss_to_match(self, front_runner: TrialView, best_loss: float, step: int) -> float:
        """Return the highest loss at this step that leaves a trial with a flat curve any hope."""
        if step not in self._losses_to_match:
            scores_so_far = bisect_right(front_runner.steps, step)
            if not 0 < scores_so_far < len(front_runner.steps):
                loss = -math.inf  # The front runner has no score that early, or none later.
            elif best_case(front_runner, self._rungs.trial_length, scores_so_far) > best_loss:
                loss = math.inf
            else:
                loss = front_runner.losses[scores_so_far - 1]
            self._losses_to_match[step] = loss
        return self._losses_to_match[step]


def promotion_rate(run: RunView, rungs: RungSteps, rung_step: int) -> float:
    """Return the share of its trials that a rung promotes."""
    usual_rate = _FIRST_PROMOTION_RATE if rung_step == rungs.first else _PROMOTION_RATE
    if run.steps_left < math.inf:
        return usual_rate
    # The budget limits only the number of trials. At least the cube root of that number are to
    # reach the end: rate^rungs = trials^(-2/3).
    trial_count = len(run.trials) + run.trials_left
    return max(usual_rate, float(trial_count ** (-2 / 3 / rungs.count)))
