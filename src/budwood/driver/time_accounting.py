"""Where a run's time goes, in seconds summed over its workers."""

from __future__ import annotations

from budwood.protocol.events import TimeSpent

ACTIVITIES = ("training", "saving", "restoring", "deciding", "waiting")


class TimeAccounting:
    """The workers tell of the first three activities. Waiting is all the rest of their time."""

    def __init__(self, so_far: dict[str, float]) -> None:
        *self._busy, self.deciding, waiting = (so_far.get(name, 0.0) for name in ACTIVITIES)
        self._total = sum(self._busy) + self.deciding + waiting
        self.workers = 0
        """The most that have been busy at once."""

    def add(self, spent: TimeSpent) -> None:
        busy = self._busy
        busy[0] += spent[0]
        busy[1] += spent[1]
        busy[2] += spent[2]

    def totals(self, passed: float) -> dict[str, float]:
        """`passed` is the time since the last call."""
        self._total += passed * self.workers
        waiting = max(self._total - sum(self._busy) - self.deciding, 0)
        return dict(zip(ACTIVITIES, (*self._busy, self.deciding, waiting), strict=True))
