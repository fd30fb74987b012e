"""Where an attempt's time goes."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from budwood.protocol.events import TimeSpent

Clock = Callable[[], float]


class Activity(IntEnum):
    """What an attempt is doing during a lap."""

    TRAINING = 0
    SAVING = 1
    RESTORING = 2
    WAITING = 3


class Stopwatch:
    """Divides an attempt's time into laps, and adds the laps up for each activity."""

    def __init__(self, clock: Clock) -> None:
        self.now = clock
        self.last_lap = clock()
        """The time at which the last lap ended."""
        self._trial_began = self.last_lap
        self._totals = [0.0] * len(Activity)
        self._totals_at_last_reading = self._totals.copy()

    @property
    def training(self) -> float:
        """The seconds of training, in all laps so far."""
        return self._totals[Activity.TRAINING]

    @property
    def saving(self) -> float:
        """The seconds for which training has waited for saves, in all laps so far."""
        return self._totals[Activity.SAVING]

    def lap(self, activity: Activity) -> float:
        """Count the time since the last lap towards this activity. Returns the time now."""
        now = self.now()
        self._totals[activity] += now - self.last_lap
        self.last_lap = now
        return now

    def trial_seconds(self) -> float:
        """The trial's total time, which includes that of the attempts that it goes on from."""
        return self.now() - self._trial_began

    def set_trial_seconds(self, seconds: float) -> None:
        self._trial_began = self.now() - seconds

    def read(self) -> TimeSpent:
        """The seconds of training, saving and restoring since the last reading."""
        training, saving, restoring, _ = self._totals
        earlier_training, earlier_saving, earlier_restoring, _ = self._totals_at_last_reading
        self._totals_at_last_reading = self._totals.copy()
        return training - earlier_training, saving - earlier_saving, restoring - earlier_restoring
