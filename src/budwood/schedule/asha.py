"""Asynchronous successive halving (Li et al., arXiv:1810.05934)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.validate import require_bool, require_float, require_int


@dataclass(frozen=True, kw_only=True)
class ASHA(Scheduler):
    """Asynchronous successive halving, which lets only the best trials past certain steps.

    These steps are called rungs, and are at `min_steps`, `min_steps * reduction`, and so on. A
    trial that falls short at a rung is paused, and resumes if enough later trials do worse. A trial
    that has no state is stopped instead.

    Args:
        min_steps: The step of the first rung.
        reduction: The factor between one rung and the next. The best `1 / reduction` of the trials
            pass each rung.
        min_trials: A rung holds no trial back until this many trials have reached the rung.
        pause: If False, a trial that falls short is stopped and not paused.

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
        """Return the highest rung at or below `step`, or None below the first rung."""
        return _highest_rung(self.min_steps, self.reduction, step)

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        rung = self.rung(trial.step)
        if rung is None or trial.previous_step >= rung:
            return None  # The trial has not reached a new rung with this step.
        if trial.losses[-1] == math.inf:
            return Decision.stop(f"its score at step {trial.step} was not finite")
        ranking = run.ranking(rung)
        place = ranking.place(trial)
        if len(ranking) < self.min_trials or place < len(ranking) / self.reduction:
            return None
        reason = _describe_place(place, len(ranking), rung)
        return Decision.pause(reason) if self.pause else Decision.stop(reason)

    def next_look(self, run: RunView, trial: TrialView) -> float:
        rung = self._rung_reached(trial)
        return self.min_steps if rung is None else math.ceil(rung * self.reduction)

    def on_room(self, run: RunView) -> Decision | None:
        """Promote a paused trial that now ranks well enough: the best one of the highest rung."""
        promotions = []
        for trial in run.paused:
            rung = self._rung_reached(trial)
            if rung is None:
                continue
            ranking = run.ranking(rung)
            place = ranking.place(trial)
            if place < len(ranking) / self.reduction:
                promotions.append(_Promotion(trial, rung, place))
        if not promotions:
            return None
        first = min(promotions, key=lambda each: (-each.rung, each.place, each.trial.id))
        reason = _describe_place(first.place, len(run.ranking(first.rung)), first.rung)
        return Decision.resume(first.trial, reason)

    def _rung_reached(self, trial: TrialView) -> int | None:
        steps = trial.steps
        return self.rung(steps[-1]) if steps else None


class _Promotion(NamedTuple):
    """A paused trial that may pass its rung."""

    trial: TrialView
    rung: int
    place: int
    """How many trials were better at the rung."""


def _describe_place(place: int, trial_count: int, rung: int) -> str:
    return f"ranked {place + 1} of {trial_count} at step {rung}"


@lru_cache(maxsize=4096)
def _highest_rung(first_rung: int, reduction: float, step: int) -> int | None:
    highest = None
    rung = first_rung
    while rung <= step:
        highest = rung
        rung = math.ceil(rung * reduction)
    return highest
