"""Where an attempt's time goes."""

from __future__ import annotations

from time import monotonic

from budwood.protocol.events import TimeSpent

TRAINING, SAVING, RESTORING, WAITING = range(4)


class Stopwatch:
    def __init__(self) -> None:
        self.mark = monotonic()
        """When the last lap ended."""
        self._spent = [0.0] * 4
        self._trained = 0.0
        self._saved = 0.0

    @property
    def training(self) -> float:
        """In all its laps so far."""
        return self._trained + self._spent[TRAINING]

    @property
    def saving(self) -> float:
        """The seconds for which training has waited for saves, in all laps so far."""
        return self._saved + self._spent[SAVING]

    def lap(self, activity: int) -> float:
        """The time since the last lap went to this activity. Returns the time now."""
        now = monotonic()
        self._spent[activity] += now - self.mark
        self.mark = now
        return now

    def read(self) -> TimeSpent:
        """The laps since the last reading."""
        spent, self._spent = self._spent, [0.0] * 4
        self._trained += spent[TRAINING]
        self._saved += spent[SAVING]
        return spent[TRAINING], spent[SAVING], spent[RESTORING]
