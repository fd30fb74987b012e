"""Where a run's time goes, in seconds summed over its workers."""

from __future__ import annotations

from budwood.protocol.events import TimeSpent


class TimeAccounting:
    """Adds up the time of each activity.

    The workers tell of training, saving and restoring, and the driver measures its own deciding.
    All the rest of the workers' time is waiting.
    """

    def __init__(self, so_far: dict[str, float]) -> None:
        """`so_far` is what `totals` last returned under an earlier driver, if there was one."""
        self._training = so_far.get("training", 0.0)
        self._saving = so_far.get("saving", 0.0)
        self._restoring = so_far.get("restoring", 0.0)
        self._deciding = so_far.get("deciding", 0.0)
        self._total = self._accounted_for + so_far.get("waiting", 0.0)
        self._workers = 0
        """The most workers that have been busy at once."""

    @property
    def _accounted_for(self) -> float:
        return self._training + self._saving + self._restoring + self._deciding

    def note_processes(self, count: int) -> None:
        self._workers = max(self._workers, count)

    def add(self, spent: TimeSpent) -> None:
        training, saving, restoring = spent
        self._training += training
        self._saving += saving
        self._restoring += restoring

    def add_deciding(self, seconds: float) -> None:
        self._deciding += seconds

    def add_elapsed(self, seconds: float) -> None:
        """Count these seconds once for each of the workers."""
        self._total += seconds * self._workers

    def totals(self) -> dict[str, float]:
        return {
            "training": self._training,
            "saving": self._saving,
            "restoring": self._restoring,
            "deciding": self._deciding,
            "waiting": max(self._total - self._accounted_for, 0),
        }
