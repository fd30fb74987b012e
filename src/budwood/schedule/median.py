"""The median rule."""

from __future__ import annotations

from dataclasses import dataclass

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.validate import require_int


@dataclass(frozen=True, kw_only=True)
class Median(Scheduler):
    """Stops a trial whose best score so far is worse than the others' median at the same step.

    It waits for step `min_steps`, and until `min_trials` others have got as far.

    >>> Median(min_steps=5)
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
        others, own = len(ranking) - 1, ranking.place(trial)
        if others < self.min_trials:
            return None
        middle = [(others - 1) // 2, others // 2]
        median = sum(ranking[index + (index >= own)][0] for index in middle) / 2
        if trial.losses[trial.best_index] <= median:
            return None
        return Decision.stop(f"worse than the median of {others} trials at step {trial.step}")
