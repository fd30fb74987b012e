"""Counting what the workers and the driver get done in each period of a simulation."""

from dataclasses import dataclass


@dataclass
class Period:
    """A stretch of virtual time, and the work that fell into it."""

    start: float
    end: float
    step_seconds: float
    """The mean length of the steps that begin in this period."""
    training_seconds: float = 0
    driver_idle_seconds: float = 0
    steps: float = 0
    """The steps whose reports the driver has dealt with."""
    launches: int = 0
    checkpoints: int = 0

    @property
    def seconds(self):
        return self.end - self.start

    def overlap(self, start, end):
        return max(min(end, self.end) - max(start, self.start), 0)


class Tally:
    """The periods of one simulation, which follow each other from time 0."""

    def __init__(self, loads):
        """`loads` has the seconds of each period, and the seconds of a step in that period."""
        self.periods = []
        self.end = 0
        for seconds, step_seconds in loads:
            self.periods.append(Period(self.end, self.end + seconds, step_seconds))
            self.end += seconds
        self._afterwards = Period(self.end, self.end, self.periods[-1].step_seconds)

    def at(self, time):
        return next((period for period in self.periods if time < period.end), self._afterwards)

    def add_training(self, start, end):
        for period in self.periods:
            period.training_seconds += period.overlap(start, end)

    def add_steps(self, count, start, end):
        """The driver has dealt with so many reports in one round, which may span two periods."""
        for period in self.periods:
            period.steps += count * period.overlap(start, end) / (end - start)

    def add_idle_driver(self, start, end):
        for period in self.periods:
            period.driver_idle_seconds += period.overlap(start, end)
