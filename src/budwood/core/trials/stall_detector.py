"""Telling a hung member of a population from a slow one, with no `step_timeout` to go by."""

from __future__ import annotations

import math

LEAST_SECONDS = 30.0
_TIMES_THE_SLOWEST = 20


class StallDetector:
    def __init__(self) -> None:
        self._passed: set[int] = set()
        self._slowest = 0.0

    def note(self, after_step: int, seconds: float) -> None:
        self._passed.add(after_step)
        self._slowest = max(self._slowest, seconds)

    def limit(self, after_step: int) -> float:
        """The seconds that the next step may take. One that no trial has done may be special."""
        usual = max(LEAST_SECONDS, _TIMES_THE_SLOWEST * self._slowest) if self._passed else math.inf
        return usual if after_step in self._passed else usual * _TIMES_THE_SLOWEST
