"""Measuring what it costs to pause a trial and continue it.

Continuing starts a process or finds one, runs the top of the function again and restores the
state, and the first step is often slower than the rest. Every attempt shows all these costs. The
least of the recent figures counts, because a worker's first attempt also pays for what the worker
loads only once.
"""

from __future__ import annotations

from collections import deque

from msgspec import Struct

_FIGURES_KEPT = 8
_UNNOTICEABLE_SECONDS = 0.05
"""A lower cost counts as nothing, so that the noise of a clock does not steer a quick run."""


class _Timing(Struct):
    """The times of one live attempt."""

    last_heard_at: float
    reports: int = 0
    seconds_per_step: float = 0
    seconds_to_first_report: float = 0
    steps_to_first_report: int = 0


class PauseCost:
    """Estimates the seconds that a pause costs, from the starts and ends of recent attempts."""

    def __init__(self) -> None:
        self._timings: dict[int, _Timing] = {}
        self._set_up_seconds = deque[float](maxlen=_FIGURES_KEPT)
        """The times from a launch to the beginning of the first step."""
        self._warm_up_seconds = deque[float](maxlen=_FIGURES_KEPT)
        """The set-up times, plus what the first step took beyond the second step."""
        self._pausing_seconds = deque[float](maxlen=_FIGURES_KEPT)
        """The times from the last report of a paused attempt to its end."""

    def launched(self, trial_id: int, now: float) -> None:
        self._timings[trial_id] = _Timing(now)

    def stepped(self, trial_id: int, now: float, steps: int, seconds: float) -> None:
        """The trial has reported `steps` more steps, which took `seconds` in all."""
        timing = self._timings[trial_id]
        timing.seconds_per_step = seconds / steps
        if timing.reports == 0:
            timing.seconds_to_first_report = now - timing.last_heard_at
            timing.steps_to_first_report = steps
            self._set_up_seconds.append(timing.seconds_to_first_report - seconds)
        elif timing.reports == 1:
            at_full_speed = timing.steps_to_first_report * timing.seconds_per_step
            self._warm_up_seconds.append(timing.seconds_to_first_report - at_full_speed)
        timing.last_heard_at = now
        timing.reports += 1

    def ended(self, trial_id: int, now: float, was_paused: bool) -> None:
        timing = self._timings.pop(trial_id)
        if was_paused:
            self._pausing_seconds.append(now - timing.last_heard_at)

    def in_steps(self, trial_id: int) -> float:
        """Returns the cost of a pause as a number of this running trial's own steps."""
        set_up = min(self._set_up_seconds, default=0)
        warm_up = min(self._warm_up_seconds, default=0)
        seconds = max(set_up, warm_up)
        if self._pausing_seconds:
            lower_median = (len(self._pausing_seconds) - 1) // 2
            seconds += sorted(self._pausing_seconds)[lower_median]
        timing = self._timings.get(trial_id)
        if seconds < _UNNOTICEABLE_SECONDS or timing is None:
            return 0
        return seconds / max(timing.seconds_per_step, 1e-9)
