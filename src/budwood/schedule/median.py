"""The median stopping rule."""

from __future__ import annotations

import math
from dataclasses import dataclass

from budwood.core.algorithms import Decision, SchedulerByRank
from budwood.core.view import RunView, TrialView
from budwood.validate import require_int


@dataclass(frozen=True, kw_only=True)
class Median(SchedulerByRank):
    """Stops a trial whose best score so far is worse than the others' median at the same step.

    Args:
        min_steps: No trial is stopped before this step.
        min_trials: No trial is stopped until this many other trials have got as far.

    >>> import budwood as bw
    >>> bw.Median(min_steps=5)
    Median(min_steps=5, min_trials=5)
    """

    min_steps: int = 1
    min_trials: int = 5

    def __post_init__(self) -> None:
        require_int("min_steps", self.min_steps, least=1)
        require_int("min_trials", self.min_trials, least=1)

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        if trial.step < self.min_steps:
            return None
        ranking = run.ranking(trial.step)
        other_count = len(ranking) - 1
        if other_count < self.min_trials:
            return None
        own_place = ranking.place(trial)

        def loss_among_others(place: int) -> float:
            """Return the loss at a place of the ranking, counted without this trial."""
            loss, _ = ranking[place if place < own_place else place + 1]
            return loss

        lower_median = loss_among_others((other_count - 1) // 2)
        upper_median = loss_among_others(other_count // 2)
        # If scores are means, the ranking holds each trial's mean so far.
        loss = trial.loss if run.scores_are_means else trial.losses[trial.best_index]
        if loss <= (lower_median + upper_median) / 2:
            return None
        return Decision.stop(f"worse than the median of {other_count} trials at step {trial.step}")

    def next_look_by_rank(self, run: RunView, trial: TrialView, rivals: int, reach: int) -> float:
        """A trial's best loss only falls, so it is safe for as long as that beats the medians."""
        scores_each_step = max(trial.previous_step, 0) == trial.step - 1
        if run.scores_are_means or not (trial.steps and scores_each_step):
            return self.min_steps
        best_loss = trial.losses[trial.best_index]
        steps = range(max(trial.step + 1, self.min_steps), trial.step + 1 + reach)
        for step in steps:
            others = run.ranking(step)
            other_count = len(others)
            if other_count + rivals < self.min_trials:
                return math.inf  # No later step has more trials than this one.
            # Each rival that reports may move the median up by one place.
            place = (other_count - 1) // 2 - rivals
            if place < 0 or best_loss > others[place][0]:
                return step
        return max(steps.stop, self.min_steps)
