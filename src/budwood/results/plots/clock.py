"""The time axis of a run, which leaves out the time between two drivers."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from budwood.results.trial import Trial

_MAX_GAP_SECONDS = 60
"""A longer time with no process at work is taken for the time between two drivers."""


class TimeUnit(NamedTuple):
    """The unit of a time axis."""

    name: str
    seconds: int

    @property
    def title(self) -> str:
        return f"{self.name} of running"


def unit_for(duration: float) -> TimeUnit:
    """Return the largest unit of which the duration has more than four."""
    for unit in (TimeUnit("hours", 3600), TimeUnit("minutes", 60)):
        if duration > 4 * unit.seconds:
            return unit
    return TimeUnit("seconds", 1)


class RunClock:
    """Turns timestamps into the seconds for which a run had been running."""

    def __init__(self, busy_times: Iterable[tuple[float, float]]) -> None:
        """`busy_times` holds the start and the end of each process's work, in order of start."""
        self._starts: list[float] = []
        """The timestamp at which each stretch of work without a long gap began."""
        self._seconds_at_start: list[float] = []
        latest_end = 0.0
        for start, end in busy_times:
            if not self._starts or start - latest_end > _MAX_GAP_SECONDS:
                self._seconds_at_start.append(self.seconds_at(latest_end))
                self._starts.append(start)
            latest_end = max(latest_end, end)

    @property
    def note(self) -> str:
        """Tells the reader of a figure that time is left out. The note is empty if none is."""
        if len(self._starts) < 2:
            return ""
        return "the time leaves out gaps of more than a minute in which nothing ran"

    def seconds_at(self, timestamp: float) -> float:
        stretch = bisect_right(self._starts, timestamp) - 1
        if stretch < 0:
            return 0
        seconds = self._seconds_at_start[stretch] + (timestamp - self._starts[stretch])
        # The clock stands still in the gap before the next stretch.
        return min([seconds, *self._seconds_at_start[stretch + 1 : stretch + 2]])


class Progress(NamedTuple):
    """The number of steps that had been done at one time."""

    seconds: float
    steps: int


def steps_over_time(trials: Iterable[Trial], clock: RunClock) -> list[Progress]:
    """Count the steps of all these trials as they were reported. A redone step counts once."""
    gains = []
    for trial in trials:
        if trial._record.is_known_result:
            continue
        step = trial._record.first_step
        for row in trial._history_rows():
            if row.step > step:
                gains.append((clock.seconds_at(row.timestamp), row.step - step))
                step = row.step
    progress = []
    total = 0
    for seconds, gain in sorted(gains):
        total += gain
        progress.append(Progress(seconds, total))
    return progress
