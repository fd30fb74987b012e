"""How far each rung misleads in this run, going by the trials that have got further."""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import NamedTuple

from budwood.core.view import RunView, TrialView
from budwood.schedule.halving.rung_steps import RungSteps
from budwood.surrogates.early_steps import MIN_PAIRS, doubt, rank_correlation

_MAX_PAIRS = 64
_TRIALS_FOR_A_SETTLED_MEASUREMENT = 256
"""Among so many trials, one more changes little. A step is then measured anew only as they grow."""
_GROWTH_FOR_A_NEW_MEASUREMENT = 1.05


class _Measurement(NamedTuple):
    """How well each earlier rung predicts one step."""

    trial_count: int
    """So many trials had reached the step."""
    pairs: int
    correlations: dict[int, float]
    """The rank correlation with each earlier rung that may mislead, by the rung's step."""
    holds_below: float
    """The measurement is made anew once so many trials have reached the step."""


class RungDoubts:
    """Compares each rung with each later rung, and with the trials' end. It is only a cache."""

    def __init__(self) -> None:
        self._rungs: RungSteps | None = None
        self._by_late_step: dict[int, _Measurement] = {}

    def at(self, run: RunView, rungs: RungSteps, rung_step: int) -> float:
        """Return the doubt about a rung, from 0 to 1.

        A rung is as doubtful as any later rung. During a warm-up the first rungs may agree well
        with each other, and only the last of them shows that they say nothing of the end.
        """
        if len(run.directions) > 1:
            return 0.0
        if rungs != self._rungs:
            self._rungs = rungs
            self._by_late_step = {}
        largest = 0.0
        late_step = rung_step
        while late_step < rungs.trial_length:
            late_step = rungs.after(late_step)
            count = len(run.ranking(late_step))
            if count < MIN_PAIRS:
                break
            known = self._by_late_step.get(late_step)
            if known is None or not known.trial_count <= count < known.holds_below:
                known = self._by_late_step[late_step] = _measure(run, rungs, late_step)
            for early_step, correlation in known.correlations.items():
                if early_step >= rung_step:
                    share_kept = count / len(run.ranking(early_step))
                    largest = max(largest, doubt(correlation, known.pairs, share_kept))
        return largest


def _measure(run: RunView, rungs: RungSteps, late_step: int) -> _Measurement:
    late = run.ranking(late_step)
    early_steps = [step for step in rungs.steps if step < late_step]
    sample = late[:: math.ceil(len(late) / _MAX_PAIRS)]
    trials = run.trials
    curves = [_losses_at(trials[trial_id], early_steps, late_step) for _, trial_id in sample]
    *early_losses, late_losses = zip(*curves, strict=True)
    correlations = {}
    for step, losses in zip(early_steps, early_losses, strict=True):
        correlation = rank_correlation(losses, late_losses)
        if doubt(correlation, len(sample), share_kept=1):  # A lower share only lessens the doubt.
            correlations[step] = correlation

    # An ordered run, whose trials have no seconds, must decide alike with and without the cache.
    is_settled = len(late) >= _TRIALS_FOR_A_SETTLED_MEASUREMENT and trials[0].seconds is not None
    holds_below = _GROWTH_FOR_A_NEW_MEASUREMENT * len(late) if is_settled else len(late) + 1
    return _Measurement(len(late), len(sample), correlations, holds_below)


def _losses_at(trial: TrialView, early_steps: list[int], late_step: int) -> list[float]:
    """Return the trial's loss at each early step, and then its best loss since the last of them."""
    steps = trial.steps[:]
    losses = trial.losses[:]
    indexes = [bisect_left(steps, step) for step in early_steps]
    last = bisect_left(steps, late_step)
    return [
        *(losses[index] for index in indexes),
        min(losses[min(indexes[-1] + 1, last) : last + 1]),
    ]
