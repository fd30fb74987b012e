"""Telling a hung population member from a slow one, with no `step_timeout` to go by."""

from __future__ import annotations

import math

LEAST_SECONDS = 30.0
"""No step is taken for a hang before it has lasted this long."""
_TIMES_THE_SLOWEST = 20


class StallDetector:
    """Learns how long steps take, and sets a generous limit from the slowest step so far."""

    def __init__(self) -> None:
        self._steps_passed: set[int] = set()
        self._slowest_seconds = 0.0
        self.lessons = 0
        """How often a step has changed the limits."""

    def note_step(self, after_step: int, seconds: float) -> None:
        """A trial took so many seconds for the step that follows `after_step`."""
        if after_step not in self._steps_passed or seconds > self._slowest_seconds:
            self.lessons += 1
        self._steps_passed.add(after_step)
        self._slowest_seconds = max(self._slowest_seconds, seconds)

    def limit(self, after_step: int) -> float:
        """Returns the seconds that the step after this step may take."""
        if not self._steps_passed:
            return math.inf
        usual_limit = max(LEAST_SECONDS, _TIMES_THE_SLOWEST * self._slowest_seconds)
        if after_step in self._steps_passed:
            return usual_limit
        # A step that no trial has done yet may have special work, such as a long evaluation.
        return usual_limit * _TIMES_THE_SLOWEST
