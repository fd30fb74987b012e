"""The steps at which the default scheduler compares trials, and the trials that wait there."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import cached_property, lru_cache

from msgspec import Struct

from budwood.core.view import RunView, TrialView
from budwood.schedule.halving.forecast import best_case, expected_loss
from budwood.schedule.run_cache import cache_of

_FIRST_RUNG_SHARE = 1 / 64
"""The first rung lies at least this far into a trial."""


class RungSteps(Struct, frozen=True):
    """The steps at which the rungs lie: every power of two from `first` to `last`."""

    first: int
    last: int
    trial_length: int

    @property
    def count(self) -> int:
        return (self.last // self.first).bit_length()

    @property
    def steps(self) -> list[int]:
        return [self.first << index for index in range(self.count)]

    def at_or_below(self, step: int) -> int | None:
        """Return the highest rung at or below `step`, or None below the first rung."""
        if step < self.first:
            return None
        return min(_round_down_to_power_of_two(step), self.last)

    def reached_by(self, trial: TrialView) -> int | None:
        """Return the highest rung for which the trial has reported a score."""
        steps = trial.steps
        return self.at_or_below(steps[-1]) if steps else None

    def after(self, rung_step: int) -> int:
        """Return the next rung, or after the last rung the end of the trial."""
        return 2 * rung_step if rung_step < self.last else self.trial_length


@lru_cache(maxsize=64)
def rungs_for(trial_length: int | None) -> RungSteps | None:
    """Lay out the rungs. Without a length there are none, as no step is known to be early."""
    if trial_length is None or trial_length < 2:
        return None
    return RungSteps(
        first=_round_up_to_power_of_two(math.ceil(trial_length * _FIRST_RUNG_SHARE)),
        last=_round_down_to_power_of_two(trial_length * 3 // 4),
        trial_length=trial_length,
    )


def _round_down_to_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _round_up_to_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Prospects:
    """What follows from one trial's scores so far. Each figure is worked out only once."""

    def __init__(self, trial: TrialView, rungs: RungSteps) -> None:
        self._trial = trial
        self._trial_length = rungs.trial_length
        self.step = trial.step
        self.rung_step = rungs.reached_by(trial)

    @cached_property
    def expected_loss(self) -> float:
        return expected_loss(self._trial, self._trial_length)

    @cached_property
    def best_case(self) -> float:
        return best_case(self._trial, self._trial_length)


class PausedTrials:
    """A cache of the prospects of the paused trials, at all of which most decisions look."""

    def __init__(self) -> None:
        self._rungs: RungSteps | None = None
        self._prospects: dict[int, Prospects] = {}

    def by_rung(self, run: RunView, rungs: RungSteps) -> dict[int, list[TrialView]]:
        known = self._prospects if rungs is self._rungs else {}
        self._rungs = rungs
        self._prospects = {}
        by_rung = defaultdict(list)
        for trial in run.paused:
            prospects = known.get(trial.id)
            if prospects is None or prospects.step != trial.step:
                prospects = Prospects(trial, rungs)
            self._prospects[trial.id] = prospects
            if prospects.rung_step is not None:
                by_rung[prospects.rung_step].append(trial)
        return by_rung

    def prospects_of(self, trial: TrialView, rungs: RungSteps) -> Prospects:
        """The trial need not be paused."""
        prospects = self._prospects.get(trial.id)
        if prospects is None or prospects.step != trial.step or rungs is not self._rungs:
            return Prospects(trial, rungs)
        return prospects


def paused_by_rung(run: RunView, rungs: RungSteps) -> dict[int, list[TrialView]]:
    return cache_of(run, PausedTrials).by_rung(run, rungs)
