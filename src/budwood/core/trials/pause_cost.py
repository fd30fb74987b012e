"""Measuring what it costs to pause a trial and continue it.

Continuing starts a process or finds one, runs the top of the function again and restores the
state, and the first step is often slower than the rest. Every attempt shows all that. The least
of the recent figures counts, because a worker's first attempt also pays for what it loads once.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

_KEPT = 8
_UNNOTICEABLE = 0.05
"""Seconds. Less counts as nothing, so that the noise of a clock does not steer a quick run."""


@dataclass(slots=True)
class _Timing:
    heard: float
    step_seconds: float = 0
    first: tuple[float, int] | None = None
    """From its launch to its first report: the seconds and the steps."""
    reports: int = 0


class PauseCost:
    def __init__(self) -> None:
        self._live: dict[int, _Timing] = {}
        self._set_ups = deque[float](maxlen=_KEPT)
        self._warm_ups = deque[float](maxlen=_KEPT)
        """The same, with what the first step took beyond the second."""
        self._ends = deque[float](maxlen=_KEPT)

    def launched(self, trial: int, now: float) -> None:
        self._live[trial] = _Timing(now)

    def stepped(self, trial: int, now: float, steps: int, seconds: float) -> None:
        timing = self._live[trial]
        timing.step_seconds = seconds / steps
        if timing.first is None:
            timing.first = now - timing.heard, steps
            self._set_ups.append(now - timing.heard - seconds)
        elif timing.reports == 1:
            self._warm_ups.append(timing.first[0] - timing.first[1] * timing.step_seconds)
        timing.heard, timing.reports = now, timing.reports + 1

    def ended(self, trial: int, now: float, was_paused: bool) -> None:
        timing = self._live.pop(trial)
        if was_paused:
            self._ends.append(now - timing.heard)

    def in_steps(self, trial: int) -> float:
        """As a number of this running trial's own steps."""
        seconds = max(min(self._set_ups, default=0), min(self._warm_ups, default=0))
        seconds += sorted(self._ends)[(len(self._ends) - 1) // 2] if self._ends else 0
        timing = self._live.get(trial)
        if seconds < _UNNOTICEABLE or timing is None:
            return 0
        return seconds / max(timing.step_seconds, 1e-9)
