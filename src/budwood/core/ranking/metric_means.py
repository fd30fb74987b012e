"""The mean of each metric's own reports, for a goal with several metrics and `score="mean"`."""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple


class Measurement(NamedTuple):
    """One report of a metric."""

    step: int
    value: float
    mean: float
    """The mean of this report and all earlier reports, or a summary that has taken its place."""
    is_apart: bool = False
    """The metric came in a report of its own, without the first objective."""


class MetricMean:
    """One metric's reports, which need not come at the steps at which other metrics do."""

    __slots__ = ("measurements",)

    def __init__(self) -> None:
        self.measurements: list[Measurement] = []

    @property
    def last_step(self) -> int | None:
        return self.measurements[-1].step if self.measurements else None

    def was_measured_with_objective(self, step: int) -> bool:
        """Returns True if the last report came at this step, together with the first objective."""
        return self.last_step == step and not self.measurements[-1].is_apart

    def add(self, step: int, value: float, is_apart: bool = False) -> None:
        """Add a measurement, in place of any from this step on."""
        self.roll_back(step)
        earlier = self.measurements
        mean = value
        if earlier:
            mean = earlier[-1].mean + (value - earlier[-1].mean) / (len(earlier) + 1)
        earlier.append(Measurement(step, value, mean, is_apart))

    def sum_up(self, step: int, value: float) -> None:
        """Let a summary that the function has given after its loop take the place of the mean."""
        self.roll_back(step)
        self.measurements.append(Measurement(step, value, value))

    def before(self, step: float) -> Measurement:
        """Returns the last measurement before this step, or the first if there is none so early."""
        return self.measurements[max(self._count_before(step) - 1, 0)]

    def roll_back(self, from_step: int) -> None:
        del self.measurements[self._count_before(from_step) :]

    def _count_before(self, step: float) -> int:
        return bisect_left(self.measurements, step, key=lambda each: each.step)
