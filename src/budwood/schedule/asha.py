"""Asynchronous successive halving (Li et al., arXiv:1810.05934)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.validate import require_bool, require_float, require_int


@lru_cache(maxsize=4096)
def _highest_rung(rung: int, reduction: float, step: int) -> int | None:
    highest = None
    while rung <= step:
        highest, rung = rung, math.ceil(rung * reduction)
    return highest


@dataclass(frozen=True, kw_only=True)
class ASHA(Scheduler):
    """Lets only the best 1/`reduction` of the trials past each rung.

    The rungs are at `min_steps`, `min_steps * reduction`, and so on. A trial that falls short is
    paused, and continued if later trials do worse; one with no state, or any if `pause` is false,
    is stopped. A rung holds nobody back until `min_trials` have reached it.

    >>> [ASHA(min_steps=2, reduction=3).rung(step) for step in (1, 2, 5, 6, 20)]
    [None, 2, 2, 6, 18]
    """

    min_steps: int = 1
    reduction: float = 3
    min_trials: int = 1
    pause: bool = True

    def __post_init__(self) -> None:
        require_int("min_steps", self.min_steps, least=1)
        require_float("reduction", self.reduction, above=1)
        require_int("min_trials", self.min_trials, least=1)
        require_bool("pause", self.pause)

    def rung(self, step: int) -> int | None:
        """The highest rung at or below `step`."""
        return _highest_rung(self.min_steps, self.reduction, step)

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        rung = self.rung(trial.step)
        if rung is None or trial.previous_step >= rung:
            return None
        if trial.losses[-1] == math.inf:
            return Decision.stop(f"its score at step {trial.step} was not finite")
        passes, standing = self._standing(run, trial, rung)
        if passes:
            return None
        return Decision.pause(standing) if self.pause else Decision.stop(standing)

    def next_look(self, run: RunView, trial: TrialView) -> float:
        passed = self.rung(trial.steps[-1]) if trial.steps else None
        return self.min_steps if passed is None else math.ceil(passed * self.reduction)

    def on_room(self, run: RunView) -> Decision | None:
        passing = []
        for trial in run.paused:
            if trial.steps and (rung := self.rung(trial.steps[-1])) is not None:
                ranking = run.ranking(rung)
                if (place := ranking.place(trial)) < len(ranking) / self.reduction:
                    passing.append((-rung, place, trial.id))
        if not passing:
            return None
        rung, _, trial_id = min(passing)
        trial = run.trials[trial_id]
        return Decision.resume(trial, self._standing(run, trial, -rung)[1])

    def _standing(self, run: RunView, trial: TrialView, rung: int) -> tuple[bool, str]:
        ranking = run.ranking(rung)
        place = ranking.place(trial)
        passes = len(ranking) < self.min_trials or place < len(ranking) / self.reduction
        return passes, f"ranked {place + 1} of {len(ranking)} at step {rung}"
